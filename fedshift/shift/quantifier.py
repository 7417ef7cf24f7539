"""The published path from a model's logits to a prevalence: calibrate, estimate, correct."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
from scipy.special import softmax

from fedshift.settings import Calibration
from fedshift.shift.calibration import Calibrator, derivatives, fit_across_nodes
from fedshift.shift.cell import Cell, Estimate
from fedshift.shift.estimators import Estimator, SourceStatistics, checked_estimate
from fedshift.shift.intervals import interval_around, wilson_interval
from fedshift.shift.likelihood import correct, maximise_likelihood, prior_ratio
from fedshift.shift.separation import Separation
from fedshift.support.arrays import Floats, Ints

WIDE_INTERVAL = 0.5


@dataclass(frozen=True, eq=False)
class Quantifier:
    """The calibrator's output refers to `reference`. No `estimator` means maximum likelihood."""

    calibrator: Calibrator
    reference: Floats
    estimator: Estimator | None = None
    source: SourceStatistics | None = None
    separation: Separation | None = None

    @classmethod
    def vrls(cls, training_logits: Floats) -> Self:
        """For a predictor that was trained with the entropy term, and is not calibrated.

        Unlike the label frequencies, its mean output cancels how that term lifts rare classes.
        """
        unchanged = Calibrator(inverse_temperature=1.0, bias=[0.0] * training_logits.shape[1])
        return cls(unchanged, softmax(training_logits, axis=1).mean(axis=0))

    @classmethod
    def calibrated(
        cls, logits: Floats, labels: Ints, trained_prior: Floats, kind: Calibration
    ) -> Self:
        """For one party with held-out rows of every class. The output keeps `trained_prior`."""
        counts = np.bincount(labels)
        ask = partial(derivatives, logits=logits, labels=labels, node_prior=counts / len(labels))
        fitted = fit_across_nodes(ask, trained_prior, kind, max_calls=100, tolerance=0.01)
        if kind == "bcts":
            fitted = fitted.given_label_counts(counts)
        fitted = fitted.shifted(np.log(trained_prior))
        probs = fitted.probs(logits)
        return cls(fitted, probs.mean(axis=0), source=SourceStatistics.of(probs, labels))

    def using(self, estimator: Estimator | None) -> Self:
        return replace(self, estimator=estimator)

    def prior(self, cell: Cell) -> Floats:
        """`estimate(cell).prior`, without the work for the intervals."""
        return self._published(self.calibrator.probs(cell.unweighted().logits))

    def estimate(self, cell: Cell) -> Estimate:
        cell = cell.unweighted()
        probs = self.calibrator.probs(cell.logits)
        prior = self._published(probs)
        likeliest = maximise_likelihood(probs, self.reference) if self.estimator else prior
        own = self._interval(likeliest, cell, probs)
        bounds, weak = [prior, *own], self.separation and self.separation.weak
        if weak:
            bounds += self._interval(self.reference, cell, probs)
        if self.separation and self.separation.useless:
            bounds += [np.zeros(len(prior)), np.ones(len(prior))]
        vague = [] if weak else confused(prior, np.ptp(own, axis=0), cell.size)
        return Estimate(prior, np.min(bounds, axis=0), np.max(bounds, axis=0), prior, vague)

    def corrected(self, logits: Floats, prior: Floats) -> Floats:
        return correct(self.calibrator.probs(logits), self.reference, prior)

    def changed_columns(self, cell: Cell, mix: Floats, categorical: Sequence[int]) -> list[int]:
        """Those that changed beyond any change of mix. As published, none is looked at."""
        return []

    def _published(self, probs: Floats) -> Floats:
        if self.estimator:
            assert self.source is not None
            return checked_estimate(self.estimator, probs, self.source, self.reference)
        return maximise_likelihood(probs, self.reference)

    def _interval(self, prior: Floats, cell: Cell, probs: Floats) -> tuple[Floats, Floats]:
        likelihoods, covariance = prior_ratio(probs, self.reference), self.calibrator.covariance
        return interval_around(prior, likelihoods, cell.logits, covariance, cell.size)


def confused(prior: Floats, widths: Floats, size: float) -> list[int]:
    """The classes whose intervals are wide, and not for want of rows."""
    by_counting = np.ptp(wilson_interval(prior, size), axis=0)
    return [int(c) for c in np.flatnonzero(widths > np.maximum(WIDE_INTERVAL, 2 * by_counting))]
