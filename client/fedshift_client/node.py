"""One node's rows for one run, encoded when they are first needed."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from safetensors.numpy import load, save

from fedshift.aggregation.budget import Budget
from fedshift.aggregation.ledger import Account, SeededAccount, SiteAccount
from fedshift.data.fitting import fitted
from fedshift.data.schema import Schema, encode, encode_labels
from fedshift.data.sites import UNLABELLED, Rows, Site
from fedshift.methods.method import Method
from fedshift.protocol import Plan, read_plan
from fedshift.runs.defaults import method_of
from fedshift.runs.store import CarriedStore, Kept, Store, state_path
from fedshift.settings import Settings
from fedshift.shift.backtest import LATEST_SHARE
from fedshift.support.arrays import Features, Floats, Ints, Weights

if TYPE_CHECKING:
    from torch import Tensor

    from fedshift.learning.batches import TrainingSet
    from fedshift.models.flat import FlatModel


class Part(NamedTuple):
    """Labelled rows: those that are in use, in two shares, and those left for the backtest."""

    labelled: Rows
    training: Rows
    held_out: Rows
    latest: Rows


@dataclass(eq=False)
class Node:
    """PyTorch is imported only when a message needs the model."""

    site: Site
    plan: Plan
    store: Store
    peers: Sequence[Site] = ()  # all sites of a simulation; none at a real site
    own_settings: dict[str, str | int | None] = field(default_factory=dict)
    home: Path | None = None  # a real site's folder
    max_epsilon: float | None = None
    held_out_logits: dict[tuple[int, bool], Floats] = field(default_factory=dict)
    _training_sets: dict[bool, "TrainingSet"] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.as_read = self.site
        if self.private and self.plan.data_schema:
            self.site = fitted(self.site, self.plan.data_schema)

    @property
    def private(self) -> bool:
        return self.plan.settings.epsilon is not None

    @cached_property
    def account(self) -> Account:
        """Under --epsilon, the one source of noise."""
        settings = self.plan.settings
        assert settings.epsilon is not None
        budget = Budget(settings.epsilon, settings.delta)
        if self.peers:
            return SeededAccount(budget, settings.seed, self.name)
        assert self.home is not None
        return SiteAccount(budget, self.plan.run, self.home, self.max_epsilon)

    @property
    def name(self) -> str:
        return self.site.name

    @property
    def settings(self) -> Settings:
        """The run's settings, with those that a real site decides for itself."""
        shared = self.plan.settings
        return shared.model_copy(update=self.own_settings) if self.own_settings else shared

    @cached_property
    def method(self) -> Method:
        return method_of(self.settings)

    @property
    def schema(self) -> Schema:
        assert self.plan.data_schema is not None
        return self.plan.data_schema

    @property
    def classes(self) -> int:
        return len(self.schema.classes)

    @cached_property
    def model(self) -> "FlatModel":
        from fedshift.models.flat import choose_device, working_model

        settings = self.settings
        device = choose_device(settings.device, settings.threads)
        shape, frozen = self.schema.shape, self.schema.frozen
        return working_model(
            settings.model, shape, self.classes, settings.seed, device, frozen, self.schema.encoder
        )

    def part(self, early: bool = False) -> Part:
        """All labelled rows or, if `early`, all but the latest, where the site can spare them."""
        rows, whole = self.site.train, self._whole
        if early and rows.times is not None and len(rows) and not self.private:
            earlier, latest = rows.latest(LATEST_SHARE)
            training, held_out = (
                share.subset(np.flatnonzero(np.isin(share.picked, earlier.picked)))
                for share in (whole.training, whole.held_out)
            )
            if len(training):
                return Part(earlier, training, held_out, latest)
        return whole

    def training_set(self, early: bool = False) -> "TrainingSet":
        if early not in self._training_sets:
            if self.method.pools_rows:
                data = _pooled(self.plan.model_dump_json(), tuple(self.peers), early)
            else:
                data = _training_set([self], early)
            self._training_sets = {early: data}
        return self._training_sets[early]

    def encoded(self, rows: Rows) -> tuple[Features, Ints]:
        return encode(rows, self.schema, self.settings.device), self.labels(rows)

    def labels(self, rows: Rows) -> Ints:
        """Those of test rows serve evaluation and the oracle alone."""
        return encode_labels(rows, self.schema)

    def class_counts(self, rows: Rows) -> Ints:
        labels = self.labels(rows)
        return np.bincount(labels[labels != UNLABELLED], minlength=self.classes)[: self.classes]

    def test_features(self) -> Features:
        if self._common_test:
            return self._common_test.features
        return encode(self.site.test, self.schema, self.settings.device)

    def test_logits(self) -> Floats:
        """Of the weights that `model` holds now."""
        if self._common_test:
            return self._common_test.logits(self.model)
        return self.model.logits(self.test_features())

    def read_state(self, kept: Kept) -> Weights:
        """As of its last accepted round; empty before the first."""
        if not kept.accepted:
            return {}
        state = load(self.store.read_state(self.name, kept.accepted))
        self.store.prune_states(self.name, kept)
        return state

    def write_state(self, round_number: int, state: Weights) -> None:
        arrays = {name: np.asarray(array, order="C") for name, array in state.items()}
        self.store.write(state_path(self.name, round_number), save(arrays))

    @cached_property
    def _common_test(self) -> "_CommonTest | None":
        if len(self.peers) < 2 or self.peers[0].test is not self.peers[1].test:
            return None
        return _common_test(self.plan.model_dump_json(), self.site.test)

    @cached_property
    def _whole(self) -> Part:
        rows, settings = self.site.train, self.settings
        share = 0 if self.private else settings.holdout  # one more row would move others across
        return Part(rows, *rows.split(share, settings.seed, self.name), rows.nothing())


@dataclass(eq=False)
class _CommonTest:
    """Test rows that all nodes have: a worker encodes them once, and scores each model once."""

    features: Features
    _last: "tuple[Tensor, Floats] | None" = None

    def logits(self, model: "FlatModel") -> Floats:
        if self._last is None or not self._last[0].equal(model.read()):
            self._last = model.read().clone(), model.logits(self.features)
        return self._last[1].copy()


@lru_cache(maxsize=1)
def _common_test(plan: str, rows: Rows) -> _CommonTest:
    schema = read_plan(plan).data_schema
    assert schema is not None
    return _CommonTest(encode(rows, schema))


def _training_set(nodes: Sequence[Node], early: bool) -> "TrainingSet":
    from fedshift.learning.batches import TrainingSet

    features, labels = zip(
        *(node.encoded(node.part(early).training) for node in nodes), strict=True
    )
    rows = features[0] if len(nodes) == 1 else np.concatenate(features)
    return TrainingSet.of(rows, np.concatenate(labels), nodes[0].classes, nodes[0].model.device)


@lru_cache(maxsize=1)
def _pooled(plan: str, sites: tuple[Site, ...], early: bool) -> "TrainingSet":
    return _training_set([Node(site, read_plan(plan), CarriedStore()) for site in sites], early)
