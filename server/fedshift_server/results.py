"""From the nodes' last replies to nodes.json, scores.json and the figures of summary.json."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

import numpy as np

from fedshift.aggregation.sums import summed, under
from fedshift.protocol import Outcome
from fedshift.runs import totals
from fedshift.runs.checkpoint import Progress
from fedshift.runs.records import NodeResults, RoundRecord, Scores
from fedshift.shift.cautions import Caution
from fedshift.shift.likelihood import total_variation
from fedshift.shift.weights import shares
from fedshift.support.arrays import Floats
from fedshift_server.federation import Total
from fedshift_server.roster import Roster


@dataclass
class Results:
    """Each node's own, as far as it disclosed them, and those that came as masked sums."""

    total: Total
    progress: Progress
    counts: Floats  # the census of labels
    roster: Roster

    def __post_init__(self) -> None:
        self.told: dict[str, Outcome] = {m.name: own for m, own in self.total.own.items()}
        self.summed, mixes = under("results", self.total.sums), self.progress.test_priors
        self.disclosed = [
            own.result.model_copy(update={"node": name, "estimated_mix": mixes.get(name) or None})
            for name, own in self.told.items()
        ]

    def cautions(self) -> list[Caution]:
        found = self.roster.gathered({name: own.cautions for name, own in self.told.items()})
        return found if self.told else list(totals.counted_cautions(self.summed))

    def nodes(self) -> NodeResults:
        total = totals.all_sites(self.summed, self.counts)
        return NodeResults(
            classes=list(self.progress.data_schema.classes),
            nodes=self.disclosed or [total],
            withheld=[member.name for member in self.total.senders if member.name not in self.told],
            totals_only=not self.told,
            in_totals=totals.contributors(self.summed),
            total=total if self.told and total.prevalence else None,
        )

    def scores(self, tallied: list[int]) -> Scores:
        alone = {name: own.alone for name, own in self.told.items() if own.alone}
        if all_alone := totals.all_alone(self.summed):
            alone[totals.ALL_SITES] = all_alone
        real = any(own.real for own in self.told.values()) or bool(self.summed.get("real", [0])[0])
        real |= self.roster.real_sites
        tallies = {name: sums.tolist() for name, sums in self.total.sums.items() if "/" not in name}
        return Scores(real_sites=real, classes=tallied, alone=alone, **tallies)

    def figures(self, rounds: Sequence[RoundRecord]) -> dict[str, Any]:
        """For a `Summary`. Masked sums are exact, and the disclosed figures are then rounded."""
        nodes, progress = self.disclosed, self.progress
        own = summed(totals.figure_sums(node, shares(self.counts)) for node in nodes)
        ratios = [(n.estimated_mix, n.true_mix) for n in nodes if n.estimated_mix and n.true_mix]
        error = total_variation(*np.mean(ratios, axis=0)) if ratios and not self.summed else None
        accuracies = [node.accuracy for node in nodes if node.accuracy is not None]
        return totals.figures(own | self.summed) | {
            **{f"{name}_by_rows": value for name, value in totals.by_rows(nodes).items()},
            "nodes": len(progress.nodes),
            "rounds": progress.round,
            "worst_node_accuracy": min(accuracies, default=None),
            "federation_prior_error": error,
            "backtest_error": progress.backtest.error if progress.backtest else None,
            "seconds": progress.seconds,
            "seconds_per_round": median(record.seconds for record in rounds),
            "bytes_sent": progress.bytes_sent,
            "dropped": progress.dropped,
        }
