"""A table that has any model's probabilities in its columns. Earlier labels calibrate them."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np
from scipy.special import logit

from fedshift.data.memory import Source
from fedshift.data.options import Layout, names_in
from fedshift.data.probabilities import named_probabilities
from fedshift.data.tables.files.reading import read_table
from fedshift.data.tables.loading import labels_in, rows_of_sites, units_in
from fedshift.data.times.column import grouped
from fedshift.errors import InputError
from fedshift.monitoring.labels import Labels
from fedshift.monitoring.reading import (
    Asked,
    Progress,
    Read,
    Scored,
    Table,
    existing,
    name_of,
    no_progress,
)
from fedshift.monitoring.record import Lessons
from fedshift.monitoring.series import GROWTH, MOST_ROWS
from fedshift.shift.calibration import Calibrator, derivatives, fit_across_nodes
from fedshift.shift.cell import Cell
from fedshift.shift.checks import check_columns_match_labels
from fedshift.shift.likelihood import normalised, uniform
from fedshift.shift.prevalence import FALSE_GAIN, MISFIT_WEIGHT, MOST_COLUMNS
from fedshift.shift.safeguards.backtest import Backtest
from fedshift.shift.safeguards.columns import BINS, FEWEST_NEW_ROWS, Looks, histograms, shareable
from fedshift.shift.safeguards.guarded import Guarded
from fedshift.shift.safeguards.history import History, smoothed
from fedshift.support.arrays import Floats, Ints
from fedshift.support.spelling import shown

EDGES = np.linspace(-4.5, 4.5, BINS - 1)  # of log-odds
LEAST = 1e-4  # a probability of 0 is read as this


def by_scores(
    path: Source,
    scores: str | Sequence[str],
    layout: Layout,
    asked: Asked,
    progress: Progress = no_progress,
) -> Read:
    if not (layout.time and layout.label):
        raise InputError("--scores needs --label and --time to name those columns.")
    given = scores if isinstance(scores, str) else ",".join(scores)
    raw = read_table(
        existing(path), layout, layout.label, [*names_in(given), *layout.named.values()]
    )
    columns = [raw.require(name) for name in names_in(given, raw.header)]
    raw.require(layout.label)
    probs, classes = named_probabilities(raw, columns, *labels_in(raw, layout))
    grouping = grouped(raw, layout.time, asked.every)
    sites = rows_of_sites(raw, layout.site) if layout.site else {name_of(path): np.arange(len(raw))}
    table = Table.of(raw, layout, classes, grouping, asked, sites.values())
    known = np.flatnonzero((table.labels >= 0) & (table.labels < len(classes)))
    if len(known):
        check_columns_match_labels(probs[known], table.labels[known], list(map(shown, classes)))

    probs = normalised(probs.clip(LEAST))
    bins = np.digitize(logit(probs[:, :MOST_COLUMNS]), EDGES).astype(np.int8)
    units = units_in(raw, layout.id) if layout.id else None
    cell = Cell(np.log(probs), bins, grouping.times, units)
    models = dict(zip(grouping.periods, _models(table, sites.values(), cell, probs), strict=True))
    scored = (
        Scored(name, rows, cell[rows], np.zeros(len(rows), bool), models.__getitem__)
        for name, rows in progress(list(sites.items()), "Reading each site's periods")
    )
    start = Lessons(network=[1], backtest=Backtest(false_gain=FALSE_GAIN))
    return Read(table, scored, start, [*grouping.notes, *table.warnings])


def _models(table: Table, by_site: Iterable[Ints], cell: Cell, probs: Floats) -> Iterator[Guarded]:
    """For each period, from the labels before it."""
    positions, classes = table.grouping.positions, len(table.classes)
    sites = np.zeros(len(cell), np.int64)
    for number, rows in enumerate(by_site):
        sites[rows] = number
    order = np.lexsort((sites, positions))
    starts = positions[order].searchsorted(np.arange(len(table.grouping.periods) + 1))
    typical, used, model = list[Ints](), 0, None
    for rows in np.split(order, starts)[1:-1]:
        if (count := sum(map(len, typical))) >= max(GROWTH * used, FEWEST_NEW_ROWS):
            sample, used = np.concatenate(typical)[:: -(-count // MOST_ROWS)], count
            model = _calibrated(cell[sample], table.labels[sample], probs[sample].mean(axis=0))
        yield model or _calibrated(cell[:0], table.labels[:0], probs[rows].mean(axis=0))
        for own in np.split(rows, 1 + np.flatnonzero(np.diff(sites[rows]))):
            labels = Labels(table.labels[own], table.drawn[own], np.ones(len(own)))
            typical.append(own[labels.typical(classes)])


def _calibrated(cell: Cell, labels: Ints, mean: Floats) -> Guarded:
    """The probabilities are taken to refer to their `mean`, as far as no label says otherwise."""
    classes, mix = len(mean), mean
    calibrator = Calibrator(inverse_temperature=1, bias=(-np.log(mean)).tolist())
    if len(labels):
        mix = smoothed(np.bincount(labels, minlength=classes), mean)
        ask = partial(derivatives, logits=cell.logits, labels=labels, node_prior=mix)
        calibrator = fit_across_nodes(ask, mean, "bcts")
    assert cell.bins is not None
    pooled = shareable(histograms(cell.bins, labels, classes))
    return Guarded(
        calibrator,
        uniform(classes),
        history=History.stored({}, classes),
        pooled_mix=mix,
        held_out=len(labels),
        looks=Looks(0 * pooled, pooled, MISFIT_WEIGHT),
    )
