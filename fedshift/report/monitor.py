"""The monitor's page, for someone who has five minutes and has never heard of label shift."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

import numpy as np

from fedshift.monitoring.labels import Band
from fedshift.monitoring.network import Findings
from fedshift.monitoring.record import Answer
from fedshift.report.figures.trend import Chart, chart
from fedshift.report.page import COLOURS, INK, Fragment, Part, Section, notes_section, write_page
from fedshift.report.table import Table, counted, percent
from fedshift.shift.cautions import lines
from fedshift.support.spelling import listed

MOST_PERIODS, MOST_PERIODS_OF_A_SITE, MOST_CHANGES = 60, 36, 30
IN_SIGHT, MOST_CHARTS = 24, 400
WIDE, LOST_ACCURACY, MANY_SITES = 0.25, 0.05, 0.25
CONFIRMED = 0.85
DOUBTS = {"new-class": "rows like no known class", "not-label-shift": "unfamiliar values"}


def write_monitor_page(folder: Path, findings: Findings, label: str | None, drawn: int = 0) -> None:
    """`drawn` counts the rows of to-label.csv."""
    first, last = (findings.network[at].period.name for at in (0, -1))
    sites = {answer.site for answer in findings.sites}
    sections = [
        _network(findings),
        _changes(findings),
        _sites(findings),
        _track_record(findings),
        _accuracy(findings),
        _advice(findings, drawn),
        _notes(findings),
    ]
    where = next(iter(sites)) if len(sites) == 1 else counted(len(sites), "site") if sites else ""
    write_page(
        folder,
        f"Prevalence{f' of {label}' if label else ''}, {last}",
        sections,
        subtitle=", ".join(filter(None, [where, f"{first} to {last}"]))
        + ". Every figure is in prevalence.csv.",
        contents=True,
    )


def latest_lines(findings: Findings) -> Iterator[str]:
    """For the terminal."""
    now = findings.network[-1]
    yield f"{now.period.name}, over all sites: {_rows(now)}"
    for position in _colours(findings):
        yield f"  {findings.classes[position]}: {_share(now, position)}"
    yield f"Changes: {_changes(findings).verdict} Next: {_advice(findings, 0).verdict}"


def _colours(findings: Findings) -> dict[int, str]:
    """The classes to draw. Of two, one mirrors the other, and the rarer is the one looked for."""
    shares = np.array([answer.best.share for answer in findings.network])
    if len(findings.classes) == 2:
        return {int(shares[: len(shares) // 2 + 1].mean(0).argmin()): COLOURS[0]}
    return dict(zip(np.argsort(-shares.mean(0) - shares[-1]).tolist(), COLOURS, strict=False))


def _network(findings: Findings) -> Section:
    answers, colours = findings.network[-MOST_PERIODS:], _colours(findings)
    now, axis = answers[-1], [answer.period for answer in answers]
    charts = [
        chart(findings.classes[at], f"Now {_share(now, at)}", colour, answers, at, axis)
        for at, colour in colours.items()
    ]
    text = (
        f"{now.period.name} has {_rows(now)}. A line is the estimated share of all rows, and its "
        "shaded interval holds the truth 19 times in 20. A dot is the true share, where every "
        "label has come."
    )
    if 2 < len(findings.classes) > len(colours):
        text += f" These are the {len(colours)} commonest of {len(findings.classes):,} classes."
    values = {"charts": charts, "folded": [], "large": True}
    return Section("Over all sites", [text, Fragment("trends.html", values)])


def _changes(findings: Findings) -> Section:
    title, classes, now = "What changed", findings.classes, findings.network[-1]
    shown = _colours(findings) if len(classes) == 2 else range(len(classes))
    latest = [now, *findings.latest]
    moved = [(each, at) for each in latest for at in shown if each.change[at]]
    if not moved:
        text = (
            f"In {now.period.name}, no share differs from its recent level by more than its error."
        )
        return Section(title, [text], verdict="Nothing clear.")
    moved.sort(
        key=lambda pair: (bool(pair[0].site), -abs(pair[0].best.share - pair[0].level)[pair[1]])
    )
    rows = [
        [_name(each), classes[at], percent(each.level[at]), _share(each, at), f"{each.rows:,}"]
        for each, at in moved[:MOST_CHANGES]
    ]
    note = (
        f"Shares in {now.period.name} that differ from their recent level by more than their error."
    )
    if len(moved) > MOST_CHANGES:
        note += f" These are the {MOST_CHANGES} largest of {len(moved):,}."
    sites = len({each.site for each, _ in moved} - {""})
    table = Table(["Where", "Class", "Before", "Now", "Rows"], rows, note=note, text_columns=2)
    return Section(
        title, [table], verdict=f"At {counted(sites, 'site')}." if sites else "Over all sites."
    )


def _sites(findings: Findings) -> Section:
    axis = [answer.period for answer in findings.network[-MOST_PERIODS_OF_A_SITE:]]
    colours, series = _colours(findings), dict[str, list[Answer]]()
    for answer in findings.sites:
        if answer.period >= axis[0]:
            series.setdefault(_name(answer), []).append(answer)

    def notable(answers: list[Answer]) -> bool:
        now = answers[-1]
        return now.period == axis[-1] and bool(any(now.change) or _doubts(now))

    def drawn(name: str) -> Chart:
        answers = series[name]
        now, usual = answers[-1], np.mean([answer.best.share for answer in answers], axis=0)
        changed = [at for at, change in enumerate(now.change) if change and len(usual) > 2]
        at = max(
            changed or colours,
            key=lambda at: abs(now.best.share - now.level)[at] if changed else usual[at],
        )
        note = f"{findings.classes[at]} {_share(now, at)}"
        note += f", last seen {now.period.name}" * (now.period != axis[-1])
        note += "".join(f". Has {doubt}" for doubt in _doubts(now))
        return chart(name, note, colours.get(at, INK), answers, at, axis)

    ranked = sorted(series, key=lambda name: (not notable(series[name]), -series[name][-1].rows))
    count = max(IN_SIGHT, sum(map(notable, series.values())))
    in_sight, folded = set(ranked[: min(count, MOST_CHARTS)]), set(ranked[count:MOST_CHARTS])
    values = {
        "charts": [drawn(name) for name in series if name in in_sight],
        "folded": [drawn(name) for name in series if name in folded],
        "large": False,
    }
    parts: list[Part] = [Fragment("trends.html", values)]
    if len(findings.classes) > 2:
        parts.insert(0, "Each chart shows the class that changed most, or else the commonest.")
    if len(series) > MOST_CHARTS:
        parts.append(f"prevalence.csv has the other {len(series) - MOST_CHARTS:,} as well.")
    return Section("Each site", parts if len(series) > 1 else [])


def _track(findings: Findings, latest: int | None = None) -> dict[str, float]:
    """Means over the cells of the periods that have labels."""
    periods = list(findings.track.values())[-(latest or 0) :]
    if not periods:
        return {}
    cells = [period["cells"] for period in periods]
    means = {name: fmean([period[name] for period in periods], cells) for name in periods[0]}
    return means | {"cells": sum(cells)}


def _track_record(findings: Findings) -> Section:
    title = "How good were past estimates?"
    if not (track := _track(findings)):
        text = "No period has labels that the model was not trained on. When they come, this tells."
        return Section(title, [text], verdict="Not known yet.")
    shares = ("error", "reused_error", "coverage")
    rows = [
        [period.name, f"{own['cells']:,}", *(percent(own[name]) for name in shares)]
        for period, own in list(findings.track.items())[:-7:-1]
    ]
    text = (
        "Each estimate was made without the labels of its own period. Against those labels, in "
        f"{counted(round(track['cells']), 'case')}, it was off by {percent(track['error'])} of a "
        "site's rows. Reusing the last labelled period would have been off by "
        f"{percent(track['reused_error'])}. The intervals held {percent(track['coverage'])} of "
        "the true shares."
    )
    header = ["Period", "Sites", "Estimate off by", "Reusing off by", "Intervals held"]
    ratio = track["error"] / max(track["reused_error"], 1e-9)
    verdict = "Better than" if ratio < 0.95 else "Worse than" if ratio > 1.05 else "No better than"
    return Section(title, [text, Table(header, rows)], verdict=f"{verdict} reusing old labels.")


def _accuracy(findings: Findings) -> Section:
    now = findings.network[-1]
    text = (
        f"Going by its own confidence, the model gives the right class to {percent(now.accuracy)} "
        f"of the rows of {now.period.name}. That needs no labels, and can miss a change in what "
        "the rows mean."
    )
    if track := _track(findings, 3):
        text += (
            f" In the latest periods with labels it expected {percent(track['accuracy'])}, and "
            f"reached {percent(track['true_accuracy'])}."
        )
    return Section("The model's accuracy now", [text], verdict=f"About {now.accuracy:.0%}.")


def _advice(findings: Findings, drawn: int) -> Section:
    title, now, latest = "What to do next", findings.network[-1], findings.latest
    sites = [answer for answer in latest if not answer.group]
    doubted = [answer for answer in sites if _doubts(answer)]
    track, reasons = _track(findings, 3), list[str]()
    if doubted and len(doubted) >= MANY_SITES * len(sites):
        kinds = " or ".join(Counter(doubt for answer in doubted for doubt in _doubts(answer)))
        names = listed(answer.site for answer in doubted)
        reasons.append(
            f"There are {kinds} at {names}. If the data are right, the model is out of date."
        )
    if track and track["accuracy"] - track["true_accuracy"] > LOST_ACCURACY:
        reasons.append("The model is right less often than it expects.")
    if any(warning.startswith("unknown-labels") for warning in findings.warnings):
        reasons.append(
            "Some labels are of no class that the model knows. Correct them if they are slips."
        )
    if reasons:
        reasons.append("Train on a table that has the newest labels.")
        return Section(title, reasons, verdict="Train again.")
    unsure = [
        answer
        for answer in sites or [now]
        if not _confirmed(answer)
        and (any(answer.change) or answer in doubted or _width(answer.best) > WIDE)
    ]
    if not (unsure or drawn):
        return Section(
            title, ["Run this again when the next rows or labels come."], verdict="Nothing."
        )
    rows = "the rows that --to-label 100 draws"
    if drawn:
        rows = f"the {counted(drawn, 'row')} in to-label.csv"
    parts = [
        f"Label {rows}. Put their labels and marks into your table, and run this with --audit."
    ]
    if unsure:
        where = listed(map(_name, unsure))
        parts.insert(0, f"An interval is wide, or no labels confirm a change, at {where}.")
    return Section(title, parts, verdict="Label some rows.")


def _confirmed(answer: Answer) -> bool:
    """Whether its own labels have told much more than the nowcast did."""
    return answer.nowcast is None or _width(answer.best) < CONFIRMED * _width(answer.nowcast)


def _width(band: Band) -> float:
    return float(np.max(band.high - band.low))


def _notes(findings: Findings) -> Section:
    own = [c.at(_name(answer)) for answer in findings.latest for c in answer.cautions]
    return notes_section(
        "Notes on the data", [*findings.warnings, *lines([*findings.general, *own])]
    )


def _doubts(answer: Answer) -> list[str]:
    return [DOUBTS[caution.code] for caution in answer.cautions if caution.code in DOUBTS]


def _name(answer: Answer) -> str:
    return ", ".join(filter(None, [answer.site, answer.group])) or "All sites"


def _rows(answer: Answer) -> str:
    labelled = {0: "none", answer.rows: "all"}.get(answer.labelled, f"{answer.labelled:,}")
    return f"{counted(answer.rows, 'row')}, {labelled} of them labelled"


def _share(answer: Answer, position: int) -> str:
    share, low, high = (part[position] for part in answer.best)
    arrow = {1: "▲ ", -1: "▼ ", 0: ""}[answer.change[position]]
    return f"{arrow}{percent(share)}" + f" [{low:.0%} to {high:.0%}]" * bool(high - low > 1e-6)
