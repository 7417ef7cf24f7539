"""What a federation learns about estimating, from sums, and how a site makes it its own."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from pydantic import BaseModel, ConfigDict

from fedshift.settings import Options
from fedshift.shift import cautions
from fedshift.shift.anchor import last_mix
from fedshift.shift.backtest import Backtest
from fedshift.shift.calibration import Calibrator
from fedshift.shift.estimators import SourceStatistics, find_estimator
from fedshift.shift.likelihood import uniform
from fedshift.shift.quantifier import Quantifier
from fedshift.shift.separation import Separation
from fedshift.support.arrays import Weights


class Rule(BaseModel):
    """Without `pooled_mix` it is the published method: no site's past counts."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    calibrator: Calibrator
    estimator: str = "mlls"
    options: Options = {}
    confusion: list[list[float]] | None = None  # `SourceStatistics.stacked`, of held-out rows
    pooled_mix: list[float] | None = None
    separation: Separation | None = None
    backtest: Backtest | None = None

    def quantifier(self, own: Weights) -> Quantifier:
        """For a site whose file holds `own`: any of `counts` and `bias`, and see `at_home`."""
        rule = self.at_home(own) or self
        reference = uniform(len(self.calibrator.bias))
        source = SourceStatistics.unstacked(np.array(self.confusion)) if self.confusion else None
        published = Quantifier(
            rule.calibrator.shifted(own.get("bias", 0 * reference)),
            reference,
            find_estimator(self.estimator, self.options),
            source.reweighted(reference) if source else None,
        )
        if self.pooled_mix is None:
            return published
        counts = own.get("counts", np.zeros(len(reference), np.int64))
        return replace(
            published,
            separation=rule.separation,
            last_mix=last_mix(counts, np.array(self.pooled_mix)),
            labelled=int(counts.sum()),
            backtest=rule.backtest,
        )

    def at_home(self, own: Weights) -> "Rule | None":
        """Under --epsilon, a site has its own temperature, and its own sums to assess the model."""
        if "inverse_temperature" not in own:
            return None
        fitted = {"inverse_temperature": own["inverse_temperature"].item()}
        return self.model_copy(
            update={
                "calibrator": self.calibrator.model_copy(update=fitted),
                "separation": Separation.of(own) if "separation" in own else None,
                "backtest": Backtest.of(own) if "windows" in own else None,
            }
        )

    def cautions(self) -> Iterator[cautions.Caution]:
        """Those that hold at every site."""
        if self.separation and self.separation.weak:
            yield cautions.weak_model(self.separation)
        if self.backtest and not self.backtest.helps:
            yield cautions.no_gain(self.backtest)
