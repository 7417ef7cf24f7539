"""What the studies share: drawing rows by class, and training and calibrating a classifier."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import Tensor

from fedshift.data.arrays.datasets import load_named
from fedshift.data.arrays.npz import read_archive
from fedshift.data.deal.scenarios import largest_remainder
from fedshift.data.deal.splits import VALIDATION_SHARE
from fedshift.data.folders import form_of, read_folder
from fedshift.data.inputs import encode
from fedshift.data.schema.agreed import Schema
from fedshift.data.schema.agreement import schema_of
from fedshift.data.sites import UNLABELLED, Rows, Site
from fedshift.errors import DivergedError, InputError
from fedshift.learning.batches import TrainingSet
from fedshift.learning.training import Job, Recipe, train
from fedshift.models.flat import FlatModel, fresh_model
from fedshift.settings import DATASETS, Calibration, suggestion, user_path
from fedshift.shift.quantifier import Quantifier
from fedshift.shift.weights import shares
from fedshift.support.arrays import Features, Floats, Ints
from fedshift.support.devices import choose_device
from fedshift.support.seeds import derive_seed, generator
from fedshift_sim.studies.settings import StudySettings


def mostly_one(share: float, classes: int, rng: np.random.Generator) -> Floats:
    """The tweak-one prior: `share` for a random class, and the rest spread evenly."""
    return np.where(np.arange(classes) == rng.integers(classes), share, (1 - share) / (classes - 1))


def counts_of(prior: Floats, rows: int, fewest: int, rng: np.random.Generator) -> Ints:
    """`rows` in all: `fewest` for a class that `prior` would give less, the rest in proportion."""
    if fewest * len(prior) > rows:
        raise InputError(
            f"{rows} rows cannot hold {fewest} of each of {len(prior)} classes. Lower fewest-rows."
        )
    raised, quotas = np.zeros(len(prior), dtype=bool), prior * rows
    while (short := quotas < fewest - 1e-9).any():
        raised |= short
        quotas = np.where(raised, fewest, shares(prior * ~raised) * (rows - fewest * raised.sum()))
    return largest_remainder(quotas, rng)


def draw_apart(rows: Rows, wanted: list[Ints], rng: np.random.Generator) -> list[Rows]:
    """Disjoint sets with these counts of each class. A set repeats rows only if they run out."""
    labels = rows.labels
    pieces: list[list[Ints]] = []
    for label, counts in enumerate(np.transpose(wanted)):
        pool = rng.permutation(np.flatnonzero(labels == label))
        if len(pool) < len(counts):
            raise InputError(
                f"A split has {len(pool)} rows of class {rows.classes[label]}, and the study "
                f"needs {len(counts)}. Use a data set with more of each class."
            )
        ends = np.cumsum(1 + (len(pool) - len(counts)) * shares(counts)).round().astype(int)
        pieces.append(list(map(np.resize, np.split(pool, ends[:-1]), counts)))
    return [rows.subset(np.concatenate(by_class)) for by_class in zip(*pieces, strict=True)]


@dataclass(frozen=True)
class Source:
    """One draw of labelled rows, and a model that has yet to learn from them."""

    settings: StudySettings
    seed: int
    schema: Schema
    training: TrainingSet
    validation: Rows
    model: FlatModel

    @property
    def prior(self) -> Floats:
        return shares(self.training.counts)

    def fit(
        self, start: Tensor, steps: int, lr: float, zeta: float = 0, weights: Floats | None = None
    ) -> Tensor:
        """Train `model` from `start` by Adam, and return a copy of its weights."""
        settings = self.settings
        recipe = Recipe(
            steps, settings.batch_size, lr, zeta=zeta, adam=True, augment=settings.augment
        )
        job = Job(self.training, derive_seed(self.seed, "steps", steps), start, None, weights)
        vector, loss = train(self.model, job, recipe)
        if not (loss.isfinite() and vector.isfinite().all()):
            raise DivergedError(f"Training diverged at a learning rate of {lr:g}. Lower it.")
        return vector.clone()

    def encoded(self, rows: Rows) -> Features:
        return encode(rows, self.schema, self.settings.device)

    def calibrated(self, validation_logits: Floats, kind: Calibration) -> Quantifier:
        """Its probabilities refer to the source's prior."""
        return Quantifier.calibrated(validation_logits, self.validation.labels, self.prior, kind)


@dataclass(frozen=True)
class Bench:
    settings: StudySettings

    @cached_property
    def splits(self) -> tuple[Rows, Rows]:
        """The rows that sources are drawn from, and those that targets are."""
        train, test = _load(self.settings.dataset, self.settings.data_dir)
        if self.settings.validation:
            return train.split(VALIDATION_SHARE, 0, "validation")
        return train, test

    @property
    def classes(self) -> int:
        return len(self.splits[0].classes)

    def source(self, prior: Floats, seed: int) -> Source:
        settings, rng = self.settings, generator(seed, "source")
        sizes = (settings.train_rows, settings.validation_rows)
        counts = [counts_of(prior, size, settings.fewest_rows, rng) for size in sizes]
        rows, validation = draw_apart(self.splits[0], counts, rng)
        schema = schema_of(Site("source", rows, validation))
        if settings.augment != "none" and len(schema.shape) != 3:
            raise InputError(f"--augment {settings.augment} needs images. Use --augment none.")
        device = choose_device(settings.device, settings.threads)
        features = encode(rows, schema, settings.device)
        training = TrainingSet.of(features, rows.labels, self.classes, device)
        model = fresh_model(settings.model, schema.shape, self.classes, seed, device)
        return Source(settings, seed, schema, training, validation, model)


def ratio_error(estimated: Floats, true: Floats, source_prior: Floats) -> float:
    """The mean over classes of the squared error in q/p."""
    return float(np.mean(((estimated - true) / source_prior) ** 2))


def _load(dataset: str, data_dir: str) -> tuple[Rows, Rows]:
    if dataset in DATASETS:
        return load_named(dataset, data_dir)
    path = user_path(dataset)
    if not path.exists() or form_of(path) == "table":
        cause = "is not a data set of arrays or images" if path.exists() else "does not exist"
        raise InputError(
            f"{dataset} {cause}. Give an .npz file, a folder with train/ and test/, or "
            f"one of {', '.join(DATASETS)}.{suggestion(dataset.lower(), DATASETS)}"
        )
    train, test = read_folder(path) if path.is_dir() else read_archive(path)
    if len(train.classes) < 2 or test.classes != train.classes or UNLABELLED in test.labels:
        raise InputError(
            f"A study needs labelled test rows of the same classes as the training rows, at least "
            f"two, and {path} has none such. Use another data set."
        )
    return train, test
