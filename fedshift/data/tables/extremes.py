"""Numbers so far from all others that they would set a column's scale, such as a code 999999."""

import numpy as np
from numpy.typing import NDArray

from fedshift.support.arrays import Features

GAP = 10  # times as far from the median as the furthest ordinary number
FEW, WIDE_GAP = 20, 100  # few numbers leave lesser gaps by chance
NINES, GAP_BEFORE_NINES = [-9, -99, -999, -9999, 99, 999, 9999], 3  # the usual codes for a blank
STRAY_SHARE, SHARE_BEYOND_A_WIDE_GAP = 0.02, 0.1  # of any values
CODE_SHARE, MOST_CODES = 0.4, 3  # of values that repeat, as codes for a blank do


def extreme(numbers: Features) -> NDArray[np.bool]:
    """Which of `numbers`, none of them NaN, lie beyond a wide gap. A long tail has no such gap."""
    count = len(numbers)
    if count < 3:
        return np.zeros(count, bool)
    ordered = np.sort(numbers)
    median, gap = float(ordered[count // 2]), GAP if count >= FEW else WIDE_GAP
    if count >= FEW and (ordered[0] in NINES or ordered[-1] in NINES):
        nines = np.isin(numbers, [end for end in ordered[[0, -1]] if end in NINES])
        away = np.abs(numbers.astype(float) - median)
        furthest = away[~nines].max(initial=0)
        if nines.mean() <= CODE_SHARE and away[nines].min() > GAP_BEFORE_NINES * furthest > 0:
            return nines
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
        wide = rising[last + 1] > WIDE_GAP * rising[last]
        share = SHARE_BEYOND_A_WIDE_GAP if wide else STRAY_SHARE
        if far == 1 or (far <= share * count and varying >= 4 * far):
            return beyond
        coded = far <= CODE_SHARE * count and varying >= far / 2
        if coded and len(np.unique(numbers[beyond])) <= min(MOST_CODES, far / 2):
            return beyond
    return np.zeros(count, bool)
