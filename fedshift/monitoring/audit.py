"""Which rows of the latest period to label, so that the intervals narrow most."""

import heapq
from collections.abc import Sequence

import numpy as np

from fedshift.monitoring.network import Findings
from fedshift.monitoring.reading import Read, Table
from fedshift.monitoring.record import Answer
from fedshift.support.arrays import Ints
from fedshift.support.files import csv_text
from fedshift.support.seeds import generator

MARK = "audit"
DOUBT = 9.0  # times a nowcast's variance: an audit is most use where that was too sure


def allotted(answers: Sequence[Answer], room: Sequence[int], labels: int) -> list[int]:
    """Label by label, to the site whose intervals shrink most. Each has only so much `room`."""
    counts = [0] * len(answers)

    def gain(at: int) -> float:
        best, rows = answers[at].best, counts[at] + np.array([[0], [1]])
        sampled = 4 * rows / np.maximum(1 - rows / room[at], 1e-9)
        variances = best.share * (1 - best.share) / (1 / (DOUBT * best.variance + 1e-12) + sampled)
        return float((variances[0] - variances[1]).sum())

    queue = [
        (-gain(at), at)
        for at, answer in enumerate(answers)
        if room[at] and answer.labelled < answer.rows
    ]
    heapq.heapify(queue)
    while queue and sum(counts) < labels:
        at = heapq.heappop(queue)[1]
        counts[at] += 1
        if counts[at] < room[at]:
            heapq.heappush(queue, (-gain(at), at))
    return counts


def drawn(read: Read, findings: Findings, labels: int) -> Ints:
    """Of the rows that no audit has drawn. One with a label may be, or it would be no sample."""
    table, answers = read.table, [answer for answer in findings.latest if not answer.group]
    latest = table.grouping.periods.index(findings.network[-1].period)
    undrawn = (table.grouping.positions == latest) & ~table.drawn & table.counted
    by_site = (read.rows[answer.site] for answer in answers)
    rows = [own[undrawn[own]] for own in by_site]
    counts = allotted(answers, list(map(len, rows)), labels)
    picked = [
        generator(0, "audit", answer.site, answer.period.name).permutation(own)[:count]
        for answer, own, count in zip(answers, rows, counts, strict=True)
    ]
    return np.sort(np.concatenate([np.zeros(0, np.int64), *picked]))


def audit_csv(table: Table, rows: Ints, mark: str | None) -> str:
    """Those rows as they are in the table, after their number there, and marked as audited."""
    raw = table.raw
    assert raw is not None
    mark = (mark and raw.find(mark)) or raw.find(MARK) or MARK
    names = [name for name in raw.header if name != mark]
    columns = [map(_cell, raw.typed(name).take(rows).to_pylist()) for name in names]
    lines = zip(np.asarray(raw.lines)[rows].tolist(), *columns, [1] * len(rows), strict=True)
    return csv_text([["row in the table" if raw.find("row") else "row", *names, mark], *lines])


def _cell(text: str | None) -> object:
    """A negative number must not be taken for a formula."""
    try:
        return float(text) if text and text.startswith("-") and "." in text else text
    except ValueError:
        return text
