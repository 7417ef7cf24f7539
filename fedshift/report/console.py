"""A run at the terminal: live progress there, plain lines in a pipe, and the result."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from fedshift.report.missed import missed_classes
from fedshift.report.shares import site_answers
from fedshift.report.table import counted, percent, score
from fedshift.runs.folder import RunFolder
from fedshift.runs.records import Event, Listener, NodeResults, RoundRecord, Summary
from fedshift.support.files import printable
from fedshift.support.spelling import listed
from fedshift.support.stamps import stamp

MOST_CLASSES_SHOWN, MOST_SITES_SHOWN = 20, 8
FIGURES = {
    "accuracy": "Accuracy",
    "worst_node_accuracy": "Worst site",
    "macro_f1": "Macro-F1",
    "adapted_accuracy": "Adapted accuracy",
    "prevalence_error": "Prevalence error",
    "last_mix_error": "  reusing the last mix",
    "recent_mix_error": "  reusing the recent mix",
    "count_error": "  counting predictions",
    "backtest_error": "Backtest error",
    "nowcast_error": "Nowcast error, by period",
    "interval_coverage": "Intervals cover",
    "interval_width": "  at a mean width of",
    "prior_error": "Ratio error, by site",
    "federation_prior_error": "Ratio error, all sites",
}


@contextmanager
def watch() -> Iterator[Listener]:
    """A listener that shows a run's events."""
    console = _console()
    progress = Progress(
        SpinnerColumn(),
        BarColumn(20),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
        console=console,
        transient=True,
        refresh_per_second=4,
    )
    task = progress.add_task("Starting", total=None)
    tenths_done = 0

    def show(event: Event) -> None:
        nonlocal tenths_done
        lead = f"{stamp(event.run, event.time)} " if event.time else ""
        if event.share is not None:
            progress.update(task, description=printable(event.text), completed=event.share, total=1)
            if not console.is_terminal and (lead or int(10 * event.share) != tenths_done):
                console.print(lead + printable(event.text))
            tenths_done = int(10 * event.share)
        elif event.kind == "stage":
            console.print(lead + printable(event.text))
            progress.update(task, description=printable(event.text))
        elif event.kind in ("warning", "caution"):
            errors = console if console.is_terminal else _console(stderr=True)
            errors.print(f"{lead}Warning: {printable(event.text)}", style="yellow")
        elif event.record and event.rounds:
            record, line = event.record, _round_line(event.record, event.rounds)
            progress.update(task, description=line, completed=record.round, total=event.rounds + 1)
            tenth = record.round % -(-event.rounds // 10) == 0 or record.round == event.rounds
            if record.accuracy is not None or ((tenth or lead) and not console.is_terminal):
                console.print(lead + line)

    with progress if console.is_terminal else nullcontext():
        yield show


def figures_of(summary: Summary) -> dict[str, str]:
    """By title, those that apply."""
    return {title: text for key, title in FIGURES.items() if (text := score(getattr(summary, key)))}


def show_result(folder: RunFolder) -> None:
    console, summary, results = _console(), folder.summary(), folder.nodes()
    console.print()
    for title, value in figures_of(summary).items():
        console.print(f"{title:<24} {value}")
    if unfound := missed_classes(results, folder.scores()):
        console.print(printable(unfound.warning), style="yellow")
    if summary.scored_rows:
        console.print(f"The scores rest on {counted(summary.scored_rows, 'labelled test row')}.")
    if results.withheld:
        whose = "each site" if results.totals_only else listed(results.withheld)
        console.print(printable(f"The results of {whose} stay at home."))
    elif unscored := [node.node for node in results.nodes if node.accuracy is None]:
        where = "any site" if len(unscored) == len(results.nodes) else ", ".join(unscored[:10])
        console.print(
            printable(f"No test labels at {where}, or too few, so nothing can be scored there.")
        )
    if summary.dropped:
        missed = ", ".join(f"{name} ({count})" for name, count in summary.dropped.items())
        console.print(printable(f"Replies missed or refused: {missed}"))
    console.print()
    answered = folder.scores().real_sites and any(node.prevalence for node in results.nodes)
    answered &= not results.totals_only or bool(results.nodes[0].prevalence_low)
    table = _answer_table(results, summary) if answered else _mix_table(results)
    console.print(table, soft_wrap=False)
    console.print(f"\nDone in {summary.seconds:.0f} s. Run folder: {folder.path}")


def _answer_table(results: NodeResults, summary: Summary) -> Table:
    """A line a site, the largest changes first: the class that changed most, or the commonest."""
    table = Table("Site", "Class", box=None, pad_edge=False)
    for title in ("Last", "Now", "95% interval"):
        table.add_column(title, justify="right", no_wrap=True)
    lines = [
        (site.name, site.changes[0] if site.changes else max(site.shares, key=lambda s: s.size))
        for site in site_answers(results, summary)
        if site.shares and site.shares[0].now is not None
    ]
    for name, share in sorted(lines, key=lambda line: -abs(line[1].change))[:MOST_SITES_SHOWN]:
        table.add_row(
            *(Text(printable(text)) for text in (name, share.name)),
            *map(percent, (share.last, share.now)),
            f"{percent(share.low)} to {percent(share.high)}",
        )
    if len(lines) > MOST_SITES_SHOWN or len(results.classes) > 2:
        table.caption = "Largest changes first; nodes.csv has all."
        table.caption_justify = "left"
    return table


def _mix_table(results: NodeResults) -> Table:
    """Each class's share, as a mean over the nodes."""
    table = Table("Class", box=None, pad_edge=False)
    columns = []
    for title, field in (
        ("Training", "train_mix"),
        ("Test, true", "true_mix"),
        ("From ratios", "estimated_mix"),
        ("From final model", "prevalence"),
    ):
        if mixes := [mix for node in results.nodes if (mix := getattr(node, field))]:
            table.add_column(title, justify="right")
            columns.append(np.mean(mixes, axis=0))
    for position, name in enumerate(results.classes[:MOST_CLASSES_SHOWN]):
        table.add_row(Text(printable(name)), *(f"{column[position]:.3f}" for column in columns))
    if len(results.classes) > MOST_CLASSES_SHOWN:
        table.add_row("(all in nodes.csv)")
    return table


def _round_line(record: RoundRecord, rounds: int) -> str:
    line = f"Round {record.round:>{len(str(rounds))}}/{rounds}  loss {record.loss:.3f}"
    return line if record.accuracy is None else f"{line}  accuracy {record.accuracy:.3f}"


def _console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)
