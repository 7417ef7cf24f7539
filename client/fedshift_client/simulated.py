"""Simulated nodes. Each sees its own home, and is handed whatever takes all nodes' rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from safetensors.numpy import save

from fedshift.data.checks import findings
from fedshift.data.inputs import encode
from fedshift.data.sites import UNLABELLED, Rows, Site
from fedshift.data.tables.encoding import Telling, common_categories
from fedshift.node.inspection import as_cautions, data_cautions, in_rows
from fedshift.node.node import Answer, Home, Node, training_set
from fedshift.protocol import Plan
from fedshift.runs.store import Store, site_result_path, site_tallies_path
from fedshift.shift.cautions import Caution
from fedshift.support.arrays import Features, Floats, Ints
from fedshift_client.privacy.outbox import Outbox, simulated_outbox

if TYPE_CHECKING:
    from torch import Tensor

    from fedshift.learning.batches import TrainingSet


@dataclass(eq=False)
class Simulation:
    sites: Sequence[Site]
    store: Store
    _outboxes: dict[int, Outbox] = field(default_factory=dict)
    _joint: "_Joint | None" = None

    def outbox(self, index: int, plan: Plan) -> Outbox:
        if self._joint is None or self._joint.plan is not plan:
            self._joint, self._outboxes = _Joint(self.sites, self.store, plan), {}
        if index not in self._outboxes:
            home = SimulatedHome(
                self.sites[index], self.store, {}, len(self.sites), joint=self._joint
            )
            self._outboxes[index] = simulated_outbox(home, plan)
        return self._outboxes[index]


@dataclass(eq=False)
class _Joint:
    """What follows from all nodes' rows under one plan. A worker works each out once."""

    sites: Sequence[Site]
    store: Store
    plan: Plan
    _pooled: "dict[bool, TrainingSet]" = field(default_factory=dict)
    _scored: "tuple[Tensor, Floats] | None" = None
    _classified: "tuple[Tensor, Ints] | None" = None

    @cached_property
    def common_categories(self) -> dict[str, set[str]]:
        return common_categories(
            [(s.train.pool.columns, s.train.picked) for s in self.sites if s.train]
        )

    def pooled(self, early: bool) -> "TrainingSet":
        if early not in self._pooled:
            nodes = [Node(Home(site, self.store), self.plan) for site in self.sites]
            self._pooled = {early: training_set(nodes, early)}
        return self._pooled[early]

    def has_common_test(self, site: Site) -> bool:
        return len(self.sites) > 1 and all(site.test is each.test for each in self.sites[:2])

    @cached_property
    def test_features(self) -> Features:
        return encode(self.sites[0].test, self.plan.agreed, self.plan.settings.device)

    def test_logits(self, node: Node) -> Floats:
        if self._scored is None or not self._scored[0].equal(node.model.read()):
            self._scored = node.model.read().clone(), node.model.logits(self.test_features)
        return self._scored[1].copy()

    def test_classes(self, node: Node) -> Ints:
        """Nodes that were dealt their test rows have many in common, and each is scored once.

        Logits are not shared so: their last bits would depend on which nodes a worker has.
        """
        rows, weights = node.site.test, node.model.read()
        if self._classified is None or not self._classified[0].equal(weights):
            self._classified = weights.clone(), np.full(len(rows.pool_labels), UNLABELLED)
        classes = self._classified[1]
        if new := rows.parted(classes[rows.picked] == UNLABELLED)[1]:
            features = encode(new, node.schema, node.settings.device)
            classes[new.picked] = node.model.logits(features).argmax(axis=1)
        return classes[rows.picked]


@dataclass(eq=False)
class SimulatedHome(Home):
    joint: _Joint = field(kw_only=True)

    def telling(self, told: Telling) -> Telling:
        told = super().telling(told)
        if self.joint.plan.settings.thresholds == "site":
            return told
        common = self.joint.common_categories if self.site.train.pool.columns else None
        return replace(told, fewest_numbers=1, common=common)

    def cautions(self, node: Node) -> list[Caution]:
        """The first node speaks for a file that all share, and for rows that were dealt."""
        sites, site, schema = self.joint.sites, node.site, node.schema
        if len(sites) == 1 or sites[0].train.pool is not sites[1].train.pool:
            return data_cautions(node, in_full=True)
        first = self.site is sites[0]
        found = list(findings.in_files(site.train, site.test, schema)) if first else []
        if site.real:
            own = in_rows(site, node.part().training, schema)
            return as_cautions(found, None) + as_cautions(own, node.name)
        if first:  # Nodes that were dealt their rows differ by design, so all are judged as one.
            train, test = _joined([s.train for s in sites]), _joined([s.test for s in sites])
            if test.pool is not train.pool:  # with those that no node could be dealt
                test = test.everything()
            found += in_rows(Site("", train, test), train.nothing(), schema)
        return as_cautions(found, None)

    def training_set(self, node: Node, early: bool) -> "TrainingSet":
        pools = node.method.pools_rows
        return self.joint.pooled(early) if pools else super().training_set(node, early)

    def test_features(self, node: Node) -> Features:
        common = self.joint.has_common_test(node.site)
        return self.joint.test_features if common else super().test_features(node)

    def test_logits(self, node: Node) -> Floats:
        common = self.joint.has_common_test(node.site)
        return self.joint.test_logits(node) if common else super().test_logits(node)

    def test_classes(self, node: Node) -> Ints:
        joint, site = self.joint, node.site
        dealt = site.test.pool is joint.sites[0].test.pool and not joint.has_common_test(site)
        return joint.test_classes(node) if dealt else super().test_classes(node)

    def keep(self, node: Node, answer: Answer) -> None:
        """In the run folder, whatever a real site would have at home alone."""
        if node.settings.withholds:
            outcome = answer.outcome.model_dump_json(indent=2)
            self.store.write(site_result_path(node.name), outcome.encode())
            self.store.write(site_tallies_path(node.name), save(answer.tallies))


def _joined(parts: list[Rows]) -> Rows:
    used = np.zeros(len(parts[0].pool_labels), bool)
    for rows in parts:
        used[rows.picked] = True
    return replace(parts[0], picked=np.flatnonzero(used))
