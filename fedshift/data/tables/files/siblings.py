"""One reading of 1,234 for a site's training file and its test file."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedshift.data.tables.files.containers import any_holds
from fedshift.data.tables.files.numbers import column_mark, read_both_ways
from fedshift.data.tables.files.reading import RawTable


class _Use(NamedTuple):
    """How one file writes one column."""

    mark: str | None  # the decimal mark that it would be read with
    assumed: bool  # neither the column nor the file shows that mark
    signs: set[str]  # the points and commas in its numbers
    open_signs: set[str]  # those in cells that could be two numbers, and that no other settles


def with_one_reading(first: RawTable, second: RawTable) -> tuple[RawTable, RawTable]:
    """A file takes its sibling's decimal mark where it shows none. Where they clash, none holds."""
    marks: tuple[dict[str, str | None], ...] = {}, {}
    for name in first.header:
        if (other := second.find(name)) is None:
            continue
        pairs = (first, name), (second, other)
        if not all(pa.types.is_string(raw.cells[column].type) for raw, column in pairs):
            continue
        chunks = first.cells[name].chunks + second.cells[other].chunks
        if first.decimal_mark == second.decimal_mark == "." and not any_holds(chunks, b","):
            continue
        uses = [_use(*pair) for pair in pairs]
        for own, sibling, (_, column), found in zip(uses, uses[::-1], pairs, marks, strict=True):
            if own.open_signs:
                found[column] = _settled(own, sibling, first.separator == second.separator)
    return replace(first, column_marks=marks[0]), replace(second, column_marks=marks[1])


def _settled(own: _Use, sibling: _Use, saved_alike: bool) -> str | None:
    if sibling.assumed or sibling.mark in (None, own.mark):
        return own.mark
    if own.open_signs & sibling.signs:
        return sibling.mark if own.assumed or own.mark is None else None
    return None if own.assumed and saved_alike else own.mark


def _use(raw: RawTable, column: str) -> _Use:
    cells = raw.text(column).unique().drop_null()
    point, comma = read_both_ways(cells)
    numbers, unsure = ~(np.isnan(point) & np.isnan(comma)), np.abs(point - comma) > 0
    signs, open_signs = (
        {sign for sign in ".," if _has(cells.filter(chosen), sign)} for chosen in (numbers, unsure)
    )
    if mark := column_mark(point, comma):
        return _Use(mark, False, signs, set())
    return _Use(raw.decimal_mark, raw.mark_is_assumed, signs, open_signs)


def _has(cells: pa.Array, sign: str) -> bool:
    return bool(pc.any(pc.match_substring(cells, sign)).as_py())
