"""Each site's prevalence beside its last mix, for the page and the terminal."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedshift.report.table import counted
from fedshift.runs.records import NodeResult, NodeResults, Summary
from fedshift.shift.cautions import Caution
from fedshift.support.spelling import natural_order

VISIBLE_SHARE = 0.01  # a smaller share is folded away, and a smaller change is not marked
LINES_IN_SIGHT = 200
FEWEST_CLASSES_IN_SIGHT, MOST_CLASSES_IN_SIGHT = 4, 15
MOST_CLASSES, MOST_LINES = 30, 6000


@dataclass(frozen=True)
class Share:
    """One class at one site."""

    name: str
    last: float | None
    now: float | None
    low: float | None
    high: float | None
    true: float | None

    @property
    def size(self) -> float:
        return max(self.last or 0, self.now or 0, self.true or 0)

    @property
    def change(self) -> float:
        """0 unless the last share lies outside the interval."""
        if self.last is None or self.now is None or self.low is None or self.high is None:
            return 0.0
        near = abs(self.now - self.last) < VISIBLE_SHARE or self.low <= self.last <= self.high
        return 0.0 if near else self.now - self.last


@dataclass(frozen=True)
class SiteAnswer:
    name: str
    rows: str  # what it had, and what it lacked
    shares: Sequence[Share]
    folded: Sequence[Share]
    cautions: Sequence[Caution]

    @property
    def changes(self) -> list[Share]:
        """The largest first."""
        moved = [share for share in (*self.shares, *self.folded) if share.change]
        return sorted(moved, key=lambda share: -abs(share.change))


def lone_class(results: NodeResults) -> int | None:
    """Of two classes, one mirrors the other. The rarer is usually the one that is looked for."""
    mixes = [np.array(n.train_mix) * n.train_rows for n in results.nodes if n.train_mix]
    return 1 - int(np.sum(mixes, axis=0).argmax()) if mixes and len(results.classes) == 2 else None


def site_answers(
    results: NodeResults, summary: Summary, by_class: bool = False
) -> list[SiteAnswer]:
    """In natural order, with the sites that did not reply at the end of the run."""
    cautions: dict[str | None, list[Caution]] = {}
    for caution in summary.warnings:
        cautions.setdefault(caution.site, []).append(caution)
    count, lone, answers = len(results.nodes), None if by_class else lone_class(results), []
    for node in results.nodes:
        shares = _shares(node, results.classes)
        parts = _in_sight_and_folded(shares, count) if lone is None else ([shares[lone]], [])
        answers.append(SiteAnswer(node.node, _rows(node), *parts, cautions.get(node.node, [])))
    silent = summary.dropped.keys() - {node.node for node in results.nodes}
    answers += [SiteAnswer(name, "No reply at the end of the run", [], [], []) for name in silent]
    return sorted(answers, key=lambda answer: natural_order(answer.name))


def _shares(node: NodeResult, classes: Sequence[str]) -> list[Share]:
    last = node.recent_mix or node.train_mix
    mixes = last, node.prevalence, node.prevalence_low, node.prevalence_high
    blank: Sequence[float | None] = [None] * len(classes)
    columns = (mix or blank for mix in (*mixes, node.true_mix))
    return [Share(*values) for values in zip(classes, *columns, strict=True)]


def _in_sight_and_folded(shares: list[Share], sites: int) -> tuple[list[Share], list[Share]]:
    """The classes that changed come first, and then the commonest. Each part keeps their order."""
    room = min(max(LINES_IN_SIGHT // sites, FEWEST_CLASSES_IN_SIGHT), MOST_CLASSES_IN_SIGHT)
    ranked = sorted(shares, key=lambda share: (not share.change, -share.size))
    count = min(room, sum(share.size >= VISIBLE_SHARE for share in shares))
    if len(shares) <= count + 2:  # a fold would save nothing
        return shares, []
    most = max(count, min(MOST_CLASSES, MOST_LINES // sites))
    in_sight, folded = set(ranked[:count]), set(ranked[count:most])
    return [s for s in shares if s in in_sight], [s for s in shares if s in folded]


def _rows(node: NodeResult) -> str:
    past = counted(node.train_rows, "training row") if node.train_rows else "No training rows"
    if not node.test_rows:
        return f"{past}, no test rows"
    labelled = node.labelled_test_rows or sum(node.class_rows or [])
    if not (labelled or node.true_mix):
        return f"{past}, {counted(node.test_rows, 'unlabelled test row')}"
    part = f", {labelled:,} labelled" * (0 < labelled < node.test_rows)
    few = " (too few to score)" * (node.accuracy is None)
    return f"{past}, {counted(node.test_rows, 'test row')}{part}{few}"
