"""A real site's own answer: a run folder of one site, made here from the final model.

The coordinator may never see any of it, and it quotes cells and counts that must not leave.
"""

from datetime import datetime

from fedshift import protocol
from fedshift.node.inspection import data_cautions, held_back
from fedshift.node.node import Answer, Node
from fedshift.protocol import FinishRequest
from fedshift.runs import totals
from fedshift.runs.folder import SUMMARY, RunFolder
from fedshift.runs.records import NodeResult, NodeResults, Scores, Summary
from fedshift.shift.cautions import Caution
from fedshift.support.files import csv_text, write_atomically
from fedshift_client.site.folder import LATEST, RunLog, point_to

PREVALENCE = "prevalence.csv"


def write_answer(node: Node, answer: Answer, run_log: RunLog) -> None:
    """The site's own parts of the model, and its predictions, are stored already."""
    request, outcome, tallies, card, content, _ = answer
    shared = protocol.to_weights(content.array_records["arrays"])
    card.write(node.model.with_frozen(shared), node.home.store)
    result, prediction = outcome.result, answer.prediction()
    folder, classes = RunFolder(run_log.path), list(node.schema.classes)
    cautions = [*card.cautions(), *data_cautions(node, in_full=True), *held_back(node)]
    if prediction:
        figures = {"prevalence": prediction.prevalence}
        figures |= {"prevalence_low": prediction.low, "prevalence_high": prediction.high}
        result = result.model_copy(update={key: f.tolist() for key, f in figures.items()})
        cautions += [caution.at(node.name) for caution in prediction.cautions]
        lines = zip(classes, *(f.round(6).tolist() for f in figures.values()), strict=True)
        table = csv_text([["class", "prevalence", "low", "high"], *lines])
        write_atomically(folder.path / PREVALENCE, table)
    for caution in cautions:
        run_log.write("caution", f"{caution.code}: {caution.message}")
    folder.write_settings(node.settings)
    folder.write_nodes(NodeResults(classes=classes, nodes=[result]))
    folder.write_scores(
        Scores(
            real_sites=True,
            classes=request.tallied,
            alone={node.name: outcome.alone} if outcome.alone else {},
            **{name: array.tolist() for name, array in tallies.items()},
        )
    )
    summary = _summary(node, request, result, cautions, _seconds(folder))
    try:
        from fedshift.report import write_run_report

        write_run_report(folder, summary)
    except Exception as error:  # the figures stand, and the coordinator is waiting
        run_log.write("warning", f"No report: {error} Try `fedshift report {folder.path}`.")
    folder.write_record(SUMMARY, summary)
    try:
        point_to(folder.path)
    except OSError as error:  # some network shares have no links
        run_log.write("warning", f"Cannot make the link `{LATEST}`: {error.strerror}.")
    run_log.write("stage", f"This site's answer is in {folder.path}: open report.html")


def _summary(
    node: Node, request: FinishRequest, result: NodeResult, cautions: list[Caution], seconds: float
) -> Summary:
    backtest = request.rule.backtest
    return Summary(
        method=node.settings.method,
        nodes=1,
        rounds=request.round,
        seed=node.settings.seed,
        **totals.figures(totals.figure_sums(result, request.pooled_mix or request.trained_prior)),
        worst_node_accuracy=None,
        federation_prior_error=None,
        backtest_error=backtest.error if backtest else None,
        **node.privacy.spent(),
        seconds=seconds,
        seconds_per_round=seconds / max(request.round, 1),
        bytes_sent=0,
        dropped={},
        warnings=cautions,
    )


def _seconds(folder: RunFolder) -> float:
    """Since this site first heard of the run."""
    times = (datetime.fromisoformat(event.time) for event in folder.events() if event.time)
    now = datetime.now().astimezone()
    return (now - next(times, now)).total_seconds()
