"""A site's rows as they were read, before the federation has agreed on an encoding."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedshift.data.pictures import Pictures
from fedshift.data.tables.columns import FeatureTable
from fedshift.data.windows import Depths
from fedshift.support.arrays import Floats, Ints
from fedshift.support.seeds import generator

UNLABELLED = -1

Pool = NDArray[Any] | FeatureTable | Pictures


@dataclass(frozen=True, eq=False)
class Rows:
    """Some rows of a pool. Subsets share the pool, so 2,000 nodes hold one copy of a data set."""

    pool: Pool  # an array is (rows, channels, height, width) or (rows, features)
    pool_labels: Ints  # positions in `classes`, or UNLABELLED
    classes: tuple[str, ...]
    picked: Ints
    pool_ids: NDArray[Any] | None = None  # without them, a row's id is its number from 1
    id_name: str = "row"
    left_out: int = 0  # rows of the file that lack the label which training needs
    pool_times: Floats | None = None  # seconds since 1970 for dates; plain numbers as they are
    files: Pictures | None = None  # from which the pool can be read, in any shape
    pool_depths: Depths | None = None  # of those files, once they are read

    def __len__(self) -> int:
        return len(self.picked)

    @property
    def labels(self) -> Ints:
        return self.pool_labels[self.picked]

    @property
    def times(self) -> Floats | None:
        """None without a time column. Many rows may share one time."""
        return None if self.pool_times is None else self.pool_times[self.picked]

    def nothing(self) -> "Rows":
        """No rows, of the same form."""
        return replace(self, picked=self.picked[:0])

    def subset(self, positions: Ints) -> "Rows":
        return replace(self, picked=self.picked[positions])

    def split(self, share: float, seed: int, purpose: str) -> tuple["Rows", "Rows"]:
        """The rest, and a random `share` of the rows rounded down. Both keep their order."""
        order = generator(seed, "split", purpose).permutation(len(self))
        count = int(len(self) * share)
        return self.subset(np.sort(order[count:])), self.subset(np.sort(order[:count]))

    def around(self, start: float) -> tuple["Rows", "Rows"]:
        """The rows before the time `start`, and those from it on. Both keep their order."""
        assert self.times is not None
        later = self.times >= start
        return self.subset(np.flatnonzero(~later)), self.subset(np.flatnonzero(later))

    def latest(self, share: float) -> tuple["Rows", "Rows"]:
        """The earlier rows, and as nearly the latest `share` as keeps rows of one time together.

        Neither is empty, unless all rows have one time: then they are all earlier rows.
        """
        assert self.times is not None
        times, counts = np.unique(self.times, return_counts=True)
        if len(times) < 2:
            return self, self.nothing()
        misses = np.abs(len(self) - np.cumsum(counts[:-1]) - share * len(self))
        return self.around(times[1 + misses.round(6).argmin()])


def whole(pool: Pool, labels: NDArray[Any], classes: tuple[str, ...]) -> Rows:
    return Rows(pool, labels.astype(np.int64), classes, np.arange(len(labels)))


@dataclass(frozen=True, eq=False)
class Site:
    """One node's data. Labels of `test` serve evaluation and the oracle alone.

    `train` is empty at a site without labels, and `test` at one that ends before --test-from.
    """

    name: str
    train: Rows
    test: Rows
    wants_predictions: bool = False
    real: bool = False  # a party with its own training and test rows, which no scenario dealt
