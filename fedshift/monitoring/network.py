"""What the sites learn together, period by period. It sees nothing but totals over the sites."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fedshift.aggregation.sums import add, summed
from fedshift.data.times.periods import Period
from fedshift.monitoring.record import TRACK, Answer, Lessons, of_network
from fedshift.shift.cautions import Caution
from fedshift.shift.safeguards.backtest import Backtest
from fedshift.shift.safeguards.history import network_ratio
from fedshift.support.arrays import Sums

RESIDUAL_KEPT, ERRORS_KEPT = 0.4, 0.9  # from one labelled period to the next
PRIOR_WINDOWS = 2  # what the false gain of the start counts for

ByPeriod = dict[Period, Sums]


@dataclass(frozen=True)
class Findings:
    classes: Sequence[str]
    network: list[Answer]
    sites: list[Answer]  # with the subgroups
    track: dict[Period, dict[str, float]]  # `TRACK`: the cells with labels, and means over them
    warnings: list[str]
    general: Sequence[Caution] = ()  # those that hold for every cell

    @classmethod
    def of(
        cls,
        classes: Sequence[str],
        totals: ByPeriod,
        sites: list[Answer],
        warnings: list[str],
        general: Sequence[Caution] = (),
    ) -> "Findings":
        track = {
            period: dict(zip(TRACK, [cells, *(total["track"][1:] / cells)], strict=True))
            for period, total in sorted(totals.items())
            if (cells := round(total.get("track", [0])[0]))
        }
        return cls(classes, of_network(totals), sites, track, warnings, general)

    @property
    def latest(self) -> list[Answer]:
        return [answer for answer in self.sites if answer.period == self.network[-1].period]


def total_by_period(parts: Iterable[ByPeriod]) -> ByPeriod:
    totals: ByPeriod = {}
    for part in parts:
        for period, sums in part.items():
            add(totals.setdefault(period, {}), sums)
    return totals


def learn(
    periods: Sequence[Period],
    start: Lessons,
    residuals: ByPeriod,
    tried: Callable[[dict[Period, Lessons]], ByPeriod],
) -> dict[Period, Lessons]:
    """`start` is what the run knew. The rest are totals of `Series` methods of those names."""
    lessons, prior = {}, start.backtest or Backtest()
    for period, total in zip(periods, _before(periods, residuals, RESIDUAL_KEPT), strict=True):
        network = network_ratio(total["latest"]).tolist() if total else start.network
        lessons[period] = Lessons(network=network, backtest=start.backtest)
    # The intervals are for the errors that remain once the weights are learnt.
    for learnt in (("weights", "false_gain"), ("variances", "scales")):
        totals = _before(periods, tried(lessons), ERRORS_KEPT)
        for period, total in zip(periods, totals, strict=True):
            if total:
                fitted, own = prior.refitted(total, prior), lessons[period]
                values = {name: getattr(fitted, name) for name in learnt}
                values["windows"] = prior.windows + fitted.windows
                if "false_gain" in values:
                    trust = fitted.windows / (fitted.windows + PRIOR_WINDOWS)
                    values["false_gain"] += (1 - trust) * (prior.false_gain - fitted.false_gain)
                own.backtest = (own.backtest or prior).model_copy(update=values)
    return lessons


def _before(periods: Sequence[Period], sums: ByPeriod, kept: float) -> Iterator[Sums]:
    """For each period, the fading total of those before it."""
    total: Sums = {}
    for period in periods:
        yield total
        if own := sums.get(period):
            total = summed([own, {name: np.multiply(kept, each) for name, each in total.items()}])
