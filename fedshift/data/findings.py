"""What a site can see to be wrong with its own rows, given the schema that all agreed on."""

import difflib
import shlex
from collections.abc import Callable, Iterator, Sequence
from math import hypot, isclose, sqrt
from typing import NamedTuple

import numpy as np

from fedshift.data.classes import class_positions
from fedshift.data.limits import FEWEST_ROWS_FOR_MOMENTS
from fedshift.data.moments import FURTHEST
from fedshift.data.schema import Schema
from fedshift.data.sites import UNLABELLED, Rows
from fedshift.data.tables.columns import FeatureTable
from fedshift.data.tables.encoding import (
    ColumnEncoding,
    blank_cells,
    category_positions,
    filled_numbers,
)
from fedshift.data.tables.extremes import NINES, extreme
from fedshift.shift.cautions import DataCode
from fedshift.support.arrays import Features
from fedshift.support.spelling import key, listed, shown

# Rare categories are never part of a run, so a few unknown ones are no news.
UNKNOWN_SHARE_WORTH_A_WARNING = 0.1
MOST_NAMED = 5
ABSURD = 100  # deviations, which a single number is not away by chance
DWARFED = 50
ANOTHER_UNIT = "Look for another unit, sign or decimal mark, or a code that stands for a blank."


class Finding(NamedTuple):
    code: DataCode
    message: str  # it may name columns, but holds no cell, count or statistic
    detail: str = ""  # which stays at a real site

    def __str__(self) -> str:
        return f"{self.message} {self.detail}".strip()


class _Spread(NamedTuple):
    mean: float
    deviation: float
    rows: int = 0

    @classmethod
    def of(cls, numbers: Features) -> "_Spread":
        return cls(float(numbers.mean(dtype=float)), float(numbers.std(dtype=float)), len(numbers))

    @property
    def size(self) -> float:
        return hypot(self.mean, self.deviation)

    @property
    def is_of_flags(self) -> bool:
        """Whether it has the variance of zeros and ones with this mean."""
        return isclose(self.deviation**2, self.mean * (1 - self.mean), rel_tol=1e-5)

    def __str__(self) -> str:
        return f"{self.mean:.4g} ± {self.deviation:.3g}"


def in_files(train: Rows, test: Rows) -> Iterator[Finding]:
    """About whole files, which several sites may share. These need no schema."""
    tables = [rows.pool for rows in (train, test) if isinstance(rows.pool, FeatureTable)]
    details, spelt = [], set[str]()
    for table in dict.fromkeys(tables):
        blanks = dict(table.blank_labels)
        if table is test.pool:  # Test rows need no labels.
            blanks = {k: n for k, n in blanks.items() if k} if test.classes else {}
        if blanks:
            said = [f"{shown(k) if k else 'nothing'} in {n:,}" for k, n in blanks.items()]
            details.append(f"{table.path} has {', '.join(said)} of its {len(table.lines):,} rows.")
            spelt |= blanks.keys() - {""}
    if details:
        cure = f"If that is a class, add --keep-label {shlex.quote(min(spelt))}." if spelt else ""
        message = "Rows with a blank label neither train nor count in the scores."
        yield Finding("blank-labels", message, " ".join([*details, cure]))
    if guesses := dict.fromkeys(guess for table in tables for guess in table.guesses):
        yield Finding("guessed-columns", " ".join(guesses))


def in_training_rows(rows: Rows, told: Rows, schema: Schema) -> Iterator[Finding]:
    """`told` are those of `rows` that the schema's means and scales include."""
    if not isinstance(table := rows.pool, FeatureTable) or not len(rows):
        return
    plain = [c for c in schema.columns if c.categories and table.column(c.name).kind == "numbers"]
    for finding in _unknown_categories(rows, plain, "training"):
        cure = "Name the column with --categorical at every site."
        yield finding._replace(message=f"{finding.message} {cure}")
    far, small = {}, {}
    for encoding in _of_numbers(schema):
        numbers = _ordinary(told, encoding)
        if not len(numbers):
            continue
        own = _Spread.of(numbers)
        if (others := _without(own, encoding)) and _far_apart(numbers, others):
            far[encoding.name] = f"{own} here, and {others} elsewhere"
        elif _dwarfed(numbers, encoding):
            small[encoding.name] = f"{own} here, and {_pooled(encoding)} over all sites"
    yield from _other_scale("other-scale", far, "than at the other sites")
    yield from _other_scale("small-scale", small, "than at some other site")
    yield from _extremes(rows, schema, far, "training")


def in_new_rows(rows: Rows, schema: Schema, own: Rows | None = None) -> Iterator[Finding]:
    """Test rows, or rows to predict. `own` are the training rows of the same site, if any."""
    yield from _unknown_labels(rows, schema)
    if not isinstance(rows.pool, FeatureTable) or not len(rows):
        return
    which = "new" if own is None else "test"
    yield from _unknown_categories(rows, [c for c in schema.columns if c.categories], which)
    far = {}
    for encoding in _of_numbers(schema):
        numbers, before = _ordinary(rows, encoding), [_pooled(encoding)]
        if own is not None and len(earlier := _ordinary(own, encoding)) >= FEWEST_ROWS_FOR_MOMENTS:
            before = [_Spread.of(earlier), *before][: 2 - (len(numbers) >= FEWEST_ROWS_FOR_MOMENTS)]
        if len(numbers) and all(_far_apart(numbers, each, trusted=True) for each in before):
            far[encoding.name] = f"{_Spread.of(numbers)}, against {before[0]}"
    yield from _other_scale("other-scale", far, f"in the {which} rows than in training")
    yield from _extremes(rows, schema, far, which)
    yield from _gone_blank(rows, schema, own, which)
    if own is None:
        yield from _empty_rows(rows, schema)


def _unknown_labels(rows: Rows, schema: Schema) -> Iterator[Finding]:
    labels = rows.labels
    counts = np.bincount(labels[labels != UNLABELLED], minlength=len(rows.classes))
    positions = np.array(class_positions(rows.classes, schema.classes))
    unknown = [
        at for at in np.argsort(-counts) if counts[at] and positions[at] == len(schema.classes)
    ]
    if unknown:
        said = [
            f"{shown(rows.classes[at])} in {counts[at]:,} row{'s' * bool(counts[at] > 1)}"
            + _near_miss(rows.classes[at], schema.classes)
            for at in unknown[:MOST_NAMED]
        ]
        more = f", and {len(unknown) - len(said):,} more" * (len(unknown) > len(said))
        yield Finding(
            "unknown-labels",
            "Some test rows have a label that no training row has. They count as wrong in the "
            "accuracy, and are left out of the true mix.",
            f"They are {', '.join(said)}{more}. The classes are {listed(schema.classes)}.",
        )


def _near_miss(name: str, known: Sequence[str]) -> str:
    keys = {key(each): each for each in known}
    begun = [each for each in keys if each.startswith(key(name)) or key(name).startswith(each)]
    near = difflib.get_close_matches(key(name), keys, n=1) or (begun if len(begun) == 1 else [])
    return f" (did you mean {shown(keys[near[0]])}?)" if near and not name.isdecimal() else ""


def _unknown_categories(
    rows: Rows, encodings: Sequence[ColumnEncoding], which: str
) -> Iterator[Finding]:
    table = _table(rows)
    found = {}
    for encoding in encodings:
        column, picked = table.column(encoding.name), rows.picked
        unknown = ~_blank(rows, encoding) & (
            category_positions(column, picked, encoding.categories) < 0
        )
        if unknown.mean() >= UNKNOWN_SHARE_WORTH_A_WARNING:
            found[column.name] = (
                f"In column {shown(column.name)}, {unknown.mean():.0%} of the rows have a category "
                f"that the run does not know, first at {_place(rows, unknown)}. It knows "
                f"{listed(encoding.categories, 4)}."
            )
    if found:
        message = f"The model cannot use many of the {which} rows' cells in {listed(found)}."
        yield Finding("unknown-categories", message, " ".join(list(found.values())[:MOST_NAMED]))


def _extremes(rows: Rows, schema: Schema, named: dict[str, str], which: str) -> Iterator[Finding]:
    """In columns that are not `named` for their scale already."""
    table = _table(rows)
    found = {}
    for encoding in (each for each in _of_numbers(schema) if each.name not in named):
        numbers = table.column(encoding.name).numbers_at(rows.picked)
        away = np.abs(numbers.astype(float) - encoding.mean) / encoding.scale
        far, filled = away > FURTHEST, ~np.isnan(numbers)
        if far.any():
            evident = extreme(numbers[filled])
            if which != "training":  # A few rows show no gap.
                evident |= np.isin(numbers[filled], NINES) | (away[filled] > ABSURD)
            far[filled] &= evident
        if far.any():
            found[encoding.name] = (
                f"{numbers[far][0]:.7g} at {_place(rows, far)}"
                + f", and {far.sum() - 1:,} more" * bool(far.sum() > 1)
            )
    if found:
        yield Finding(
            "extreme-values",
            f"Some {which} rows have a number far beyond all others in {listed(found)}. It is "
            f"capped at {FURTHEST} deviations, and does not set the scale. If it is a slip or "
            "stands for a blank, delete it.",
            _by_column(found, lambda name, text: f"{name} has {text}."),
        )


def _gone_blank(rows: Rows, schema: Schema, own: Rows | None, which: str) -> Iterator[Finding]:
    """Columns that are mostly blank, and that no training row, or few of the site's, left blank."""
    found = {}
    for encoding in schema.columns if len(rows) >= FEWEST_ROWS_FOR_MOMENTS else ():
        if (share := _blank(rows, encoding).mean()) > 0.5 and (
            not encoding.marks_blanks or (own and _blank(own, encoding).mean() < share - 0.5)
        ):
            found[encoding.name] = f"{share:.0%}"
    if found:
        yield Finding(
            "blank-columns",
            f"Most {which} rows have nothing in {listed(found)}, unlike the training rows. Fill "
            "it in or, if new rows never have it, train with --ignore.",
            _by_column(found, lambda name, text: f"{name} is blank in {text}."),
        )


def _blank(rows: Rows, encoding: ColumnEncoding) -> np.ndarray:
    return blank_cells(_table(rows).column(encoding.name), rows.picked, encoding)


def _empty_rows(rows: Rows, schema: Schema) -> Iterator[Finding]:
    table = _table(rows)
    empty = np.arange(len(rows))
    for encoding in schema.columns:
        column, picked = table.column(encoding.name), rows.picked[empty]
        if encoding.categories:
            empty = empty[category_positions(column, picked, encoding.categories) < 0]
        else:
            empty = empty[np.isnan(column.numbers_at(picked))]
    if len(empty):
        more = f", nor in {len(empty) - 1:,} more" * (len(empty) > 1)
        yield Finding(
            "empty-rows",
            "Rows that say nothing are predicted too. Delete any that hold units or notes.",
            f"No cell is of use in {table.path}, row {table.lines[rows.picked[empty[0]]]}{more}.",
        )


def _other_scale(code: DataCode, found: dict[str, str], than: str) -> Iterator[Finding]:
    if found:
        message = f"The numbers in {listed(found)} are on another scale {than}. {ANOTHER_UNIT}"
        yield Finding(code, message, _by_column(found, lambda name, text: f"{name} is {text}."))


def _far_apart(numbers: Features, others: _Spread, trusted: bool = False) -> bool:
    """Unless `others` are `trusted`, some of them may be the ones in another unit."""
    own = _Spread.of(numbers)
    if not others.deviation or (0 <= others.mean <= 1 and np.isin(numbers, (0, 1)).all()):
        return False
    away = abs(own.mean - others.mean) / others.deviation
    if own.rows < FEWEST_ROWS_FOR_MOMENTS:
        return away > ABSURD
    if others.is_of_flags and len(np.unique(numbers)) == 2:  # 1 and 2, where others have 0 and 1
        return True
    if own.mean * others.mean < 0 and away > FURTHEST / 2 and abs(own.mean) > 2 * own.deviation:
        return True  # as where one site gives depths as negative heights
    twofold = not 0.5 < own.size / others.size < 2
    # Two units among the others would make their deviation exceed their mean.
    one_unit = (trusted and own.deviation > 0) or others.deviation < 0.95 * abs(others.mean)
    smaller = 10 * own.size < abs(others.mean) or DWARFED * own.size < others.size
    return (away > 2.5 and twofold) or own.deviation > 10 * others.deviation or smaller & one_unit


def _dwarfed(numbers: Features, encoding: ColumnEncoding) -> bool:
    return DWARFED * _Spread.of(numbers).size < encoding.scale and len(np.unique(numbers)) >= 10


def _without(own: _Spread, encoding: ColumnEncoding) -> _Spread | None:
    """The other sites' numbers, or all if this site's cannot have been among them."""
    whole, rest = _pooled(encoding), encoding.count - own.rows
    if not encoding.count or rest < 0:
        return whole
    if rest < FEWEST_ROWS_FOR_MOMENTS:
        return None
    mean = (whole.rows * whole.mean - own.rows * own.mean) / rest
    between = own.rows * (own.mean - whole.mean) ** 2 + rest * (mean - whole.mean) ** 2
    total = whole.rows * whole.deviation**2
    within = total - between - own.rows * own.deviation**2
    if within < -1e-6 * total:
        return whole
    return _Spread(mean, sqrt(max(within, 1e-14 * total) / rest), rest)


def _pooled(encoding: ColumnEncoding) -> _Spread:
    return _Spread(encoding.mean, encoding.scale, encoding.count)


def _of_numbers(schema: Schema) -> list[ColumnEncoding]:
    return [encoding for encoding in schema.columns if not encoding.categories]


def _ordinary(rows: Rows, encoding: ColumnEncoding) -> Features:
    if not len(rows):
        return np.zeros(0, np.float32)
    numbers = filled_numbers(_table(rows).column(encoding.name), rows.picked)
    ordinary: Features = numbers[~extreme(numbers)]
    return ordinary


def _place(rows: Rows, marked: np.ndarray) -> str:
    return f"{_table(rows).path}, row {_table(rows).lines[rows.picked[marked.argmax()]]}"


def _table(rows: Rows) -> FeatureTable:
    assert isinstance(rows.pool, FeatureTable)
    return rows.pool


def _by_column(found: dict[str, str], say: Callable[[str, str], str]) -> str:
    return " ".join(say(shown(name), text) for name, text in list(found.items())[:MOST_NAMED])
