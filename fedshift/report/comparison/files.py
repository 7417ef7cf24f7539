"""The files of a comparison: results.csv, results.md, results.tex and report.html."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedshift.report.comparison.results import csv_rows, group_tables, selection_tables
from fedshift.report.comparison.rows import Group, read_groups
from fedshift.report.facts import Run, dataset_name, setting_text
from fedshift.report.figures.mixes import mixes_plot
from fedshift.report.figures.scores import curves_plot, periods_plot, spread_plot
from fedshift.report.page import Plot, Section, write_page
from fedshift.report.table import Table, counted, write_tables
from fedshift.runs.compared import read_comparison
from fedshift.runs.folder import PERIOD_ERRORS, RunFolder
from fedshift.settings import dashed
from fedshift.support.arrays import Floats
from fedshift.support.files import csv_text, slug, write_atomically


def write_comparison_report(path: Path, page: bool = True) -> list[Table]:
    """Tabulate whichever of the runs have finished, and return the tables."""
    comparison = read_comparison(path)
    groups = read_groups(path, comparison.runs, comparison.average)
    selection = selection_tables(path, comparison)
    tables = [table for group in groups for table in group_tables(group, comparison)]
    write_atomically(path / "results.csv", csv_text(csv_rows(path, comparison.runs)))
    if comparison.trials:
        write_atomically(path / "selection.csv", csv_text(csv_rows(path, comparison.trials)))
    else:
        (path / "selection.csv").unlink(missing_ok=True)
    write_tables(path, tables + selection)
    if page:
        runs = comparison.runs + comparison.trials
        datasets = dict.fromkeys(dataset_name(run.settings) for run in runs)
        settings = [_settings_table(group) for group in groups]
        write_page(
            path,
            f"Comparison on {', '.join(datasets)}",
            [
                Section("Results", tables),
                Section("Selection", selection),
                *(Section(group.title, _plots(group)) for group in groups),
                Section("Settings", settings, folded=True),
            ],
            subtitle=f"{counted(len(comparison.runs), 'run')}. Within a table, a seed fixes "
            "each site's rows and each model's initial weights.",
            notices=_warnings(groups),
        )
    return selection + tables


def _plots(group: Group) -> list[Plot]:
    rows = [row for row in group.rows if row.finished]
    if not rows:
        return []
    stem = slug(group.title)
    curves = {row.label: [folder.rounds() for folder in row.finished] for row in rows}
    plots = [curves_plot(curves, f"{stem}-learning-curves")]
    if followed := [row for row in rows if row.summaries[0].nowcast_error is not None]:
        errors = {row.label: np.array(list(map(_by_period, row.finished))) for row in followed}
        plots.insert(0, periods_plot(errors, f"{stem}-periods"))
    results = {row.label: [folder.nodes() for folder in row.finished] for row in rows}
    if all(summary.accuracy is not None for row in rows for summary in row.summaries):
        plots.append(spread_plot(results, f"{stem}-accuracy"))
    shown = max(rows, key=lambda row: row.summaries[0].prior_error is not None)
    source = f"Class mixes and the estimates of {shown.label}, seed {shown.summaries[0].seed}. "
    return [*plots, mixes_plot(results[shown.label][0], f"{stem}-class-mixes", source)]


def _by_period(folder: RunFolder) -> Floats:
    import pandas as pd

    errors: Floats = (
        pd.read_csv(folder.path / PERIOD_ERRORS).groupby("period").error.mean().to_numpy()
    )
    return errors


def _settings_table(group: Group) -> Table:
    """What each row ran with: the settings in which rows differ, then those they share."""
    rows = {row.label: row.settings.model_dump(exclude={"seed", "report"}) for row in group.rows}
    first = next(iter(rows.values()))
    varied = [key for key in first if any(values[key] != first[key] for values in rows.values())]
    shared = [key for key in first if key not in varied and first[key] not in (None, {})]
    note = ", ".join(f"{dashed(key)} {setting_text(first[key])}" for key in shared)
    cells = [
        [name, *(None if values[key] is None else setting_text(values[key]) for key in varied)]
        for name, values in rows.items()
    ]
    return Table(["Row", *map(dashed, varied)], cells, group.title, f"In every row: {note}.")


def _warnings(groups: Sequence[Group]) -> list[str]:
    """Runs that diverged, then each warning once with the rows that gave it."""
    diverged: list[str] = []
    sources: dict[tuple[str, str], dict[str, None]] = {}
    for group in groups:
        for row in group.rows:
            diverged += [
                f"{row.label} ({group.title}, seed {run.settings.seed}): {run.diverged}"
                for run in row.runs
                if run.diverged
            ]
            for folder, summary in zip(row.finished, row.summaries, strict=True):
                for text in Run.of(folder, summary).warnings:
                    sources.setdefault((group.title, text), {})[row.label] = None
    return diverged + [
        f"{', '.join(names)} ({title}): {text}" for (title, text), names in sources.items()
    ]
