"""A comparison's runs, gathered into the rows of its tables, and each row's baseline."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fedshift.data.deal.drift import DRIFTING
from fedshift.methods import BASELINE, title_of
from fedshift.report.facts import dataset_name, setting_text
from fedshift.report.table import counted
from fedshift.runs.compared import (
    DATA_SETTINGS,
    OWN,
    Average,
    ComparedRun,
    data_key,
    flat,
    summary_of,
    varying,
)
from fedshift.runs.folder import RunFolder
from fedshift.runs.records import Summary
from fedshift.settings import Settings, dashed
from fedshift.settings.groups import Data, Protection, Training, names

THE_BASELINES = names(Data, Training, Protection) - {"data_dir", "seed"}
IN_TITLES = ("skew", "train_alpha", "test_alpha", "classes_per_node", "periods", "period_rows")


@dataclass(frozen=True)
class Row:
    """One method or variant, at one point of its sweep, on one set of nodes, over its seeds."""

    label: str
    settings: Settings  # of its first run, with the chosen values once that has started
    runs: list[ComparedRun] = field(default_factory=list)
    finished: list[RunFolder] = field(default_factory=list)
    summaries: list[Summary] = field(default_factory=list)

    @property
    def asked(self) -> Settings:
        return self.runs[0].settings

    @property
    def selected(self) -> set[str]:
        """The settings that were chosen on validation rows."""
        return set() if self.runs[0].selected_on is None else set(self.runs[0].candidate)


@dataclass(frozen=True)
class Group:
    """The rows that had the same nodes and data."""

    title: str
    rows: list[Row]


def read_groups(path: Path, runs: Sequence[ComparedRun], average: Average = "sites") -> list[Group]:
    by_data: dict[tuple[object, ...], dict[str, Row]] = {}
    for run in runs:
        rows = by_data.setdefault(data_key(run.settings), {})
        folder = RunFolder(path / run.folder)
        label = row_label(run)
        if label not in rows:
            rows[label] = Row(label, folder.settings() if folder.started else run.settings)
        row = rows[label]
        row.runs.append(run)
        if folder.finished:
            row.finished.append(folder)
            row.summaries.append(summary_of(folder, average))
    groups = [list(rows.values()) for rows in by_data.values()]
    return [Group(*pair) for pair in zip(_titles(groups), groups, strict=True)]


def row_label(run: ComparedRun) -> str:
    return label_of(run.name, run.candidate if run.selected_on is None else {})


def is_called(run: ComparedRun, name: str) -> bool:
    """By its row's name or label. A method's name leaves out the variants that use it."""
    names = [run.name, row_label(run)]
    if run.name.partition(" (")[0] == (title := title_of(run.settings.method)):
        names += [title, run.settings.method]
    return name.strip().lower() in map(str.lower, names)


def label_of(name: str, values: Mapping[str, object]) -> str:
    return ", ".join([name, *(f"{heading(k)} {setting_text(v)}" for k, v in values.items())])


def heading(key: str) -> str:
    return dashed(key.removeprefix(OWN))


def baseline_of(row: Row, group: Group, name: str | None) -> Row | None:
    """The one row of that name that agrees with `row` in all in which such rows differ."""
    if name is None or name.lower() == BASELINE:
        return _fedavg_of(row, group)
    called = [other for other in group.rows if is_called(other.runs[0], name)]
    swept, own = varying([other.asked for other in called]), flat(row.asked)
    matches = (o for o in called if all(flat(o.asked).get(key) == own.get(key) for key in swept))
    return None if row in called else next(matches, None)


def _fedavg_of(row: Row, group: Group) -> Row | None:
    """The FedAvg row on the same model that agrees with `row` in all that is swept for either.

    A setting is swept if the rows of one method differ in it, by a list or as variants.
    """
    fedavg = [other for other in group.rows if other.asked.method == BASELINE]
    if row.asked.method == BASELINE:
        return None
    alike = [other for other in group.rows if _form(other) == _form(row)]
    swept = {*_telling(fedavg), *_telling(alike)} - {"model"}
    matches = [
        other
        for other in fedavg
        if not _differing(row, other, swept) - row.selected - other.selected
    ]
    same_model = [other for other in matches if other.settings.model == row.settings.model]
    matches = same_model or [each for each in matches if "model" in each.selected | row.selected]
    if _telling(matches):
        return None
    return next((other for other in matches if other.finished), None)


def _form(row: Row) -> tuple[object, ...]:
    """IW-ERM as published counts as a method of its own."""
    return row.asked.method, row.asked.predictor, row.asked.class_parts


def _telling(rows: Sequence[Row]) -> list[str]:
    """The settings in which rows differ, of those that would change FedAvg's accuracy."""
    return [key for key in varying([row.asked for row in rows]) if key in THE_BASELINES]


def _differing(row: Row, other: Row, keys: set[str]) -> set[str]:
    return {key for key in keys if getattr(row.asked, key) != getattr(other.asked, key)}


def _titles(groups: Sequence[Sequence[Row]]) -> list[str]:
    """Where the usual words do not tell tables apart, the settings that do are added."""
    titles, firsts = [_title(rows) for rows in groups], [rows[0].asked for rows in groups]
    distinct = []
    for title, settings in zip(titles, firsts, strict=True):
        twins = [first for other, first in zip(titles, firsts, strict=True) if other == title]
        keys = [key for key in varying(twins) if key in DATA_SETTINGS]
        distinct.append(label_of(title, {key: flat(settings)[key] for key in keys}))
    return distinct


def _title(rows: Sequence[Row]) -> str:
    settings = rows[0].asked
    nodes = next((summary.nodes for row in rows for summary in row.summaries), settings.nodes)
    words = [dataset_name(settings)]
    if rows[0].runs[0].dealt:
        words.append(Path(settings.partition or settings.scenario).name)
    words += [
        f"{name.replace('_', ' ')} {getattr(settings, name)}"
        for name in IN_TITLES
        if name in (*settings.model_dump(exclude_defaults=True), *rows[0].runs[0].swept)
    ]
    words += [counted(nodes, "site")] + ["one common test set"] * settings.common_test
    if settings.scenario in DRIFTING:
        words.append("labels a period late" if settings.late_labels else "no new labels")
    return ", ".join(words + ["scored on validation rows"] * settings.validation)
