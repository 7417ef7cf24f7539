"""Numbers as spreadsheets write them: 1.5, 1,5, 1 234,5, $1,234.50 and 15%."""

import contextlib
import re
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedshift.support.arrays import Floats

OTHER_MARK = {".": ",", ",": "."}
SPACES = " \u00a0\u2009\u202f"
CURRENCIES = "$€£¥₹₩₽₺₪"
# Below zero, as (1.50) or 1.50-. Without such a sign of amounts, (1) and 2- may be grades.
_AMOUNT = rf"[{CURRENCIES}]?\d[\d.,]*[.,]\d+|[{CURRENCIES}]\d+"
LEDGER_AMOUNT = rf"^(\(({_AMOUNT})\)|({_AMOUNT})-)$"


def _grammar(mark: str) -> str:
    grouped = rf"[1-9]\d{{0,2}}([{OTHER_MARK[mark]}'’{SPACES}]\d{{3}})+"
    if mark == ".":
        grouped += r"|[1-9]\d?(,\d\d)+,\d{3}"  # lakhs and crores
    digits = rf"(({grouped}|\d+)([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?"
    unit = f"[{SPACES}]?[{CURRENCIES}%]"
    currency = f"[{CURRENCIES}][{SPACES}]?"
    return rf"^([-+−–]?({currency})?|{currency}[-−]){digits}({unit})?$"


GRAMMARS = {mark: _grammar(mark) for mark in OTHER_MARK}
PATTERNS = {mark: re.compile(grammar) for mark, grammar in GRAMMARS.items()}


def marks_that_fit(cell: str) -> set[str]:
    """The decimal marks under which `cell` is a number."""
    return {mark for mark, pattern in PATTERNS.items() if pattern.match(cell)}


def evident_mark(cells: Iterable[str]) -> str | None:
    """The decimal mark, if some cells can be read with it alone and none with the other alone."""
    evident = {fits.pop() for fits in map(marks_that_fit, cells) if len(fits) == 1}
    return evident.pop() if len(evident) == 1 else None


def read_numbers(cells: pa.Array, mark: str | None) -> tuple[Floats, int | None]:
    """Text as numbers, with NaN for all else; and the position of a cell that could be two numbers.

    `mark` is the file's decimal mark. It settles 1,234 where the column's own cells do not.
    """
    if mark == "." or not pc.any(pc.match_substring(cells, ".")).as_py():
        plain = pc.replace_substring(cells, ",", ".") if mark == "," else cells
        with contextlib.suppress(pa.ArrowInvalid):
            plain[:100].cast(pa.float64())  # A cast that fails is slow, so words fail here.
            return as_floats(plain), None
    coded = cells.dictionary_encode()
    point, comma = (np.append(values, np.nan) for values in read_both_ways(coded.dictionary))
    codes = coded.indices.fill_null(-1).to_numpy()
    mark = column_mark(point, comma) or mark
    unsure = (np.abs(point - comma) > 0)[codes]
    if mark is None and unsure.any():
        return point[codes], int(unsure.argmax())
    usual, other = (comma, point) if mark == "," else (point, comma)
    return np.where(np.isnan(usual), other, usual)[codes], None


def plain_numbers(cells: pa.ChunkedArray) -> Floats | None:
    """The quick way, for a column in which each cell is empty or as a program writes numbers."""
    try:
        for part in (cells[:100], cells):  # A cast that fails is slow, so words fail early.
            filled = pc.binary_length(part).to_numpy() > 0
            numbers = part.filter(filled).cast(pa.float64()).to_numpy()
    except pa.ArrowInvalid:
        return None
    values = np.full(len(cells), np.nan)
    values[filled] = numbers
    return values if np.isfinite(numbers).all() else None


def read_both_ways(cells: pa.Array) -> tuple[Floats, Floats]:
    """With a decimal point, and with a decimal comma. A cell that is then no number is NaN."""
    if pc.any(pc.match_substring_regex(cells, LEDGER_AMOUNT)).as_py():
        cells = pc.replace_substring_regex(cells, r"^\((.*)\)$|^(.*\d)-$", r"-\1\2")
    return _read_with(cells, "."), _read_with(cells, ",")


def column_mark(point: Floats, comma: Floats) -> str | None:
    """As `evident_mark`, from the two readings of a column."""
    only_point = (np.isnan(comma) > np.isnan(point)).any()
    only_comma = (np.isnan(point) > np.isnan(comma)).any()
    return None if only_point == only_comma else "." if only_point else ","


def as_floats(cells: pa.Array) -> Floats:
    values = cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    return np.where(np.isfinite(values), values, np.nan)


def _read_with(cells: pa.Array, mark: str) -> Floats:
    plain = pc.if_else(pc.match_substring_regex(cells, GRAMMARS[mark]), cells, None)
    plain = pc.replace_substring(pc.replace_substring(plain, "−", "-"), "–", "-")
    plain = pc.replace_substring_regex(plain, f"[^-+0-9eE{mark}]", "")
    values = as_floats(pc.replace_substring(plain, ",", "."))
    return np.where(pc.ends_with(cells, "%").to_numpy(zero_copy_only=False), values / 100, values)
