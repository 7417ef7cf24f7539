"""The sites of one secure sum: who masks with whom, and how many must stay.

Up to 25 sites all mask with each other. More stand on a ring in the order of a hash, and each
masks with its neighbours there, whose number grows as the logarithm (Bell et al., 2020).
"""

from collections.abc import Collection
from functools import lru_cache
from hashlib import sha256
from math import ceil, log2

from fedshift.errors import RunError

KEY_BYTES = 32
FEWEST_SITES = 2
LEAST_REACH = 12


class Group:
    """Sites go by their place in `roster`, which is their public keys, end to end."""

    def __init__(self, nonce: bytes, roster: bytes) -> None:
        self.nonce, self.roster = nonce, roster
        self.id = sha256(sha256(nonce).digest() + roster).digest()
        self.keys = [roster[at : at + KEY_BYTES] for at in range(0, len(roster), KEY_BYTES)]
        self.places = {key: place for place, key in enumerate(self.keys)}
        size = self.size = len(self.keys)
        if len(self.places) < max(size, FEWEST_SITES):
            raise RunError(f"A secure sum needs at least {FEWEST_SITES} different sites.")
        self.fewest = fewest_of(size)
        self._reach = max(LEAST_REACH, ceil(1.5 * log2(size)))
        self._whole = size <= 2 * self._reach + 1
        # With this many in each circle, those that stay cannot fall apart into two rings.
        self.threshold = self.fewest if self._whole else self._reach + 2
        self._ring = sorted(range(size), key=lambda at: sha256(self.id + self.keys[at]).digest())
        self._seats = {place: seat for seat, place in enumerate(self._ring)}
        self._circles: dict[int, list[int]] = {}

    def circle(self, place: int) -> list[int]:
        """A site and its neighbours. Each holds a share of its secrets, and `threshold` suffice."""
        if self._whole:
            return self._ring
        if place not in self._circles:
            seats = range(-self._reach, self._reach + 1)
            self._circles[place] = [self._ring[(self._seats[place] + s) % self.size] for s in seats]
        return self._circles[place]

    def among(self, place: int, present: Collection[int]) -> list[int]:
        return [peer for peer in self.circle(place) if peer in present]

    def can_open(self, present: Collection[int], place: int) -> bool:
        """Whether the `present` sites are enough, and hold enough shares of this one's secrets."""
        return len(present) >= self.fewest and len(self.among(place, present)) >= self.threshold


def fewest_of(sites: int) -> int:
    """Two thirds. With a bare majority, a server could lie about who left, and open a pair's."""
    return max(FEWEST_SITES, ceil(2 * sites / 3))


group_of = lru_cache(maxsize=4)(Group)
