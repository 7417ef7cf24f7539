"""Counting the federation's labels, and when to count them again."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from flwr.app import RecordDict

from fedshift import protocol
from fedshift.aggregation.census import Census
from fedshift.support.arrays import Weights
from fedshift_server.admission import MOST_TRIES
from fedshift_server.federation import Federation, Member
from fedshift_server.queries import checked_sums

Kept = dict[bool, list[list[float]]]  # by `early`


@dataclass
class Counting:
    """A secure run has `kept`, and counts once: a count with one more site would expose it."""

    federation: Federation
    classes: int
    kept: Kept | None
    _last: tuple[bool, Census] | None = None
    _counted: set[Member] = field(default_factory=set)
    _missed: Counter[Member] = field(default_factory=Counter)

    def census(self, early: bool) -> Census:
        """With `early`, of all but the rows that the backtest will try."""
        if self.kept is not None:
            if early not in self.kept:
                self.kept[early] = self._count(early)["census"].tolist()
            return Census.of({"census": np.array(self.kept[early])})
        members = self.federation.labelled()
        online = set(self.federation.online(members))
        uncounted = any(self._missed[member] < MOST_TRIES for member in online - self._counted)
        revoked = not self._counted <= set(members)
        if self._last is None or self._last[0] != early or uncounted or revoked:
            self._last = early, Census.of(self._count(early))
            self._missed.update(online - self._counted)
        return self._last[1]

    def _count(self, early: bool) -> Weights:
        shapes = {"census": (4, self.classes)}

        def read(_: Member, content: RecordDict) -> Weights:
            counts = checked_sums(content, shapes)["census"]
            if counts.min() < 0 or counts[0].sum() < 1 or abs(counts[2].sum() - 1) > 1e-6:
                raise ValueError("its label counts are not valid")
            return {"census": counts}

        config, federation = protocol.body_config(protocol.Request(early=early)), self.federation
        configs = dict.fromkeys(federation.labelled(), config)
        question = federation.question(protocol.CENSUS, "the count of labels", configs, {}, shapes)
        total, senders = federation.total(question, read)
        self._counted = set(senders)
        return total
