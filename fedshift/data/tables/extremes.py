"""Numbers so far from all others that they would set a column's scale, such as a code 999999."""

import numpy as np
from numpy.typing import NDArray

from fedshift.support.arrays import Features

GAP = 10  # times as far from the median as the furthest ordinary number
FEW, GAP_AMONG_FEW = 20, 100  # few numbers leave wide gaps by chance
STRAY_SHARE = 0.02  # of any values
CODE_SHARE, MOST_CODES = 0.4, 3  # of values that repeat, as codes for a blank do


def extreme(numbers: Features) -> NDArray[np.bool]:
    """Which of `numbers`, none of them NaN, lie beyond a wide gap. A long tail has no such gap."""
    count = len(numbers)
    if count < 4:
        return np.zeros(count, bool)
    ordered = np.sort(numbers)
    median, gap = float(ordered[count // 2]), GAP if count >= FEW else GAP_AMONG_FEW
    low, *middle, high = np.abs(
        ordered[[0, count // 4, -1 - count // 4, -1]].astype(float) - median
    )
    if max(low, high) <= gap * min(middle):  # as in most columns
        return np.zeros(count, bool)
    distances = np.abs(numbers.astype(float) - median)
    rising = np.sort(distances)
    for last in np.flatnonzero((rising[1:] > gap * rising[:-1]) & (rising[:-1] > 0)).tolist():
        far, beyond = count - last - 1, distances > rising[last]
        # Where nearly all others are one value, such as 0, the far ones are the column's content.
        varying = np.count_nonzero(rising[: last + 1])
        if far == 1 or (far <= STRAY_SHARE * count and varying >= 4 * far):
            return beyond
        coded = far <= CODE_SHARE * count and varying >= far / 2
        if coded and len(np.unique(numbers[beyond])) <= min(MOST_CODES, far / 2):
            return beyond
    return np.zeros(count, bool)
