"""A finished model, with a site's own parts: from rows to prevalence and adapted predictions."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fedshift.aggregation.sums import under
from fedshift.data.checks.bins import categorical, cell_of, column_names
from fedshift.data.inputs import encode
from fedshift.data.schema.agreed import Schema
from fedshift.data.sites import Rows
from fedshift.errors import InputError
from fedshift.formats import Format, upgraded
from fedshift.learning.olsa import keep_absent_classes
from fedshift.models.flat import FlatModel, fresh_model
from fedshift.runs.card import ModelCard, read_card
from fedshift.runs.checkpoint import read_arrays
from fedshift.runs.folder import MODEL, NODES, RunFolder
from fedshift.runs.store import site_model_path
from fedshift.settings import suggestion
from fedshift.shift.cautions import (
    Caution,
    changed_rows,
    confused_classes,
    left_out_class,
    new_class,
)
from fedshift.shift.cell import Cell, Estimate
from fedshift.shift.left_out import LeftOut, allowing_for
from fedshift.shift.quantifier import Quantifier
from fedshift.shift.rule import Rule
from fedshift.shift.weights import floored
from fedshift.support.arrays import Features, Floats, Weights
from fedshift.support.devices import choose_device
from fedshift.support.seeds import generator
from fedshift.support.spelling import listed


@dataclass(frozen=True)
class Prediction:
    adapted: Floats
    prevalence: Floats
    low: Floats
    high: Floats
    cautions: list[Caution]  # about these rows; `ModelCard.cautions` has those about the model


@dataclass(frozen=True)
class TrainedModel:
    """`own` is a site's file.

    It may hold what `Rule.quantifier` takes, `layers/*` (those that the method keeps there),
    `left_out/*`, the `training_marks`, and for OLSA `olsa/*`, `held` and `offset`.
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
        card = card or read_card(path)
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

    @cached_property
    def left_out(self) -> LeftOut | None:
        return LeftOut(**arrays) if (arrays := under("left_out", self.own)) else None

    def corrected(self, logits: Floats, prior: Floats) -> Floats:
        """Calibrated output refers to the uniform prior: move it to `prior`, once."""
        return self.quantifier.corrected(logits, floored(prior))

    def cell(self, rows: Rows, features: Features, logits: Floats | None = None) -> Cell:
        logits = self.logits(features) if logits is None else logits
        cell = cell_of(rows, features, logits, self.card.data_schema)
        return replace(cell, margins=self.left_out.margins(features)) if self.left_out else cell

    def predict(self, features: Features, cell: Cell, known: Floats | None = None) -> Prediction:
        """The oracle hands in the `known` mix of the rows."""
        found, cautions = self.estimate(cell, known)
        adapted = self.adapted(cell.logits, self.olsa_logits(features), found.correct_to)
        return Prediction(adapted, found.prior, found.low, found.high, cautions)

    def estimate(self, cell: Cell, known: Floats | None = None) -> tuple[Estimate, list[Caution]]:
        found = allowing_for(self.left_out, cell, self.quantifier.estimate)
        if known is not None:
            found = Estimate(known, known, known, known, left_out=found.left_out)
        return found, list(self.cautions(self.quantifier, cell, found))

    def olsa_logits(self, features: Features) -> Floats | None:
        if "held" not in self.own:
            return None
        self.model.load(self.model.overlay(self.shared, under("olsa", self.own)))
        return self.quantifier.calibrator.log_probs(self.model.logits(features))

    def adapted(self, logits: Floats, olsa_logits: Floats | None, prior: Floats) -> Floats:
        adapted = self.corrected(logits, prior)
        if olsa_logits is None:
            return adapted
        shift = self.own["offset"] + np.log(floored(prior))
        return keep_absent_classes(adapted, olsa_logits + shift, self.own["held"])

    def trained_on(self, rows: Rows, features: Features) -> NDArray[np.bool] | None:
        """None if the site's file does not say."""
        if "trained_until" in self.own and rows.times is not None:
            return np.less_equal(rows.times, self.own["trained_until"])
        marks = self.own.get("trained_rows")
        return None if marks is None else np.isin(_marks(features), marks)

    def cautions(self, quantifier: Quantifier, cell: Cell, found: Estimate) -> Iterator[Caution]:
        schema = self.card.data_schema
        if rule := self.card.at_home(self.own):
            yield from Rule.cautions(rule)
        if found.confused:
            yield confused_classes(listed(schema.classes[c] for c in found.confused))
        if found.unknown:
            yield new_class(found.unknown)
        if changed := quantifier.changed_columns(cell, found.prior, categorical(schema)):
            yield changed_rows(listed(column_names(schema)[column] for column in changed))
        if found.left_out:
            yield left_out_class(found.left_out)


def training_marks(rows: Rows, schema: Schema, device: str) -> Weights:
    """For a site's file, so that a table's training rows are never taken for new ones."""
    if not (len(rows) and schema.columns):
        return {}
    if rows.times is not None:
        return {"trained_until": rows.times.max(keepdims=True)}
    return {"trained_rows": np.unique(_marks(encode(rows, schema, device)))}


def _marks(features: Features) -> NDArray[np.uint64]:
    """A hash of each row."""
    factors = generator(0, "marks").integers(2**63, size=features.shape[1], dtype=np.uint64) | 1
    marks: NDArray[np.uint64] = (features + 0).view(np.uint32) @ factors
    return marks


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
