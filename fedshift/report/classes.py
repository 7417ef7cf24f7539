"""Scores by class, confusion and calibration, from the counts in scores.json."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from fedshift.data.limits import FEWEST_ROWS_FOR_TALLIES
from fedshift.learning import tallies
from fedshift.report.axes import label
from fedshift.report.page import COLOURS, GREY, Fragment, Plot, Section
from fedshift.report.shares import lone_class
from fedshift.report.table import BLANK, Table, counted
from fedshift.runs.records import NodeResults, Scores
from fedshift.settings import Settings
from fedshift.support.arrays import Floats

MEASURES = ("Sensitivity", "Specificity", "PPV", "NPV", "AUROC")
MEANINGS = (
    "Sensitivity is the share of a class's rows that were found, and specificity the share of the "
    "other rows that were not taken for it. PPV and NPV, the predictive values, are how often "
    "“this class” and “not this class” were right. AUROC is the chance that a row of the class "
    "gets a higher probability than another row, at any site: 0.5 is guessing."
)
FEW_PROBABILITIES = 30


def score_sections(results: NodeResults, scores: Scores, settings: Settings) -> list[Section]:
    if not scores.confusion:
        return []
    confusion, ranks = np.array(scores.confusion), np.array(scores.ranks)
    names = [results.classes[position] for position in scores.classes]
    stages = ["Before adapting", "After adapting"] if len(confusion) > 1 else ["Shared model"]
    basis = _basis(results, scores, settings)
    lone = lone_class(results)
    calibration = _calibration_plot(
        ranks if lone is None else ranks[:, [lone]], stages, None if lone is None else names[lone]
    )
    return [
        Section("Scores by class", [basis, _class_table(confusion, ranks, names)]),
        Section("Confusion", [_matrices(confusion, names, stages)]),
        Section("Calibration", [calibration]),
    ]


def _basis(results: NodeResults, scores: Scores, settings: Settings) -> str:
    rows, noun = int(np.sum(scores.confusion[0])), "site" if scores.real_sites else "node"
    text = f"From here on, {counted(rows, 'labelled test row')} of all {noun}s count together."
    if len(results.names) == 1:
        text = f"From here on, the figures are of {counted(rows, 'labelled test row')}."
    if settings.common_test:
        text += " A row of the common test set counts once for each node."
    if rows < sum(sum(node.class_rows or []) for node in results.nodes):
        text += f" Sites with fewer than {FEWEST_ROWS_FOR_TALLIES} keep these counts to themselves."
    if len(scores.classes) < len(results.classes):
        text += (
            f" Of the {len(results.classes):,} classes, the {len(scores.classes)} with the most "
            "training rows are named."
        )
    return text


def _class_table(confusion: Floats, ranks: Floats, names: Sequence[str]) -> Table:
    by_stage = [
        [*tallies.rates(matrix), tallies.auroc(ranked)]
        for matrix, ranked in zip(confusion, ranks, strict=True)
    ]
    rows = [
        [name, f"{count:,}", *(" → ".join(map(_rounded, stages)) for stages in measures)]
        for name, count, measures in zip(
            names, confusion[0].sum(axis=1)[:-1], np.array(by_stage).T, strict=True
        )
    ]
    note = "Before → after adapting. " * (len(confusion) > 1) + MEANINGS
    return Table(["Class", "Rows", *MEASURES], rows, note=note)


def _rounded(value: float) -> str:
    return BLANK if np.isnan(value) else f"{value:.3f}"


def _matrices(confusion: Floats, names: Sequence[str], stages: Sequence[str]) -> Fragment:
    shown = [label(name) for name in names]
    if confusion[:, -1].any() or confusion[:, :, -1].any():
        shown.append("(any other)")
    matrices = confusion[:, : len(shown), : len(shown)].tolist()
    values = {
        "matrices": dict(zip(stages, matrices, strict=True)),
        "names": shown,
        "named": len(names),
        "turned": max(map(len, shown)) > 3 and sum(map(len, shown)) > 24,
    }
    return Fragment("confusion.html", values)


def _calibration_plot(ranks: Floats, stages: Sequence[str], lone: str | None) -> Plot:
    def draw(figure: Figure) -> None:
        axes = figure.subplots()
        axes.plot([0, 1], [0, 1], "--", color=GREY, lw=1)
        for stage, ranked, colour in zip(stages, ranks, COLOURS, strict=False):
            stated, happened, count = tallies.calibration(ranked)
            axes.plot(stated, happened, color=colour, label=stage)
            fills = np.where(count < FEW_PROBABILITIES, "white", colour)
            axes.scatter(stated, happened, 22, fills, edgecolors=colour, zorder=3, clip_on=False)
        subject = "a class" if lone is None else f"“{label(lone)}”"
        axes.set(xlim=(0, 1), ylim=(0, 1), xlabel=f"Probability given to {subject}")
        axes.set_ylabel("How often the row was of that class")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(PercentFormatter(1))
        figure.legend(loc="outside upper center", ncols=2)

    caption = (
        "On the dashed line, probabilities mean what they say; below it they are too high. Each "
        f"point is a tenth of the scale{', over all named classes' * (lone is None)}, and is "
        f"hollow if it rests on fewer than {FEW_PROBABILITIES} probabilities."
    )
    return Plot("calibration", caption, draw, height=3.7, width=4.1)
