"""From the nodes' results to the figures of summary.json."""

from collections.abc import Sequence
from statistics import median
from typing import Any

import numpy as np

from fedshift.aggregation.budget import Budget
from fedshift.aggregation.sums import summed
from fedshift.runs.checkpoint import Progress
from fedshift.runs.records import NodeResult, RoundRecord, Summary
from fedshift.runs.totals import figure_sums, figures
from fedshift.settings import Settings
from fedshift.shift.cautions import Caution
from fedshift.shift.likelihood import total_variation
from fedshift.support.arrays import Floats, Sums


def summarise(
    settings: Settings,
    progress: Progress,
    nodes: Sequence[NodeResult],
    undisclosed: Sums,
    rounds: Sequence[RoundRecord],
    pooled_mix: Floats,
    cautions: list[Caution],
) -> Summary:
    """`undisclosed` is the total of the results of all that are not among `nodes`."""
    total = summed([undisclosed, *(figure_sums(node, pooled_mix) for node in nodes)])
    ratios = [(n.estimated_mix, n.true_mix) for n in nodes if n.estimated_mix and n.true_mix]
    return Summary(
        method=settings.method,
        nodes=len(progress.nodes),
        rounds=progress.round,
        seed=settings.seed,
        **_spent(settings),
        **figures(total),
        worst_node_accuracy=min(
            (n.accuracy for n in nodes if n.accuracy is not None), default=None
        ),
        federation_prior_error=total_variation(*np.mean(ratios, axis=0)) if ratios else None,
        backtest_error=progress.backtest.error if progress.backtest else None,
        seconds=progress.seconds,
        seconds_per_round=median(record.seconds for record in rounds),
        bytes_sent=progress.bytes_sent,
        dropped=progress.dropped,
        warnings=cautions,
    )


def _spent(settings: Settings) -> dict[str, Any]:
    """A finished run has asked each site for all its shares, and no site gives more."""
    if settings.epsilon is None:
        return {}
    budget = Budget(settings.epsilon, settings.delta)
    return {"epsilon": budget.spent_by_a_whole_run, "delta": budget.delta}
