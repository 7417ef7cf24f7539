"""Random numbers for privacy: the system's, which nobody can repeat, or a simulation's."""

import os
from math import prod

import numpy as np

from fedshift.support.arrays import Floats


class Randomness:
    """Without `seeded`, every number comes straight from the operating system."""

    def __init__(self, seeded: np.random.Generator | None = None) -> None:
        self._seeded = seeded

    def uniform(self, *shape: int) -> Floats:
        """Between 0 and 1, and neither of them."""
        if self._seeded:
            return self._seeded.random(shape)
        bits = np.frombuffer(os.urandom(8 * prod(shape)), np.uint64) >> np.uint64(12)
        return ((bits + 0.5) / 2**52).reshape(shape)

    def normal(self, *shape: int) -> Floats:
        """A single draw takes so few values that its last bits can give away what it was added
        to. So the system's are sums of four (Holohan and Braghin, 2021).
        """
        if self._seeded:
            return self._seeded.standard_normal(shape)
        from scipy.special import ndtri

        draws: Floats = ndtri(self.uniform(4, *shape)).sum(axis=0) / 2
        return draws
