"""The default estimate: what the rows say, weighed by what the federation's history has shown."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from scipy.special import rel_entr, softmax

from fedshift.shift.cell import Cell, Estimate
from fedshift.shift.likelihood import mix_of, normalised
from fedshift.shift.quantifier import Quantifier, confused
from fedshift.shift.safeguards.backtest import DRIFT, ENOUGH_WINDOWS, SPLITS, Backtest, Windows
from fedshift.shift.safeguards.columns import FEWEST_NEW_ROWS, Looks
from fedshift.shift.safeguards.evidence import Evidence, em_step, gain_of
from fedshift.shift.safeguards.history import History, smoothed, windows
from fedshift.shift.weights import floored
from fedshift.support.arrays import Floats, Ints

MOST_BORROWED_ROWS = 300  # what the other sites' calibration is worth at this one
NOTABLY_STRANGE, STRANGE_DEVIATIONS = 0.08, 3.0
MATCHING_STEPS = 4


@dataclass(frozen=True, eq=False, kw_only=True)
class Guarded(Quantifier):
    """The calibrator includes the site's bias, and refers to the uniform prior."""

    history: History
    pooled_mix: Floats
    held_out: float = 0  # the rows that fitted the calibrator
    looks: Looks | None = None
    network: Floats = field(default_factory=lambda: np.ones(1))  # see `Backtest.estimate`
    backtest: Backtest = field(default_factory=Backtest)

    @cached_property
    def last_mix(self) -> Floats:
        return smoothed(self.history.counts, self.pooled_mix)

    def prior(self, cell: Cell) -> Floats:
        cell = cell.unweighted()
        probs = self.calibrator.probs(cell.logits)
        return self._prior(probs, self.evidence(cell, probs))

    def estimate(self, cell: Cell, found: Evidence | None = None) -> Estimate:
        cell = cell.unweighted()
        probs = self.calibrator.probs(cell.logits)
        found = found or self.evidence(cell, probs)
        prior = self._prior(probs, found)
        low, high = self.backtest.interval(found, prior)
        by_likelihood = self._interval(found.likeliest, cell, probs)
        if self.backtest.windows < ENOUGH_WINDOWS or not self.history.counts.any():
            # Nothing vouches for the estimate, so all that the likelihood allows may be true.
            low, high = np.minimum(low, by_likelihood[0]), np.maximum(high, by_likelihood[1])
        if self.separation and self.separation.useless:
            low, high = 0 * low, 1 + 0 * high
        vague = np.minimum(high - low, np.ptp(by_likelihood, axis=0))
        unknown = self._unknown(cell, normalised(probs * found.stepped))
        return Estimate(
            prior,
            (low - unknown).clip(0),
            (high / (1 - unknown)).clip(max=1),
            prior if self.estimator else self._for_predictions(probs, found, prior),
            [] if self.separation and self.separation.weak else confused(prior, vague, cell.size),
            unknown,
        )

    def changed_columns(self, cell: Cell, mix: Floats, categorical: Sequence[int]) -> list[int]:
        if self.looks is None or cell.bins is None:
            return []
        cell, usual = cell.unweighted(), self.history.departures
        assert cell.bins is not None
        usual = np.zeros(cell.bins.shape[1]) if usual is None else usual
        return self.looks.changed(cell.bins, mix, cell.size, usual, categorical)

    def windows(self, cell: Cell, labels: Ints) -> Windows | None:
        """The backtest's, from labelled rows that are later than the history."""
        count, labels, cell = len(cell), labels[cell.copies()], cell.unweighted()
        if cell.times is None or count < FEWEST_NEW_ROWS:
            return None
        probs, classes = self.calibrator.probs(cell.logits), len(self.reference)
        splits = [split for split in SPLITS if count >= split * FEWEST_NEW_ROWS]
        parts = [rows for split in splits for rows in windows(cell.times, split)]
        found = [self.evidence(cell[rows], probs[rows]) for rows in parts]
        truth = np.array([mix_of(labels[rows], classes) for rows in parts])
        false_gains = [
            gain_of(probs[rows], each.likeliest, mix)
            for rows, each, mix in zip(parts, found, truth, strict=True)
        ]
        tried = Windows(Evidence.stacked(found), truth, np.array(false_gains))
        if self.estimator:
            return replace(tried, named=np.array([self._published(probs[rows]) for rows in parts]))
        return tried

    def evidence(self, cell: Cell, probs: Floats) -> Evidence:
        known = self.history.counts.sum() + min(self.held_out, MOST_BORROWED_ROWS)
        known = max(known, FEWEST_NEW_ROWS)
        return Evidence.of(cell, probs, self.last_mix, known, self.history, self.looks)

    def _prior(self, probs: Floats, found: Evidence) -> Floats:
        if self.estimator:
            return self._published(probs)
        return self.backtest.estimate(found, self.network)

    def _unknown(self, cell: Cell, posterior: Floats) -> float:
        """The share of strange rows beyond the usual, if the site never had nearly so many."""
        if self.looks is None or cell.bins is None or len(cell) < FEWEST_NEW_ROWS:
            return 0.0
        share = self.looks.strangeness(cell.bins, posterior)
        usual, most = (
            2 * [NOTABLY_STRANGE] if self.history.strange is None else self.history.strange
        )
        chance = STRANGE_DEVIATIONS * np.sqrt(usual * (1 - usual) / cell.size)
        if share < max(most, usual + chance) + NOTABLY_STRANGE:
            return 0.0
        return min(float((share - usual) / (1 - usual)), 0.99)

    def _for_predictions(self, probs: Floats, found: Evidence, prevalence: Floats) -> Floats:
        """The matching prior, as far as it differs beyond noise from what the model assumes."""
        prior = floored(matching_prior(probs, prevalence, MATCHING_STEPS))
        assumed = softmax(-np.array(self.calibrator.bias))
        distance = rel_entr(prior, assumed).sum()
        noise = (len(prior) - 1) * (1 / found.size + 1 / found.known)
        trust = distance / (distance + noise + DRIFT + self.backtest.false_gain)
        return normalised(prior**trust * assumed ** (1 - trust))


def matching_prior(probs: Floats, prevalence: Floats, steps: int) -> Floats:
    """Steps toward the prior under which the probabilities average to the prevalence.

    That is the prevalence itself only at EM's end. Short of it, the rows' features have counted
    once already, and would count twice.
    """
    prior = prevalence
    for _ in range(steps):
        if np.abs((mean := em_step(probs, prior)) - prevalence).max() < 1e-9:
            break
        prior = normalised(prior * prevalence / mean.clip(1e-12)).clip(1e-12)
    return prior
