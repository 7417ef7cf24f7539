"""From the nodes' results to the figures of summary.json."""

from collections.abc import Iterable, Sequence
from statistics import fmean, median
from typing import Any

import numpy as np

from fedshift.learning.metrics import total_variation
from fedshift.runs.checkpoint import Ledger
from fedshift.runs.records import NodeResult, RoundRecord, Summary
from fedshift.settings import Settings

MEANS = ("accuracy", "macro_f1", "adapted_accuracy", "adapted_macro_f1", "true_prior_accuracy")


def summarise(
    settings: Settings, ledger: Ledger, nodes: Sequence[NodeResult], rounds: Sequence[RoundRecord]
) -> Summary:
    ratios = [(n.estimated_mix, n.true_mix) for n in nodes if n.estimated_mix and n.true_mix]
    prevalences = [(n.prevalence, n.true_mix) for n in nodes if n.prevalence and n.true_mix]
    means: dict[str, Any] = {key: _mean(getattr(node, key) for node in nodes) for key in MEANS}
    return Summary(
        method=settings.method,
        nodes=len(ledger.label_counts),
        rounds=ledger.round,
        seed=settings.seed,
        **means,
        worst_node_accuracy=min(
            (n.accuracy for n in nodes if n.accuracy is not None), default=None
        ),
        prior_error=_mean(total_variation(*pair) for pair in ratios),
        federation_prior_error=total_variation(*np.mean(ratios, axis=0)) if ratios else None,
        prevalence_error=_mean(total_variation(*pair) for pair in prevalences),
        seconds=ledger.seconds,
        seconds_per_round=median(record.seconds for record in rounds),
        bytes_sent=ledger.bytes_sent,
        dropped=ledger.dropped,
    )


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
