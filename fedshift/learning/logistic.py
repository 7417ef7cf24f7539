"""A logistic regression as scikit-learn fits it, without its slow import."""

import numpy as np
from scipy.special import log_softmax

from fedshift.support.arrays import Features, Floats, Ints

MOST_STEPS, TOLERANCE = 100, 1e-3


def logistic_logits(features: Features, labels: Ints, new: Features) -> Floats:
    """The log-probabilities of the `new` rows. `labels` run from 0, with no gaps."""
    from scipy.optimize import minimize

    truth = np.eye(labels.max() + 1, dtype=np.float32)[labels]
    rows, classes = truth.shape
    penalty = 2 if classes == 2 else 1  # two columns that mirror each other stand for one

    def log_probs(flat: Floats, inputs: Features) -> Features:
        table = flat.reshape(-1, classes).astype(np.float32)
        return np.asarray(log_softmax(inputs @ table[1:] + table[0], axis=1))

    def loss(flat: Floats) -> tuple[float, Floats]:
        found, weights = log_probs(flat, features), flat[classes:]
        misses = np.exp(found) - truth
        value = penalty * (weights @ weights) / 2 - (found * truth).sum(dtype=float)
        slopes = (features.T @ misses).ravel() + penalty * weights
        return value / rows, np.append(misses.sum(axis=0), slopes) / rows

    start = np.zeros((features.shape[1] + 1) * classes)
    options = {"maxiter": MOST_STEPS, "gtol": TOLERANCE}
    fitted = minimize(loss, start, method="L-BFGS-B", jac=True, options=options)
    return log_probs(fitted.x, new).astype(np.float64)
