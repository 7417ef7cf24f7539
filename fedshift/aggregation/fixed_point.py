"""Named arrays as one vector of integers modulo 2⁶⁴, in which masks cancel exactly."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod

import numpy as np
from numpy.typing import NDArray

from fedshift.errors import RunError
from fedshift.support.arrays import Floats, Sums, Weights

Words = NDArray[np.uint64]
Shapes = Mapping[str, tuple[int, ...]]

STEP = 2.0**-28  # so a total may reach 3.4·10¹⁰
# Moments span the squares of all float32 numbers. They take a word for each digit to the base 2⁴⁰.
WIDE_STEPS = 2.0 ** np.arange(280, -241, -40)
MOST_WORDS = 2**28


@dataclass(frozen=True)
class Packing:
    """The vector ends with a count of the parts that have each name, and one of all parts."""

    shapes: Shapes
    wide: bool = False

    def __post_init__(self) -> None:
        if self.size > MOST_WORDS:
            raise RunError(f"A secure sum holds at most {MOST_WORDS:,} numbers.")

    @property
    def size(self) -> int:
        digits = len(WIDE_STEPS) if self.wide else 1
        return digits * sum(map(prod, self.shapes.values())) + len(self.shapes) + 1

    def pack(self, part: Weights, parts: int) -> Words:
        """Refuses a number so large that the total of `parts` such vectors could wrap round."""
        if any(np.shape(array) != self.shapes.get(name) for name, array in part.items()):
            raise RunError("Its sums do not have the names and shapes that were asked for.")
        arrays = [part[n] if n in part else np.zeros(self.shapes[n]) for n in sorted(self.shapes)]
        values = np.concatenate([np.zeros(0), *map(np.ravel, arrays)])
        digits = _digits(values) if self.wide else np.rint(values / STEP)
        if not np.abs(digits).max(initial=0) < 2.0**63 / (parts + 1):
            raise RunError(f"Its numbers are too large for a secure sum over {parts} sites.")
        counts = [*(name in part for name in sorted(self.shapes)), True]
        return np.concatenate([digits.astype(np.int64), counts]).view(np.uint64)

    def unpack(self, total: Words, parts: int) -> Sums:
        """A name that no part had is left out."""
        digits, counts = np.split(total.view(np.int64), [-len(self.shapes) - 1])
        if counts[-1] != parts:
            raise RunError("The masks of a secure sum did not cancel: a site sent a false reply.")
        values: Floats = _number(digits) if self.wide else digits.astype(np.float64) * STEP
        sums, start = {}, 0
        for name, count in zip(sorted(self.shapes), counts, strict=False):
            end = start + prod(self.shapes[name])
            if count:
                sums[name] = values[start:end].reshape(self.shapes[name])
            start = end
        return sums


def _digits(values: Floats) -> Floats:
    digits = []
    for step in WIDE_STEPS:
        digits.append(np.trunc(values / step))
        values = values - digits[-1] * step
    return np.concatenate(digits)


def _number(digits: NDArray[np.int64]) -> Floats:
    number: Floats = (digits.reshape(len(WIDE_STEPS), -1) * WIDE_STEPS[:, None]).sum(axis=0)
    return number
