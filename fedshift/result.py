"""A finished run, in Python: its figures, its tables, and predictions for new rows."""

import html
import os
import warnings
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from fedshift.data.new_rows import read_new_rows
from fedshift.data.times.periods import known_period
from fedshift.errors import InputError
from fedshift.monitoring.api import as_frame, as_source
from fedshift.monitoring.by_run import by_run
from fedshift.monitoring.reading import Asked
from fedshift.report.console import figures_of
from fedshift.report.missed import missed_classes
from fedshift.runs import frames
from fedshift.runs.card import read_card, time_column
from fedshift.runs.folder import RunFolder
from fedshift.runs.groups import GroupedPrediction, predict_groups
from fedshift.runs.handover import handed_again
from fedshift.runs.records import Summary
from fedshift.settings import user_path
from fedshift.shift.cautions import lines
from fedshift.support import plugins
from fedshift.support.files import printable
from fedshift.support.process_state import borrowed

MOST_WARNINGS_SHOWN = 8


class _Run:
    """What is small is read at once, so that it outlasts a folder that is overwritten."""

    def __init__(self, path: Path, objects: plugins.Objects, encoder: str | None) -> None:
        self.folder = RunFolder(path.absolute())
        self.summary, self.nodes = self.folder.summary(), self.folder.nodes()
        self.rounds, self.card = self.folder.rounds(), read_card(path, encoder)
        missed = missed_classes(self.nodes, self.folder.scores())
        self.notes = [*([missed.warning] if missed else []), *self.folder.notes()]
        with plugins.handing(objects):
            self.code = plugins.code_of(self.card, ("model", "estimator"))

    def checked_path(self) -> Path:
        if self.folder.summary() != self.summary:
            raise InputError(f"{self.folder.path} now holds another run. Load that one.")
        return self.folder.path

    @cached_property
    def predictions(self) -> pd.DataFrame:
        return frames.predictions(self.checked_path(), self.nodes, self.card.id is None)


class Result(Summary):
    """What `fedshift_sim.simulate` and `fedshift.load` return. Its fields are summary.json's."""

    _run: _Run

    @property
    def folder(self) -> Path:
        return self._run.folder.path

    @property
    def history(self) -> pd.DataFrame:
        """The loss of each round, and the scores of those that were evaluated."""
        return frames.history(self._run.rounds)

    @property
    def sites(self) -> pd.DataFrame:
        """Each site's rows and scores."""
        return frames.sites(self._run.nodes.nodes)

    @property
    def prevalence(self) -> pd.DataFrame:
        """Each class's share of each site's test rows, with its 95% interval."""
        return frames.prevalence(self._run.nodes)

    @property
    def predictions(self) -> pd.DataFrame:
        """Each test row's class and probabilities. Empty for named data sets and validation."""
        return self._run.predictions

    def predict(
        self, rows: Any, *, site: object = None, every: str | None = None, time: str | None = None
    ) -> pd.Series:
        """Each row's likeliest class, by `predict_proba`."""
        probabilities = self._probabilities(rows, self._predicted(rows, site, every, time))
        return probabilities.idxmax(axis=1).rename("predicted")

    def predict_proba(
        self, rows: Any, *, site: object = None, every: str | None = None, time: str | None = None
    ) -> pd.DataFrame:
        """A column for each class, adapted to the mix that `prevalence_of` finds in these rows."""
        return self._probabilities(rows, self._predicted(rows, site, every, time))

    def prevalence_of(
        self, rows: Any, *, site: object = None, every: str | None = None, time: str | None = None
    ) -> pd.DataFrame:
        """Each class's share of `rows`, with its 95% interval. They need no labels.

        `rows` is a DataFrame, an array, a torch Dataset or a path. A table with the run's site
        column is handled site by site. `site` picks one of them, or says whose the rows are.
        `every` is day, week, month, quarter, year or a number, by `time` or the run's column.
        """
        groups = self._predicted(rows, site, every, time).groups
        return frames.grouped_prevalence(groups, self._run.nodes.classes)

    def monitor(
        self,
        rows: Any,
        *,
        every: str | float = "month",
        site: object = None,
        time: str | None = None,
        audit: str | None = None,
        by: str | None = None,
        weight: str | None = None,
    ) -> pd.DataFrame:
        """Each class's share at each site in each period, with the labels that have come so far.

        `rows` is a DataFrame or a path. The other arguments are the flags of `fedshift monitor`,
        and docs/monitor.md describes the table returned.
        """
        run, card = self._run.checked_path(), self._run.card
        asked = Asked(known_period(every), audit, by, weight or card.weight)
        named = [card.label, card.id, card.site, time or card.time, audit, by, asked.weight]
        source, whose = as_source(rows, named), None if site is None else str(site)
        with borrowed(), plugins.handing(self._run.code):
            plugins.check_handed(card, ("model", "estimator"), plugins.LOAD)
            return as_frame(by_run(run, card, source, asked, whose, time))

    def _predicted(
        self, rows: Any, site: object, every: str | None, time: str | None
    ) -> GroupedPrediction:
        run, card = self._run.checked_path(), self._run.card
        every = None if every is None else known_period(every)
        time = time_column(card, every, time)
        source = as_source(rows, [card.id, card.site, time, card.weight])
        # No id is missed: the DataFrame's index tells the rows apart.
        id = card.id if isinstance(rows, pd.DataFrame) and card.id in rows else None
        new = read_new_rows(source, card.data_schema, card.layout(id=id, time=time), every)
        with borrowed(), plugins.handing(self._run.code):
            plugins.check_handed(card, ("model", "estimator"), plugins.LOAD)
            found = predict_groups(run, card, new, None if site is None else str(site), "auto")
        for warning in found.warnings:
            warnings.warn(warning, stacklevel=3)
        return found

    def _probabilities(self, rows: Any, found: GroupedPrediction) -> pd.DataFrame:
        rows, index = rows[0] if isinstance(rows, tuple) else rows, found.rows.picked
        if isinstance(rows, pd.DataFrame):
            index = rows.index[index]
        elif found.rows.pool_ids is not None:  # the files of a folder of images
            index = found.rows.pool_ids[index].tolist()
        return pd.DataFrame(found.adapted, index, frames.typed(self._run.nodes.classes))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Summary):
            return NotImplemented
        return self.model_dump() == other.model_dump()

    def __repr__(self) -> str:
        figures = [f"{title:<24} {value}" for title, value in figures_of(self).items()]
        return "\n".join(map(printable, [self._title(), *figures, *self._notes()]))

    __str__ = __repr__

    def _repr_html_(self) -> str:
        table = "".join(
            f'<tr><th style="text-align: left; white-space: pre">{title}</th><td>{value}</td></tr>'
            for title, value in figures_of(self).items()
        )
        title, *notes = (f"<p>{html.escape(text)}</p>" for text in [self._title(), *self._notes()])
        # These classes keep a notebook from reading text between two $ signs as a formula.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore">{title}<table>{table}</table>'
            f"{''.join(notes)}</div>"
        )

    def _title(self) -> str:
        return (
            f"{self.method.rpartition(':')[2]}, sites: {self.nodes:,}, rounds: {self.rounds:,}, "
            f"in {self.folder}"
        )

    def _notes(self) -> list[str]:
        texts = list(dict.fromkeys([*lines(self.warnings), *self._run.notes]))
        rest = [f"Further warnings are in {self.folder / 'events.jsonl'}."]
        shown = [f"Warning: {text}" for text in texts[:MOST_WARNINGS_SHOWN]]
        return shown + rest * (len(texts) > len(shown))


def load(
    run: str | os.PathLike[str],
    *,
    model: Any = None,
    estimator: Any = None,
    encoder: str | os.PathLike[str] | None = None,
) -> Result:
    """The finished run in the folder `run`.

    To predict, a run whose `model` or `estimator` was a Python object needs it handed over again.
    `encoder` is where the run's own is now, if it has moved.
    """
    folder = RunFolder(user_path(os.fspath(run)))
    given = {"model": model, "estimator": estimator}
    given = {setting: thing for setting, thing in given.items() if thing is not None}
    objects = handed_again(folder.settings(), given) if given else {}
    opened = _Run(folder.path, objects, None if encoder is None else os.fspath(encoder))
    result = Result(**dict(opened.summary))
    result._run = opened
    return result
