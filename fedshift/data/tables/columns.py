"""A table's feature columns in memory, as NumPy arrays that any worker can hold."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from fedshift.errors import InputError
from fedshift.support.arrays import Features, Floats, Ints
from fedshift.support.spelling import key, shown

Kind = Literal["numbers", "categories", "identifiers", "free text", "dates"]
WITHHELD = ("identifiers", "free text", "dates")
NO_WORD = -1
# Among numbers these mean a blank. Among categories they are categories.
NO_NUMBER = ("-", "--", "–", ".", "none")


class NoLabelColumn(InputError):
    """A mistake in --label, unless the table's `features` show that it simply has no labels."""

    def __init__(self, message: str, features: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.features = set(map(key, features))


@dataclass(frozen=True, eq=False)
class Column:
    """Each cell is a number, a word or blank. True and yes are 1; false and no are 0."""

    name: str
    kind: Kind
    # NaN where a cell is no number. Only codes too long for float32 are kept as float64.
    numbers: Features | Floats | None = None
    codes: NDArray[np.int16] | None = None  # positions in `words`, or NO_WORD
    words: tuple[str, ...] = ()  # as keys
    texts: NDArray[Any] | None = None  # the cells themselves, of the column that --text names

    @property
    def holds_codes(self) -> bool:
        """Whether it is categories that are all written as numbers."""
        return self.kind == "categories" and set(self.words) <= {"", *NO_NUMBER}

    def numbers_at(self, rows: Ints) -> Features:
        return self.exact_at(rows).astype(np.float32, copy=False)

    def exact_at(self, rows: Ints) -> Features | Floats:
        if self.numbers is None:
            return np.full(len(rows), np.nan, np.float32)
        return self.numbers[rows]

    def codes_at(self, rows: Ints) -> NDArray[np.int16]:
        return np.full(len(rows), NO_WORD, np.int16) if self.codes is None else self.codes[rows]

    def stray_words(self, rows: Ints) -> Ints:
        """Those of `rows` that cannot be read as a number or a blank."""
        if self.codes is None:
            return rows[:0]
        stray = np.array([*(word not in NO_NUMBER for word in self.words), False])
        found: Ints = rows[stray[self.codes_at(rows)]]
        return found


@dataclass(frozen=True, eq=False)
class FeatureTable:
    path: str
    columns: dict[str, Column]  # by the key of the name
    lines: Ints  # each row's number in the file
    windows_encoding: bool
    header: tuple[str, ...] = ()  # all of the file's columns, used or not
    blank_labels: Mapping[str, int] = field(default_factory=dict)  # rows, by how they say so
    guesses: tuple[str, ...] = ()  # for the user to check; they quote no cell

    def column(self, name: str) -> Column:
        if key(name) not in self.columns:
            raise InputError(f"{self.path} has no column {shown(name)}. Add it.")
        return self.columns[key(name)]
