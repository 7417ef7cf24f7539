"""Counts of labelled test rows that add up over sites, and the scores that follow from a total.

They stand in for scikit-learn's scores where no one holds all rows, and are tested against them.
"""

from collections.abc import Sequence

import numpy as np

from fedshift.support.arrays import Floats, Ints, Weights

MOST_CLASSES = 30  # are counted by name, and the rest as one
# Every tenth is an edge. Near 0 and 1, where rare classes and sure models lie, the bins narrow.
_TAIL = np.geomspace(1e-7, 0.1, 47, endpoint=False)
EDGES = np.concatenate([[0], _TAIL, np.arange(8, 73) / 80, 1 - _TAIL[::-1], [1]])
BINS = len(EDGES) - 1


def commonest(counts: Floats) -> list[int]:
    """The positions of the classes to count by name."""
    return sorted(np.argsort(-counts, kind="stable")[:MOST_CLASSES].tolist())


def tally(labels: Ints, outputs: Sequence[Floats], named: Sequence[int]) -> Weights:
    """For each of the `outputs`, which are probabilities, two tables of counts.

    `confusion` is by true and predicted class, with a last row and column for all other classes.
    `ranks` is by named class, whether the row is of it, and the bin of its probability.
    """
    size = len(named)
    place = np.full(outputs[0].shape[1] + 1, size)  # a label may be none of the model's classes
    place[named] = np.arange(size)
    first_bins = (2 * np.arange(size) + (labels[:, None] == np.array(named))) * BINS
    confusion, ranks = [], []
    for probs in outputs:
        cells = place[labels] * (size + 1) + place[probs.argmax(axis=1)]
        confusion.append(np.bincount(cells, minlength=(size + 1) ** 2).reshape(size + 1, -1))
        bins = first_bins + EDGES[1:-1].searchsorted(probs[:, named])
        ranks.append(np.bincount(bins.ravel(), minlength=size * 2 * BINS).reshape(size, 2, BINS))
    return {"confusion": np.array(confusion, np.int32), "ranks": np.array(ranks, np.int32)}


def rates(confusion: Floats) -> Floats:
    """By named class: sensitivity, specificity, positive and negative predictive value, or NaN."""
    hits, true, predicted = (
        counts[:-1] for counts in (confusion.diagonal(), confusion.sum(1), confusion.sum(0))
    )
    rows = confusion.sum()
    rejected = rows - true - predicted + hits
    wholes = np.array([true, rows - true, predicted, rows - predicted])
    return _ratio(np.array([hits, rejected, hits, rejected]), wholes)


def auroc(ranks: Floats) -> Floats:
    """Of each class against the rest. Rows in one bin count as tied."""
    others, own = ranks[:, 0], ranks[:, 1]
    beaten = others.cumsum(axis=1) - others / 2
    return _ratio((own * beaten).sum(axis=1), own.sum(axis=1) * others.sum(axis=1))


def calibration(ranks: Floats) -> tuple[Floats, Floats, Floats]:
    """For each tenth that holds any probability: their mean, how often they came true, how many.

    The classes of `ranks` are pooled. A probability counts as the middle of its bin.
    """
    middles, (others, own) = (EDGES[:-1] + EDGES[1:]) / 2, ranks.sum(axis=0)
    tenths = (10 * middles).astype(int)
    count, stated, true = (
        np.bincount(tenths, weights) for weights in (others + own, (others + own) * middles, own)
    )
    held = count > 0
    return stated[held] / count[held], true[held] / count[held], count[held].astype(float)


def _ratio(part: Floats, whole: Floats) -> Floats:
    ratio: Floats = part / np.where(whole > 0, whole, np.nan)
    return ratio
