"""A finished model, with a site's own parts: from rows to prevalence and adapted predictions."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
from scipy.special import softmax
from torch import Tensor

from fedshift.aggregation.sums import under
from fedshift.data.bins import binned
from fedshift.errors import InputError
from fedshift.formats import Format, upgraded
from fedshift.learning.olsa import keep_absent_classes
from fedshift.models.flat import FlatModel, choose_device, fresh_model
from fedshift.runs.card import ModelCard
from fedshift.runs.checkpoint import read_arrays
from fedshift.runs.folder import MODEL, MODEL_CARD, NODES, RunFolder, read_record
from fedshift.runs.store import site_model_path
from fedshift.settings import suggestion
from fedshift.shift.cautions import Caution, changed_rows, confused_classes
from fedshift.shift.drift import changed_columns
from fedshift.shift.quantifier import Estimate, Quantifier
from fedshift.shift.weights import floored
from fedshift.support.arrays import Features, Floats, Weights
from fedshift.support.spelling import listed


@dataclass(frozen=True)
class Prediction:
    plain: Floats
    adapted: Floats
    prevalence: Floats
    low: Floats
    high: Floats
    cautions: list[Caution]  # about these rows; `ModelCard.cautions` has those about the model


@dataclass(frozen=True)
class TrainedModel:
    """`own` is a site's file.

    It may hold `counts`, `bias` and `histograms` (of its labelled rows), `layers/*` (those that the
    method keeps there), `olsa/*`, `held` and `offset` (OLSA), and what `Rule.at_home` takes.
    """

    card: ModelCard
    model: FlatModel
    shared: Tensor
    own: Weights = field(default_factory=dict)

    @classmethod
    def load(
        cls,
        folder: RunFolder | Path,
        site: str | None = None,
        device: str = "auto",
        card: ModelCard | None = None,
    ) -> "TrainedModel":
        path = folder.path if isinstance(folder, RunFolder) else folder
        card = card or read_record(path / MODEL_CARD, ModelCard, Format.CARD)
        schema = card.data_schema
        if schema.encoder and not schema.encoder.revision:
            schema.encoder.folder()  # a folder's files can change, unlike a revision's
        own = _site_arrays(path, site) if site is not None else {}
        if card.needs_site and not own:
            raise InputError("This model keeps some layers at each site. Add --site NAME.")
        place, classes = choose_device(device), len(schema.classes)
        # The file has the frozen arrays too, and those of the run count.
        model = fresh_model(
            card.model, schema.shape, classes, card.seed, place, False, schema.encoder
        )
        weights, _ = read_arrays(path / MODEL)
        shapes = {name: tuple(tensor.shape) for name, tensor in model.tensors.items()}
        if {name: array.shape for name, array in weights.items()} != shapes:
            raise InputError(f"{card.model} no longer builds the model that {path} holds.")
        return cls(card, model, model.overlay(model.pack(weights), under("layers", own)), own)

    def logits(self, features: Features | Tensor) -> Floats:
        self.model.load(self.shared)
        return self.model.logits(features)

    @cached_property
    def quantifier(self) -> Quantifier:
        return self.card.quantifier(self.own)

    def corrected(self, logits: Floats, prior: Floats) -> Floats:
        """Calibrated output refers to the uniform prior: move it to `prior`, once."""
        return self.quantifier.corrected(logits, floored(prior))

    def predict(
        self, features: Features, logits: Floats | None = None, known: Floats | None = None
    ) -> Prediction:
        """The oracle hands in the `known` mix of the rows."""
        logits = self.logits(features) if logits is None else logits
        found = self.quantifier.estimate(logits)
        if known is not None:
            found = Estimate(known, known, known, known, ())
        adapted = self.corrected(logits, found.correct_to)
        if "held" in self.own:
            self.model.load(self.model.overlay(self.shared, under("olsa", self.own)))
            shift = self.own["offset"] + np.log(floored(found.correct_to))
            olsa_logits = self.quantifier.calibrator.log_probs(self.model.logits(features)) + shift
            adapted = keep_absent_classes(adapted, olsa_logits, self.own["held"])
        cautions = list(self._cautions(features, found))
        plain = softmax(logits, axis=1)
        return Prediction(plain, adapted, found.prior, found.low, found.high, cautions)

    def _cautions(self, features: Features, found: Estimate) -> Iterator[Caution]:
        schema = self.card.data_schema
        if rule := self.card.at_home(self.own):
            yield from rule.cautions()
        if found.confused:
            yield confused_classes(listed(schema.classes[c] for c in found.confused))
        if self.card.histograms is not None:
            pooled = np.array(self.card.histograms)
            own = self.own.get("histograms", 0 * pooled)
            names, bins = binned(features, schema)
            if changed := changed_columns(bins, own, pooled, found.prior):
                yield changed_rows(listed(names[column] for column in changed))


def _site_arrays(folder: Path, site: str) -> Weights:
    path = folder / site_model_path(site)
    if path.is_file():
        arrays, metadata = read_arrays(path)
        text = metadata.get("format", "")  # safetensors keeps only text
        stored = {"format": int(text) if text.isdecimal() else text, "arrays": arrays}
        return dict(upgraded(Format.SITE, stored, path)["arrays"])
    if (folder / NODES).is_file():
        names = RunFolder(folder).nodes().names
        if site not in names:
            raise InputError(f"This run has no site called {site}.{suggestion(site, names)}")
    elif path.parent.is_dir():
        raise InputError(f"{path.parent} holds no model for a site called {site}.")
    return {}
