"""A finished run on new rows: a prevalence for each site and period, and predictions to match."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedshift.data.new_rows import NewRows
from fedshift.data.periods import MONTHS_IN, Period, periods_of
from fedshift.data.schema import encode
from fedshift.data.sites import Rows
from fedshift.errors import InputError
from fedshift.formats import Format
from fedshift.runs.card import ModelCard
from fedshift.runs.folder import MODEL_CARD, NODES, RunFolder, read_record
from fedshift.runs.trained import TrainedModel
from fedshift.settings import suggestion
from fedshift.shift.cautions import lines
from fedshift.support.arrays import Floats, Ints
from fedshift.support.files import printable
from fedshift.support.spelling import key, listed, shown


@dataclass(frozen=True)
class Group:
    """The class mix of one site in one period. Either is None if the rows are not split by it."""

    site: str | None
    period: Period | None
    rows: int
    prevalence: Floats
    low: Floats
    high: Floats


@dataclass(frozen=True)
class GroupedPrediction:
    groups: list[Group]  # by site, and then by period
    rows: Rows  # those that were used, in the input's order
    plain: Floats
    adapted: Floats  # each row by its own group's mix
    warnings: list[str]


@dataclass(frozen=True)
class _Part:
    name: str | None
    model_of: str | None  # None for the model of a site without labels
    positions: Ints


def read_card(run: Path, encoder: str | None = None) -> ModelCard:
    """`encoder` names another place of the run's own."""
    card = read_record(run / MODEL_CARD, ModelCard, Format.CARD)
    if encoder is None:
        return card
    if (schema := card.data_schema).encoder is None:
        raise InputError("This run was trained without an encoder. Leave --encoder out.")
    schema = schema.model_copy(update={"encoder": schema.encoder.found_at(encoder)})
    return card.model_copy(update={"data_schema": schema})


def date_column(card: ModelCard, every: str | None, time: str | None) -> str | None:
    """The column whose dates put new rows into periods, if `every` asks for any."""
    if time and not every:
        raise InputError("--time names the dates for --every. Add --every, or leave --time out.")
    if every is None:
        return None
    if every not in ("week", *MONTHS_IN):
        raise InputError(f"--every cannot be {shown(every)}. Choose week, month, quarter or year.")
    if not card.data_schema.columns:
        raise InputError("--every needs a table with dates, and this run is not on tables.")
    if not (time or card.time):
        raise InputError("--every needs dates, and the run had no time column. Add --time COLUMN.")
    return time or card.time


def predict_groups(
    run: Path,
    card: ModelCard,
    new: NewRows,
    site: str | None = None,
    every: str | None = None,
    device: str = "auto",
) -> GroupedPrediction:
    """`site` picks one site's rows or, where rows name no site, says whose they are."""
    parts, warnings = _parts(run, card, new, site)
    periods: list[Period | None] = [None]
    period_of_row = np.zeros(len(new.rows), np.int64)
    if every is not None:
        assert new.rows.times is not None
        found, period_of_row = periods_of(new.rows.times, every)
        periods = [*found]
    plain, adapted = np.zeros((2, len(new.rows), len(card.data_schema.classes)))
    groups, cautions = [], list(card.cautions())
    for part in parts:
        model = TrainedModel.load(run, part.model_of, device, card)
        features = encode(new.rows.subset(part.positions), card.data_schema, device)
        logits, codes = model.logits(features), period_of_row[part.positions]
        for code in np.unique(codes):
            own = codes == code
            result = model.predict(features if own.all() else features[own], logits[own])
            plain[part.positions[own]], adapted[part.positions[own]] = result.plain, result.adapted
            figures = result.prevalence, result.low, result.high
            groups.append(Group(part.name, periods[code], int(own.sum()), *figures))
            period, where = periods[code], part.name or part.model_of
            cautions += [c.at(where, period and period.name) for c in result.cautions]
    used = np.sort(np.concatenate([part.positions for part in parts]))
    warnings = [*new.warnings, *warnings, *map(printable, lines(cautions))]
    return GroupedPrediction(groups, new.rows.subset(used), plain[used], adapted[used], warnings)


def _parts(
    run: Path, card: ModelCard, new: NewRows, site: str | None
) -> tuple[list[_Part], list[str]]:
    # An early real site's folder has no list of sites.
    names = RunFolder(run).nodes().names if (run / NODES).is_file() else []
    known = {key(name): name for name in names}
    if site is not None and site not in names:
        site = known.get(key(site), site)
    if new.sites is None:
        if site is None and len(names) == 1 and (card.time or RunFolder(run).is_a_sites):
            site = names[0]
        return [_Part(None, site, np.arange(len(new.rows)))], []
    if site is not None:
        return _one_site(new.sites, site, len(new.rows))
    parts = [
        _Part(known.get(key(name), name), known.get(key(name)), positions)
        for name, positions in new.sites.items()
    ]
    if not (strangers := [name for name in new.sites if key(name) not in known]):
        return parts, []
    unknown = f"This run has no site called {listed(strangers)}.{suggestion(strangers[0], names)}"
    if card.needs_site:
        raise InputError(
            f"{unknown} This model needs a site's own layers: delete those rows, or pick a "
            "site with --site."
        )
    return parts, [f"{unknown} Those rows are predicted as at a site without labels."]


def _one_site(sites: dict[str, Ints], site: str, rows: int) -> tuple[list[_Part], list[str]]:
    for name, positions in sites.items():
        if key(name) == key(site):
            note = f"Only the {len(positions):,} rows of {shown(site)} are used, of {rows:,}."
            return [_Part(site, site, positions)], [note] * (len(positions) < rows)
    if len(sites) > 1:
        raise InputError(
            f"No row is of site {shown(site)}. The rows are of {listed(sites)}."
            + suggestion(site, list(sites))
        )
    [(name, positions)] = sites.items()
    return [_Part(name, site, positions)], [
        f"All rows are of {shown(name)}, and are predicted with the model of {shown(site)}."
    ]
