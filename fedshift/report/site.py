"""The report that a real site makes for itself: its own answer, and how far to trust it."""

from fedshift.methods import title_of
from fedshift.report.answer import shares_table
from fedshift.report.classes import score_sections
from fedshift.report.page import Part, Section, write_page
from fedshift.report.privacy import privacy_section
from fedshift.report.shares import SiteAnswer, site_answers
from fedshift.report.table import Table, counted, percent, score
from fedshift.report.worth import backtest_text
from fedshift.runs.folder import RunFolder
from fedshift.runs.records import Alone, NodeResult, Summary
from fedshift.runs.store import predictions_path
from fedshift.shift.backtest import Backtest

MOST_CHANGES_NAMED = 3


def write_site_page(
    folder: RunFolder, summary: Summary, backtest: Backtest | None, settings: Table, pdf: bool
) -> None:
    run, results, scores = folder.settings(), folder.nodes(), folder.scores()
    [site], [answer] = results.nodes, site_answers(results, summary, by_class=True)
    events = folder.events()
    day = next((f", {event.time[:10]}" for event in reversed(events) if event.time), "")
    notices = folder.notes()
    sections = [
        Section(
            "Prevalence", [_changes(site, answer), shares_table(results, summary, by_class=True)]
        ),
        Section(
            "How far to trust it", _trust(site, summary, scores.alone.get(site.node), backtest)
        ),
        *score_sections(results, scores, run),
        privacy_section(summary, "site"),
        Section("Files", [_files(site)]),
        Section("Settings", [settings], folded=True),
    ]
    write_page(
        folder.path,
        f"Prevalence{f' of {run.label}' if run.label else ''} at {site.node}",
        sections,
        subtitle=f"Made at this site{day}. {len(results.classes):,} classes, "
        f"{title_of(summary.method)} with model {run.model}, {counted(summary.rounds, 'round')}",
        notices=list(dict.fromkeys(notices)),
        contents=True,
        pdf=pdf,
    )


def _changes(site: NodeResult, answer: SiteAnswer) -> str:
    if not site.test_rows:
        return "This site has no test rows, so there is no prevalence to estimate."
    if not site.train_rows:
        return "This site has no labelled training rows, so there is no change to show."
    moved = [share for share in (*answer.shares, *answer.folded) if share.change]
    if not moved:
        return "The mix shows no change beyond its intervals."
    largest = "; ".join(
        f"“{share.name}” from {percent(share.last)} to {percent(share.now)}"
        for share in sorted(moved, key=lambda share: -abs(share.change))[:MOST_CHANGES_NAMED]
    )
    return f"The mix has changed{', most of all' * (len(moved) > MOST_CHANGES_NAMED)}: {largest}."


def _trust(
    site: NodeResult, summary: Summary, alone: Alone | None, backtest: Backtest | None
) -> list[Part]:
    tried: list[Part] = [backtest_text(backtest)] if backtest else []
    if site.accuracy is None:
        return ["This site has no test labels, so its answer cannot be scored here.", *tried]
    ways = {
        "Reusing the last mix": (None, summary.last_mix_error),
        "The shared model, counting its predictions": (site.accuracy, summary.count_error),
        "This site alone": (
            max(alone.accuracy, alone.adapted_accuracy) if alone else None,
            alone.prevalence_error if alone else None,
        ),
        "This answer": (
            site.accuracy if site.adapted_accuracy is None else site.adapted_accuracy,
            summary.prevalence_error,
        ),
    }
    rows = [[way, *map(score, pair)] for way, pair in ways.items() if pair != (None, None)]
    note = (
        f"On this site's {counted(sum(site.class_rows or []), 'labelled test row')}. The error of "
        "a mix is the share of rows that would have to change class to make it right."
    )
    if alone:
        note += " “Alone” is a logistic regression on its own rows, adapted if that is better."
    return [Table(["", "Accuracy", "Error of the mix"], rows, note=note), *tried]


def _files(site: NodeResult) -> str:
    again = "For new rows, give this folder to fedshift predict."
    if not site.test_rows:
        return again
    return (
        "Beside this page, prevalence.csv has every class's share with its interval, and "
        f"{predictions_path(site.node)} a prediction for each test row. {again}"
    )
