"""From a user's table to each site's series, by a run's model or by columns of probabilities."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedshift.data.classes import class_positions, merge_spellings
from fedshift.data.memory import Source
from fedshift.data.options import Layout
from fedshift.data.sites import UNLABELLED
from fedshift.data.tables.files.reading import RawTable
from fedshift.data.tables.loading import labels_in, weights_in
from fedshift.data.times.periods import Grouping, Period
from fedshift.errors import InputError
from fedshift.monitoring.network import Findings, learn, total_by_period
from fedshift.monitoring.record import Lessons
from fedshift.monitoring.series import Series
from fedshift.shift.cautions import Caution
from fedshift.shift.cell import Cell, Estimate
from fedshift.shift.left_out import LeftOut
from fedshift.shift.safeguards.guarded import Guarded
from fedshift.shift.safeguards.history import History
from fedshift.support.arrays import Floats, Ints
from fedshift.support.spelling import key, listed, natural_order, shown

MOST_CELLS, MOST_GROUPS = 200_000, 100
YES, NO = ("1", "1.0", "true", "yes", "y", "x"), ("0", "0.0", "false", "no", "n")
NO_GROUP = "(blank)"

Progress = Callable[[Sequence[Any], str], Iterable[Any]]  # goes through items, and shows how far


def no_progress(items: Sequence[Any], doing: str) -> Iterable[Any]:
    return items


def no_cautions(*_: object) -> list[Caution]:
    return []


@dataclass(frozen=True)
class Asked:
    """The flags that any table may be monitored with."""

    every: str
    audit: str | None = None
    by: str | None = None
    weight: str | None = None


@dataclass(frozen=True)
class Scored:
    """One site's rows, as a model sees them."""

    name: str
    positions: Ints
    cell: Cell
    trained: NDArray[np.bool]
    model: Callable[[Period], Guarded]
    cautions: Callable[[Guarded, Cell, Estimate], Iterable[Caution]] = no_cautions
    left_out: LeftOut | None = None


@dataclass(frozen=True)
class Table:
    """All sites' rows, apart from what a model takes of them."""

    classes: Sequence[str]
    grouping: Grouping
    labels: Ints
    drawn: NDArray[np.bool]
    weights: Floats | None = None
    groups: dict[str, NDArray[np.bool]] = field(default_factory=dict)
    warnings: Sequence[str] = ()
    raw: RawTable | None = None  # the user's, unless a scenario dealt the rows

    @classmethod
    def of(
        cls,
        raw: RawTable,
        layout: Layout,
        classes: Sequence[str],
        grouping: Grouping,
        asked: Asked,
        sites: Collection[Ints],
    ) -> "Table":
        """`sites` has the rows of each that is monitored. The others' labels are not read."""
        labels, warnings = _labels(raw, layout, classes, np.concatenate([*sites]))
        drawn = _marked(raw, asked.audit) if asked.audit else np.zeros(len(raw), bool)
        weights = weights_in(raw, asked.weight) if asked.weight else None
        groups = _groups(raw, asked.by) if asked.by else {}
        cells = min(len(sites) * len(grouping.periods) * (1 + len(groups)), 2 * len(raw))
        if cells > MOST_CELLS:
            raise InputError(
                f"These sites, periods and groups make about {cells:,} cells, and the limit is "
                f"{MOST_CELLS:,}. Choose a longer --every."
            )
        return cls(classes, grouping, labels, drawn, weights, groups, warnings, raw)

    @property
    def counted(self) -> NDArray[np.bool]:
        return np.ones(len(self.labels), bool) if self.weights is None else self.weights > 0

    def series(self, site: Scored) -> Iterator[Series]:
        """The site's own, and then its subgroups'."""
        counted = self.counted
        for group, marked in {"": counted, **self.groups}.items():
            own = np.flatnonzero(marked[site.positions] & counted[site.positions])
            rows = site.positions[own]
            weights = None if self.weights is None else self.weights[rows]
            if len(rows):
                yield Series(
                    site.name,
                    replace(site.cell[own], weights=weights),
                    self.labels[rows],
                    self.grouping.periods,
                    self.grouping.positions[rows],
                    self.drawn[rows],
                    site.trained[own],
                    _of_a_subgroup(site.model) if group else site.model,
                    no_cautions if group else site.cautions,
                    site.left_out,
                    group,
                )


class Read:
    """Each site's series. `start` is what the model knew, and `general` holds for every cell."""

    def __init__(
        self,
        table: Table,
        sites: Iterable[Scored],
        start: Lessons,
        warnings: list[str],
        general: Sequence[Caution] = (),
    ) -> None:
        self.table, self.start, self.warnings, self.general = table, start, warnings, general
        self.everyone, self.rows = list[Series](), dict[str, Ints]()
        for site in sites:
            self.everyone += table.series(site)
            self.rows[site.name] = site.positions
        self.everyone.sort(key=lambda each: (natural_order(each.site), natural_order(each.group)))
        self.sites = [series for series in self.everyone if not series.group]
        if not any(series.steps for series in self.sites):
            raise InputError("No row of this site has both a period and a weight above 0.")

    def findings(
        self, lessons: dict[Period, Lessons] | None = None, progress: Progress = no_progress
    ) -> Findings:
        """Without a coordinator's `lessons`, these sites learn them among themselves."""
        lessons = lessons or learn(
            self.table.grouping.periods,
            self.start,
            total_by_period(series.residuals() for series in self.sites),
            lambda so_far: total_by_period(series.tried(so_far) for series in self.sites),
        )
        everyone = progress(self.everyone, "Estimating")
        answers = [each for series in everyone for each in series.answers(lessons)]
        totals = total_by_period({each.period: each.sums()} for each in answers if not each.group)
        return Findings.of(self.table.classes, totals, answers, self.warnings, self.general)


def existing(path: Source) -> Source:
    if not path.is_file():
        raise InputError(f"There is no file called {path}. A table is needed here.")
    return path


def name_of(path: Source) -> str:
    """For the one site of a table that names none."""
    return path.stem if isinstance(path, Path) else "all rows"


def _of_a_subgroup(model: Callable[[Period], Guarded]) -> Callable[[Period], Guarded]:
    """Its mix may be far from its site's, which is no more than a first guess."""
    blank = cache(without_history)
    return lambda period: blank(model(period))


def without_history(site: Guarded) -> Guarded:
    blank = History.stored({}, len(site.reference))
    return replace(site, history=blank, pooled_mix=site.last_mix)


def _labels(
    raw: RawTable, layout: Layout, classes: Sequence[str], rows: Ints
) -> tuple[Ints, list[str]]:
    labels = np.full(len(raw), UNLABELLED)
    if not (layout.label and raw.find(layout.label)):
        note = f"{raw.path} has no column {shown(layout.label or 'label')}, so no label is used."
        return labels, [note]
    kept = ",".join(filter(None, [layout.keep_label, *classes]))
    codes, names = labels_in(raw, layout.model_copy(update={"keep_label": kept}))
    labels[rows] = np.array([*class_positions(names, classes), UNLABELLED])[codes[rows]]
    if not (strangers := [names[code] for code in np.unique(codes[labels == len(classes)])]):
        return labels, []
    return labels, [
        f"unknown-labels: {np.sum(labels == len(classes)):,} rows have a label that is no class of "
        f"the model: {listed(strangers)}, first in {raw.where(int(labels.argmax()))}. They count "
        "toward no class. Correct them or, for a new class, train again."
    ]


def _coded(raw: RawTable, column: str) -> tuple[list[str], Ints]:
    """A column's distinct cells, of which the last is a blank, and each row's among them."""
    coded = raw.text(raw.require(column)).dictionary_encode()
    values = [*coded.dictionary.to_pylist(), ""]
    return values, coded.indices.fill_null(len(values) - 1).to_numpy()


def _marked(raw: RawTable, column: str) -> NDArray[np.bool]:
    values, codes = _coded(raw, column)
    for at, value in enumerate(values):
        if key(value) not in (*YES, *NO, ""):
            raise InputError(
                f"{raw.where(int((codes == at).argmax()))}: column {shown(column)} has "
                f"{shown(value)}. Mark the audited rows with 1 or yes, and leave the others blank."
            )
    marked: NDArray[np.bool] = np.isin(list(map(key, values)), YES)[codes]
    return marked


def _groups(raw: RawTable, column: str) -> dict[str, NDArray[np.bool]]:
    values, codes = _coded(raw, column)
    if len(values) > MOST_GROUPS + 1:
        raise InputError(
            f"Column {shown(column)} has {len(values) - 1:,} values, and --by takes up to "
            f"{MOST_GROUPS}. Group them in a new column, such as an age band."
        )
    codes, names = merge_spellings([value or NO_GROUP for value in values], codes)
    return {name: codes == at for at, name in enumerate(names)}
