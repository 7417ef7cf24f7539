"""Scores."""

import numpy as np

from fedshift.support.arrays import Ints


def accuracy(labels: Ints, predicted: Ints) -> float:
    return float(np.mean(labels == predicted))


def macro_f1(labels: Ints, predicted: Ints) -> float:
    """Mean F1 over the classes that occur or are predicted."""
    size = max(labels.max(), predicted.max()) + 1
    hits = np.bincount(labels[labels == predicted], minlength=size)
    claims = np.bincount(labels, minlength=size) + np.bincount(predicted, minlength=size)
    return float(np.mean(2 * hits[claims > 0] / claims[claims > 0]))
