"""The report of one run."""

from collections.abc import Collection
from pathlib import Path

from rich.filesize import decimal

from fedshift.formats import Format
from fedshift.methods import title_of
from fedshift.report.answer import answer_section
from fedshift.report.classes import score_sections
from fedshift.report.mixes import MOST_BARS, commonest_classes, mixes_plot, prevalence_plot
from fedshift.report.page import Fragment, Plot, Section, write_page
from fedshift.report.privacy import privacy_section
from fedshift.report.scores import accuracy_plot, curves_plot
from fedshift.report.site import write_site_page
from fedshift.report.table import Table, counted, duration, score
from fedshift.report.totals import mix_section, scores_section
from fedshift.report.worth import adapting_section, federating_section
from fedshift.runs.card import ModelCard
from fedshift.runs.folder import MODEL_CARD, RunFolder, read_record
from fedshift.runs.records import NodeResult, NodeResults, Scores, Summary
from fedshift.settings import DATASETS, Settings, dashed
from fedshift.shift.backtest import Backtest
from fedshift.support import plugins
from fedshift.support.spelling import listed, natural_order

# These describe a scenario, which real sites have none of.
DEALING = (
    "data_dir", "scenario", "skew", "train_alpha", "test_alpha", "classes_per_node", "common_test",
)  # fmt: skip


def write_run_report(folder: RunFolder, summary: Summary, pdf: bool = False) -> None:
    """Write report.html and figures/. Every run does this, so PDFs come only on request."""
    if folder.is_a_sites:
        used = settings_table(folder.settings(), (*DEALING, "dataset"))
        write_site_page(folder, summary, _backtest(folder, summary), used, pdf)
        return
    scores = folder.scores()
    page = _owners_page if scores.real_sites else _researchers_page
    (_totals_page if folder.nodes().totals_only else page)(folder, summary, scores, pdf)


def _totals_page(folder: RunFolder, summary: Summary, scores: Scores, pdf: bool) -> None:
    settings, results = folder.settings(), folder.nodes()
    unused = (
        *DEALING,
        *(("dataset",) if settings.dataset in (*DATASETS, plugins.AT_SITES) else ()),
    )
    sections = [
        mix_section(results.nodes[0], results.classes, summary.nodes),
        scores_section(summary, scores),
        *score_sections(results, scores, settings),
        privacy_section(summary, "coordinator"),
        Section("Training", _curves(folder, summary), folded=True),
        Section("Settings", [settings_table(settings, unused if scores.real_sites else ())], True),
    ]
    write_page(
        folder.path,
        f"Totals over {counted(summary.nodes, 'site')}",
        sections,
        subtitle=f"{len(results.classes):,} classes, {title_of(summary.method)} with model "
        f"{settings.model}, {counted(summary.rounds, 'round')}, {duration(summary.seconds)}",
        notices=run_warnings(folder, summary),
        pdf=pdf,
    )


def _owners_page(folder: RunFolder, summary: Summary, scores: Scores, pdf: bool) -> None:
    settings, results = folder.settings(), folder.nodes()
    # A deployment's settings name no data, and a run from Python only a placeholder.
    source = settings.dataset not in (*DATASETS, plugins.DATA, plugins.AT_SITES)
    accuracy, notes = accuracy_plot(results, "site"), run_notes(folder, summary)
    training = [*_curves(folder, summary), mixes_plot(results, noun="site")]
    sections = [
        answer_section(results, summary, settings),
        adapting_section(results, summary, scores, _backtest(folder, summary)),
        federating_section(results, scores),
        *score_sections(results, scores, settings),
        privacy_section(summary, "simulation"),  # real sites would have sent none of the above
        Section("Notes on the run", [Fragment("notes.html", {"notices": notes})] if notes else []),
        Section("Scores by site", [*filter(None, [accuracy]), _node_table(results, scores)], True),
        Section("Training", training, folded=True),
        Section(
            "Settings",
            [settings_table(settings, DEALING if source else (*DEALING, "dataset"))],
            folded=True,
        ),
    ]
    subject = f"Prevalence of {settings.label}" if settings.label else "Prevalence"
    write_page(
        folder.path,
        f"{subject} at {counted(summary.nodes, 'site')}",
        sections,
        subtitle=f"{f'{dataset_name(settings)}: ' * source}{len(results.classes):,} classes, "
        f"{title_of(summary.method)} with model {settings.model}, "
        f"{counted(summary.rounds, 'round')}, {duration(summary.seconds)}",
        contents=True,
        pdf=pdf,
    )


def _researchers_page(folder: RunFolder, summary: Summary, scores: Scores, pdf: bool) -> None:
    settings, results = folder.settings(), folder.nodes()
    prevalence, accuracy = prevalence_plot(results), accuracy_plot(results)
    unscored = "No node has test labels, so there is no accuracy to show."
    sections = [
        Section("Learning curves", _curves(folder, summary)),
        Section("Class mixes", [mixes_plot(results), *([prevalence] if prevalence else [])]),
        Section("Accuracy", [accuracy or unscored]),
        *score_sections(results, scores, settings),
        privacy_section(summary, "simulation"),
        Section("Prevalence by node", _prevalence_tables(results), folded=True),
        Section("Scores by node", [_node_table(results, scores)], folded=True),
        Section("Settings", [settings_table(settings)], folded=True),
    ]
    write_page(
        folder.path,
        f"{title_of(summary.method)} on {dataset_name(settings)}",
        sections,
        subtitle=f"{counted(summary.nodes, 'node')}, {len(results.classes):,} classes, "
        f"{counted(summary.rounds, 'round')}, model {settings.model}, seed {summary.seed}",
        headline={
            "Accuracy": score(summary.accuracy),
            "Macro-F1": score(summary.macro_f1),
            "Worst node": score(summary.worst_node_accuracy),
            "After adaptation": score(summary.adapted_accuracy),
            "Prevalence error": score(summary.prevalence_error),
            "Last mix's error": score(summary.last_mix_error),
            "Time": duration(summary.seconds),
            "Sent by nodes": decimal(summary.bytes_sent),
        },
        notices=run_warnings(folder, summary),
        pdf=pdf,
    )


def run_warnings(folder: RunFolder, summary: Summary) -> list[str]:
    return run_notes(folder, summary) + list(dict.fromkeys(map(str, summary.warnings)))


def run_notes(folder: RunFolder, summary: Summary) -> list[str]:
    texts = folder.notes()
    texts += [
        f"The reply of {node} was missing or refused {counted(times, 'time')}."
        for node, times in summary.dropped.items()
        if times
    ]
    if (results := folder.nodes()).withheld and not results.totals_only:
        texts += [f"The results of {listed(results.withheld)} stay at home, and are not counted."]
    return list(dict.fromkeys(texts))


def settings_table(settings: Settings, without: Collection[str] = ()) -> Table:
    rows = [
        [dashed(name), setting_text(value), Settings.model_fields[name].description]
        for name, value in settings.model_dump(exclude_none=True).items()
        if value != {} and name not in without
    ]
    return Table(["Setting", "Value", "Meaning"], rows, text_columns=3)


def setting_text(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key}={setting_text(each)}" for key, each in value.items())
    return str(value).lower() if isinstance(value, bool) else str(value)


def dataset_name(settings: Settings) -> str:
    return Path(settings.dataset).name or settings.dataset


def _backtest(folder: RunFolder, summary: Summary) -> Backtest | None:
    if summary.backtest_error is None:
        return None
    return read_record(folder.path / MODEL_CARD, ModelCard, Format.CARD).backtest


def _curves(folder: RunFolder, summary: Summary) -> list[Plot]:
    rounds = folder.rounds()
    return [curves_plot({title_of(summary.method): [rounds]})] if rounds else []


def _node_table(results: NodeResults, scores: Scores) -> Table:
    header = ["Site" if scores.real_sites else "Node", "Training rows", "Test rows", "Accuracy"]
    header += ["Macro-F1", "Adapted accuracy", "Alone", "Alone, adapted"]
    alone = {name: (own.accuracy, own.adapted_accuracy) for name, own in scores.alone.items()}
    rows = [
        [
            node.node,
            f"{node.train_rows:,}",
            f"{node.test_rows:,}",
            *map(score, (node.accuracy, node.macro_f1, node.adapted_accuracy)),
            *map(score, alone.get(node.node, (None, None))),
        ]
        for node in sorted(results.nodes, key=lambda node: natural_order(node.node))
    ]
    return Table(header, rows).without_empty_columns()


def _prevalence_tables(results: NodeResults) -> list[Table]:
    classes = commonest_classes(results, MOST_BARS)
    rows = [
        [node.node, *(_estimate(node, c) for c in classes)]
        for node in results.nodes
        if node.prevalence
    ]
    note = "Estimated share of each node's test rows, with its 95% interval."
    if len(classes) < len(results.classes):
        note += f" These are the {len(classes)} commonest classes; nodes.csv has all."
    header = ["Node", *(results.classes[c] for c in classes)]
    return [Table(header, rows, note=note)] if rows else []


def _estimate(node: NodeResult, position: int) -> str | None:
    value, low, high = (
        score(shares[position]) if shares else None
        for shares in (node.prevalence, node.prevalence_low, node.prevalence_high)
    )
    return f"{value} [{low}, {high}]" if low else value
