"""A table as a finished run's model sees it."""

from pathlib import Path

import numpy as np

from fedshift.data.inputs import encode
from fedshift.data.memory import Source
from fedshift.data.new_rows import read_new_table, rows_in
from fedshift.data.sites import UNLABELLED
from fedshift.monitoring.reading import (
    Asked,
    Progress,
    Read,
    Scored,
    Table,
    existing,
    name_of,
    no_progress,
    without_history,
)
from fedshift.monitoring.record import Lessons
from fedshift.runs.card import ModelCard, time_column
from fedshift.runs.folder import RunFolder
from fedshift.runs.groups import Part, site_parts
from fedshift.runs.trained import TrainedModel
from fedshift.shift.safeguards.guarded import Guarded
from fedshift.shift.safeguards.history import History
from fedshift.shift.weights import floored

UNMARKED = (
    "This run did not store which rows it was trained on, so no labelled row counts as evidence of "
    "its skill. Train again to get a track record."
)
NO_SITE = (
    "These rows name no site, so they count as one, and any labelled row as one that was "
    "trained on. Add --site, with the column of sites or a site's name."
)


def by_run(
    run: Path,
    card: ModelCard,
    path: Source,
    asked: Asked,
    site: str | None = None,
    time: str | None = None,
    device: str = "auto",
    progress: Progress = no_progress,
) -> Read:
    """`site` and `time` are as in `predict`. `site` may also name a column of sites."""
    schema, time = card.data_schema, time_column(card, asked.every, time)
    layout = card.layout(time=time, weight=None)
    raw = read_new_table(existing(path), schema, layout)
    if site and not card.site and raw.find(site):
        layout, site = layout.model_copy(update={"site": site}), None
    new = rows_in(raw, schema, layout, asked.every)
    as_trained = new.rows  # with the times that split the run's rows, if the table has them
    if card.time and time != card.time and raw.find(card.time):
        as_trained = rows_in(raw, schema, layout.model_copy(update={"time": card.time}), None).rows
    assert new.grouping is not None
    parts, warnings = site_parts(run, card, new, site)
    table = Table.of(raw, layout, schema.classes, new.grouping, asked, [p.positions for p in parts])
    warnings = [*new.warnings, *warnings, *table.warnings]

    def scored(part: Part) -> Scored:
        model = TrainedModel.load(run, part.model_of, device, card)
        rows = new.rows.subset(part.positions)
        features, guarded = encode(rows, schema, device), guarded_of(model)
        if asked.weight != card.weight:  # its history is of rows that count otherwise
            guarded = without_history(guarded)
        trained = model.trained_on(as_trained.subset(part.positions), features)
        if trained is None:
            trained = (table.labels[part.positions] != UNLABELLED) & _may_have_trained(run, part)
            why = UNMARKED if part.model_of else NO_SITE
            warnings.extend([why] * (bool(trained.any()) and why not in warnings))
        name, cell = part.name or part.model_of or name_of(path), model.cell(rows, features)
        return Scored(
            name, part.positions, cell, trained, lambda _: guarded, model.cautions, model.left_out
        )

    sites = map(scored, progress(parts, "Reading each site's periods"))
    start = Lessons(network=card.network, backtest=card.backtest)
    return Read(table, sites, start, warnings, list(card.cautions()))


def _may_have_trained(run: Path, part: Part) -> bool:
    if part.model_of is None:
        return part.name is None  # rows that name no site may be any site's
    results = RunFolder(run).nodes()
    trainers = (node.node for node in results.nodes if node.train_rows)
    return part.model_of in (*trainers, *results.withheld)


def guarded_of(model: TrainedModel) -> Guarded:
    """A run without safeguards has no history yet."""
    if isinstance(quantifier := model.quantifier, Guarded):
        return quantifier
    blank = History.stored({}, len(quantifier.reference))
    mix = floored(np.array(model.card.trained_prior))
    return Guarded(**vars(quantifier), history=blank, pooled_mix=mix)
