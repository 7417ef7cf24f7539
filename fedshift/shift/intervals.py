"""95% intervals for the prior that generated a set of unlabelled rows."""

import numpy as np

from fedshift.arrays import Floats
from fedshift.shift.calibration import Calibrator
from fedshift.shift.em import maximise_likelihood, weighted_gram

Z_95 = 1.959964


def prior_interval(
    target_logits: Floats, calibrator: Calibrator, rng: np.random.Generator | None = None
) -> tuple[Floats, Floats]:
    """Each class's lower and upper bound, around the maximum-likelihood prior.

    They cover the sampling of the target rows and the uncertainty of the calibrator. They are in
    closed form, so `rng` is not drawn from.
    """
    probs = calibrator.probs(target_logits)
    rows, classes = probs.shape
    prior = maximise_likelihood(probs, np.full(classes, 1 / classes))
    return _score_interval(prior, _variance(target_logits, probs, prior, calibrator), rows)


def _variance(logits: Floats, probs: Floats, prior: Floats, calibrator: Calibrator) -> Floats:
    """The estimate's variance: inverse information, plus the calibrator's by the delta method."""
    rows = len(probs)
    inverse_mixture = 1 / (probs @ prior)
    score = inverse_mixture @ probs / rows
    information = weighted_gram(probs, inverse_mixture) / rows
    # At a share of 0 the likelihood falls as exp(−rows·(1 − score)·q), which holds that class
    # more tightly than curvature does. 1/rows bounds the variance of classes that look alike.
    inverse = np.linalg.inv(information + np.diag(rows * (1 - score) ** 2 + 1 / rows))
    totals = inverse.sum(axis=1)
    response = inverse - np.outer(totals, totals) / totals.sum()  # The shares still sum to 1.
    variance = np.diag(response) / rows
    if calibrator.covariance:
        weighted = probs * logits
        mean_logit = weighted @ prior * inverse_mixture
        by_temperature = (inverse_mixture @ weighted - inverse_mixture * mean_logit @ probs) / rows
        by_bias = np.diag(score) - information * prior
        sensitivity = response @ np.column_stack([by_temperature, by_bias])
        variance = variance + (sensitivity @ calibrator.covariance * sensitivity).sum(axis=1)
    return np.maximum(variance, 0)


def _score_interval(prior: Floats, variance: Floats, rows: int) -> tuple[Floats, Floats]:
    """Every q with (q − prior)² ≤ z²·Var(q), where the binomial part of Var moves with q.

    For a perfect classifier this is Wilson's interval.
    """
    pull = Z_95**2 / rows
    skew = pull * (0.5 - prior)
    half_width = np.sqrt(skew**2 + (1 + pull) * Z_95**2 * variance)
    low, high = (prior + (skew + sign * half_width) / (1 + pull) for sign in (-1, 1))
    return np.clip(low, 0, prior), np.clip(high, prior, 1)
