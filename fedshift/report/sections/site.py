"""What a real site tells itself: its own answer, and how far to trust it."""

from fedshift.report.facts import Run
from fedshift.report.page import Section
from fedshift.report.sections.answer import shares_table
from fedshift.report.sections.worth import backtest_text
from fedshift.report.shares import SiteAnswer, site_answers
from fedshift.report.table import Table, counted, percent, score
from fedshift.runs.records import NodeResult
from fedshift.runs.store import predictions_path

MOST_CHANGES_NAMED = 3


def prevalence(run: Run) -> Section:
    [site], [answer] = run.results.nodes, site_answers(run.results, run.summary, by_class=True)
    return Section("Prevalence", [_changes(site, answer), shares_table(run, [answer], None)])


def _changes(site: NodeResult, answer: SiteAnswer) -> str:
    if not site.test_rows:
        return "This site has no test rows, so there is no prevalence to estimate."
    if not site.train_rows:
        return "This site has no labelled training rows, so there is no change to show."
    if not (moved := answer.changes):
        return "The mix shows no change beyond its intervals."
    largest = "; ".join(
        f"“{share.name}” from {percent(share.last)} to {percent(share.now)}"
        for share in moved[:MOST_CHANGES_NAMED]
    )
    return f"The mix has changed{', most of all' * (len(moved) > MOST_CHANGES_NAMED)}: {largest}."


def trust(run: Run) -> Section:
    title, summary, [site] = "How far to trust it", run.summary, run.results.nodes
    alone = run.scores.alone.get(site.node)
    tried = [backtest_text(run.backtest)] if run.backtest else []
    if site.accuracy is None:
        text = "This site has no test labels, or too few, so its answer cannot be scored here."
        return Section(title, [text, *tried])
    ways = {
        "Reusing the last mix": (None, summary.last_mix_error),
        "Reusing the recent mix": (None, summary.recent_mix_error),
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
        f"On this site's {counted(sum(site.class_rows or []), 'labelled test row')}. The "
        "prevalence error is the share of rows that would have to change class to make it right."
    )
    if alone:
        note += " “Alone” is a logistic regression on its own rows, adapted if that is better."
    return Section(title, [Table(["", "Accuracy", "Prevalence error"], rows, note=note), *tried])


def files(run: Run) -> Section:
    [site], text = run.results.nodes, "For new rows, give this folder to fedshift predict."
    if site.test_rows:
        text = (
            "Beside this page, prevalence.csv has every class's share with its interval, and "
            f"{predictions_path(site.node)} a prediction for each test row. {text}"
        )
    return Section("Files", [text])
