"""One node's rows for one run, encoded when they are first needed.

Whoever starts a node hands it a `Home` and a `Privacy`, and those decide all that differs between
a real site and a simulated one, and between exact and noised answers.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar

import numpy as np
from safetensors.numpy import load, save

from fedshift import protocol
from fedshift.data.inputs import encode, encode_labels
from fedshift.data.schema.agreed import Schema
from fedshift.data.sites import UNLABELLED, Rows, Site
from fedshift.data.tables.encoding import Telling
from fedshift.errors import DivergedError, InputError
from fedshift.methods.method import Method, NodeRound, own_names
from fedshift.protocol import Content, FinishRequest, Outcome, Plan, Request
from fedshift.runs.defaults import method_of
from fedshift.runs.records import EventKind
from fedshift.runs.store import Kept, Store, state_path
from fedshift.settings import CROSS_FIT, FOLDS, Resolved, Settings
from fedshift.shift.calibration import Calibrator
from fedshift.shift.cautions import Caution
from fedshift.shift.rule import Rule
from fedshift.shift.safeguards.backtest import LATEST_SHARE
from fedshift.shift.weights import shares
from fedshift.support.arrays import Features, Floats, Ints, Weights
from fedshift.support.seeds import generator

if TYPE_CHECKING:
    from torch import Tensor

    from fedshift.learning.batches import TrainingSet
    from fedshift.learning.training import Job, Recipe
    from fedshift.models.flat import FlatModel
    from fedshift.runs.card import ModelCard
    from fedshift.runs.trained import Prediction

FEWEST_SCORED_ROWS = 10

Value = TypeVar("Value")


class Part(NamedTuple):
    """Labelled rows: those that are in use, in two shares, and those left for the backtest."""

    labelled: Rows
    training: Rows
    held_out: Rows
    latest: Rows


class Answer(NamedTuple):
    """All that a node has found at the end of a run."""

    request: FinishRequest
    outcome: Outcome
    tallies: Weights
    card: "ModelCard"
    content: Content  # with the shared model
    prediction: "Callable[[], Prediction | None]"  # even in a run that asks for none


@dataclass(eq=False)
class Home:
    """A node's rows and store. As it stands here, it keeps no log and no answer."""

    site: Site
    store: Store
    own_settings: dict[str, Any] = field(default_factory=dict)
    federation_size: int | None = None

    def rows(self, schema: Schema) -> Site:
        return self.site

    def telling(self, told: Telling) -> Telling:
        """What it tells on joining, where its `Privacy` would have it tell `told`."""
        rows = self.site.train
        if rows.pool.columns and self.site.real:
            return replace(told, classes={rows.classes[label] for label in np.unique(rows.labels)})
        return told

    def cautions(self, node: "Node") -> list[Caution]:
        """About its rows, for the coordinator."""
        return []

    def training_set(self, node: "Node", early: bool) -> "TrainingSet":
        return training_set([node], early)

    def test_features(self, node: "Node") -> Features:
        return encode(node.site.test, node.schema, node.settings.device)

    def test_logits(self, node: "Node") -> Floats:
        return node.model.logits(self.test_features(node))

    def test_classes(self, node: "Node") -> Ints:
        return np.asarray(self.test_logits(node).argmax(axis=1))

    def note_mix(self, mix: list[float]) -> None:
        """The estimate that it sent. A site that rounds its true mix has to score that itself."""

    def noted_mix(self) -> list[float] | None:
        return None

    def log(self, kind: EventKind, text: str) -> None:
        pass

    def keep(self, node: "Node", answer: Answer) -> None:
        pass


class Privacy:
    """How a node's rows enter what it sends. As it stands here, exactly."""

    telling: ClassVar[Telling] = Telling()
    fewest_left_out: ClassVar[int] = 10  # a handful of rows must show in no warning

    def rows(self, site: Site, schema: Schema) -> Site:
        return site

    def set_aside(self, wanted: float) -> float:
        """The share of its rows that it holds out, or leaves for a backtest."""
        return wanted

    def counts(self, node: "Node", early: bool) -> Ints:
        """Of its training rows, as the coordinator and the method may know them."""
        return node.class_counts(node.part(early).training)

    def seen(self, node: "Node", turn: NodeRound) -> NodeRound:
        """What a method may know of the node."""
        return turn

    def weight(self, method: Method, turn: NodeRound) -> float:
        return method.weight(turn)

    def trained(
        self, node: "Node", turn: NodeRound, job: "Job", recipe: "Recipe", number: int
    ) -> "tuple[Tensor, Tensor | float]":
        """The trained vector of a round, and its loss."""
        from fedshift.learning.training import train

        return train(node.model, job, recipe)

    # The next three are for a node that must fit at home what nodes otherwise fit together.

    def own_calibrator(self, shared: Calibrator, logits: Floats, labels: Ints) -> Calibrator:
        return shared

    def own_assessment(self, calibrator: Calibrator, logits: Floats, labels: Ints) -> Weights:
        return {}

    def own_backtest(self, node: "Node", rule: Rule, request: Request) -> Weights:
        return {}

    def spent(self) -> dict[str, Any]:
        """For a `Summary`."""
        return {}


class Masked(Privacy):
    """No one sees a single site's sums, so only their total needs enough rows."""

    telling = Telling(fewest_numbers=1)


@dataclass(eq=False)
class Node:
    """PyTorch is imported only when a message needs the model."""

    home: Home
    plan: Plan
    privacy: Privacy = field(default_factory=Privacy)
    personalised: bool = False  # whether the model last loaded had `Method.personal` arrays
    _remembered: dict[object, Any] = field(default_factory=dict)
    _training_sets: dict[bool, "TrainingSet"] = field(default_factory=dict)

    def __post_init__(self) -> None:
        schema = self.plan.data_schema
        self.site = self.privacy.rows(self.home.rows(schema), schema) if schema else self.home.site

    @property
    def name(self) -> str:
        return self.site.name

    @cached_property
    def settings(self) -> Settings:
        """The run's settings, with those that a real site decides for itself."""
        shared, own = self.plan.settings, self.home.own_settings
        return shared.model_copy(update=own) if own else shared

    @cached_property
    def resolved(self) -> Resolved:
        """The same, from when the coordinator has counted the labels."""
        return Resolved.of(self.settings)

    @cached_property
    def method(self) -> Method:
        return method_of(self.settings)

    @property
    def schema(self) -> Schema:
        return self.plan.agreed

    @property
    def classes(self) -> int:
        return self.plan.classes

    @cached_property
    def model(self) -> "FlatModel":
        from fedshift.models.flat import working_model
        from fedshift.support.devices import choose_device

        settings = self.settings
        device = choose_device(settings.device, settings.threads)
        shape, frozen = self.schema.shape, self.schema.frozen
        return working_model(
            settings.model, shape, self.classes, settings.seed, device, frozen, self.schema.encoder
        )

    def remembered(self, key: object, work: Callable[[], Value]) -> Value:
        """For a question that comes several times in a row."""
        if key not in self._remembered:
            self._remembered = {key: work()}
        value: Value = self._remembered[key]
        return value

    def part(self, early: bool = False) -> Part:
        """All labelled rows or, if `early`, all but the latest, where the site can spare them."""
        rows, whole, spared = self.site.train, self._whole, self.privacy.set_aside(LATEST_SHARE)
        if early and rows.times is not None and len(rows) and spared:
            earlier, latest = rows.latest(spared)
            training, held_out = (
                share.subset(np.flatnonzero(np.isin(share.picked, earlier.picked)))
                for share in (whole.training, whole.held_out)
            )
            if len(training):
                return Part(earlier, training, held_out, latest)
        return whole

    def training_set(self, early: bool = False) -> "TrainingSet":
        if early not in self._training_sets:
            self._training_sets = {early: self.home.training_set(self, early)}
        return self._training_sets[early]

    def encoded(self, rows: Rows) -> tuple[Features, Ints]:
        """Labelled rows as the model takes them: to be cross-fitted, each ends in its fold."""
        features = encode(rows, self.schema, self.settings.device)
        if self.settings.model == CROSS_FIT:
            units = np.unique(self.site.train.units)
            folds = generator(self.settings.seed, self.name, "folds").permutation(len(units))
            own = folds[units.searchsorted(rows.units)] % FOLDS
            features = np.column_stack([features, own.astype(np.float32)])
        return features, self.labels(rows)

    def labels(self, rows: Rows) -> Ints:
        """Those of test rows serve evaluation and the oracle alone."""
        return encode_labels(rows, self.schema)

    @cached_property
    def scored_labels(self) -> Ints:
        """The test labels, or none where a party has so few that a score would mislead."""
        labels = self.labels(self.site.test)
        few = self.site.real and np.sum(labels != UNLABELLED) < FEWEST_SCORED_ROWS
        return np.full_like(labels, UNLABELLED) if few else labels

    def class_counts(self, rows: Rows) -> Ints:
        labels = self.labels(rows)
        return np.bincount(labels[labels != UNLABELLED], minlength=self.classes)[: self.classes]

    @cached_property
    def left_out(self) -> Rows:
        """Its training rows of classes that the run lacks."""
        rows = self.home.site.train
        return rows.parted(self.labels(rows) == self.classes)[1]

    def true_prior(self) -> Floats:
        if not (counts := self.class_counts(self.site.test)).any():
            raise InputError(f"The oracle needs test labels, and {self.name} has none. Use vrls.")
        return shares(counts)

    def test_features(self) -> Features:
        return self.home.test_features(self)

    def test_logits(self) -> Floats:
        """Of the weights that `model` holds now."""
        return self.home.test_logits(self)

    def load(self, content: Content) -> "Tensor":
        """The model of this message, with the layers that the method keeps at the node."""
        weights = self.model.pack(protocol.to_weights(content.array_records["arrays"]))
        if names := own_names(self.method, self.model.layout):
            state = self.read_state(protocol.kept_of(protocol.config_of(content)))
            weights = self.model.overlay(weights, {k: state[k] for k in names if k in state})
            self.personalised = not state.keys().isdisjoint(self.method.personal(self.model.layout))
        self.model.load(weights)
        return weights

    def check_loss(self, loss: float, when: str) -> None:
        if not loss < protocol.HOPELESS_LOSS:
            settings = self.settings
            advice = "--server-lr" if settings.one_gradient else "--lr"
            if not settings.one_gradient and settings.server_lr != 1:
                advice += " or --server-lr"
            if settings.weighting == "loss":
                advice += ", or use --weighting resample"
            raise DivergedError(
                f"Training diverged at {self.name} {when}: the loss is {loss:.3g}. Lower {advice}."
            )

    def read_state(self, kept: Kept) -> Weights:
        """As of its last accepted round; empty before the first."""
        if not kept.accepted:
            return {}
        state = load(self.home.store.read_state(self.name, kept.accepted))
        self.home.store.prune_states(self.name, kept)
        return state

    def write_state(self, round_number: int, state: Weights) -> None:
        arrays = {name: np.asarray(array, order="C") for name, array in state.items()}
        self.home.store.write(state_path(self.name, round_number), save(arrays))

    @cached_property
    def _whole(self) -> Part:
        rows, settings = self.site.train, self.settings
        if settings.model == CROSS_FIT:
            return Part(rows, rows, rows, rows.nothing())
        share = self.privacy.set_aside(settings.holdout)
        return Part(rows, *rows.split(share, settings.seed, self.name), rows.nothing())


def training_set(nodes: Sequence[Node], early: bool) -> "TrainingSet":
    from fedshift.learning.batches import TrainingSet

    features, labels = zip(
        *(node.encoded(node.part(early).training) for node in nodes), strict=True
    )
    rows = features[0] if len(nodes) == 1 else np.concatenate(features)
    return TrainingSet.of(rows, np.concatenate(labels), nodes[0].classes, nodes[0].model.device)
