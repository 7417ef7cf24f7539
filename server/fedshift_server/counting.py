"""Counting the federation's labels, and when to count them again."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from fedshift import protocol, queries
from fedshift.aggregation.census import Census
from fedshift.runs.checkpoint import Progress
from fedshift.support.arrays import Weights
from fedshift_server.federation import MOST_TRIES, Federation, Member


@dataclass
class Counting:
    federation: Federation
    _last: tuple[bool, Census] | None = None
    _counted: set[Member] = field(default_factory=set)
    _missed: Counter[Member] = field(default_factory=Counter)

    def census(self, early: bool) -> Census:
        """With `early`, of all but the rows that the backtest will try."""
        members = self.federation.labelled()
        online = set(self.federation.online(members))
        uncounted = any(self._missed[member] < MOST_TRIES for member in online - self._counted)
        revoked = not self._counted <= set(members)
        if self._last is None or self._last[0] != early or uncounted or revoked:
            self._last = early, Census.of(self._count(early))
            self._missed.update(online - self._counted)
        return self._last[1]

    def takes_ratios(self, progress: Progress) -> bool:
        return True

    def _count(self, early: bool) -> Weights:
        request, federation = protocol.Request(early=early), self.federation
        total, senders, _ = federation.put(queries.CENSUS, request, federation.labelled())
        self._counted = set(senders)
        return total


@dataclass
class CountingOnce(Counting):
    """For masked sums, where a second one with one more site would expose that site."""

    kept: dict[bool, list[list[float]]] = field(kw_only=True)  # by `early`

    def census(self, early: bool) -> Census:
        if early not in self.kept:
            self.kept[early] = self._count(early)["census"].tolist()
        return Census.of({"census": np.array(self.kept[early])})

    def takes_ratios(self, progress: Progress) -> bool:
        return not progress.test_priors
