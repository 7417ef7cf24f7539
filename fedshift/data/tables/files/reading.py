"""A table's file as named columns, with messages that name the file and the row."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedshift.data import spill
from fedshift.data.limits import check_size
from fedshift.data.memory import InMemory, Source
from fedshift.data.options import AS_GUESSED, Reading
from fedshift.data.tables.files.containers import ENGINES, sheet_as_csv
from fedshift.data.tables.files.delimited import check_width, find_dialect, in_utf8, read_cells
from fedshift.data.tables.files.headers import NO_HEADER
from fedshift.data.tables.files.numbers import (
    as_floats,
    marks_that_fit,
    plain_numbers,
    read_numbers,
)
from fedshift.data.tables.files.parquet import plain, read_parquet
from fedshift.errors import InputError
from fedshift.settings import suggestion
from fedshift.support.arrays import Floats, Ints
from fedshift.support.files import CannotWrite
from fedshift.support.spelling import key, listed, shown, tidy

BLANKS = ("", "?", "NA", "N/A", "#N/A", "<NA>", "NaN", "NULL")
BLANK_SPELLINGS = [spell(word) for word in BLANKS for spell in (str, str.lower, str.title)]
NOT_TABLES = (".json", ".pkl")
TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class RawTable:
    """The named columns and the rows that are not empty. Methods take names from `header`."""

    path: Source
    cells: dict[str, pa.ChunkedArray]  # as typed in a CSV file, and of any type from Parquet
    lines: Ints  # each row's number in the file, as a spreadsheet shows it
    decimal_mark: str | None = "."  # None if the file does not show which it is
    mark_is_assumed: bool = False
    separator: str = ""
    column_marks: Mapping[str, str | None] = field(default_factory=dict)  # in place of the file's
    windows_encoding: bool = False  # by a guess
    unnamed: tuple[int, ...] = ()  # columns that hold cells, by position from 1, after the first

    def __len__(self) -> int:
        return len(self.lines)

    @property
    def header(self) -> list[str]:
        return list(self.cells)

    def find(self, name: str) -> str | None:
        """The header's spelling of `name`, whatever its letter case and spaces."""
        return self._by_key.get(key(name))

    @cached_property
    def _by_key(self) -> dict[str, str]:
        return {key(column): column for column in self.cells}

    def require(self, name: str) -> str:
        if (column := self.find(name)) is None:
            numbers = [each for each in self.cells if marks_that_fit(each)]
            like_data = self.separator and 2 * len(numbers) >= len(self.cells)
            by_position = self.header == [str(n + 1) for n in range(len(self.cells))]
            raise InputError(
                f"{self.path} has no column {shown(name)}. Its header has {listed(self.cells, 20)}."
                + (f" {NO_HEADER}." if like_data and not by_position else "")
                + suggestion(name, self.header)
            )
        return column

    def where(self, row: int) -> str:
        return f"{self.path}, row {self.lines[row]}"

    def part(self, column: str, rows: slice) -> "RawTable":
        return replace(self, cells={column: self.cells[column][rows]}, lines=self.lines[rows])

    def typed(self, column: str) -> pa.Array:
        """A column's cells as text, unchanged."""
        try:
            return self.cells[column].cast(pa.large_string()).combine_chunks().fill_null("")
        except pa.ArrowException:
            raise InputError(
                f"{self.path}: column {shown(column)} holds {self.cells[column].type}, not numbers "
                "or text. Remove it, or add it to --ignore."
            ) from None

    def text(self, column: str) -> pa.Array:
        """A column's cells without the spaces around them, and null for a blank such as NA."""
        cells = pc.utf8_trim_whitespace(self.typed(column))
        return pc.if_else(pc.is_in(cells, pa.array(BLANK_SPELLINGS, cells.type)), None, cells)

    def numbers_and_words(self, column: str) -> tuple[Floats, pa.Array]:
        """A column's finite numbers, NaN elsewhere; and its other cells, null elsewhere."""
        cells = self.cells[column]
        numeric = pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type)
        if numeric and not pc.any(pc.is_inf(cells)).as_py():
            return as_floats(cells.combine_chunks()), pa.nulls(len(self), pa.large_string())
        mark = self.column_marks.get(column, self.decimal_mark)
        if mark == "." and self.separator and (values := plain_numbers(cells)) is not None:
            return values, pa.nulls(len(self), pa.large_string())
        text = self.text(column)
        values, unsure = read_numbers(text, mark)
        if unsure is not None:
            why = ", and the site's two files do not agree" * (column in self.column_marks)
            raise InputError(
                f"{self.where(unsure)}: {shown(text[unsure].as_py())} in column {shown(column)} "
                f"may have a decimal mark or a thousands separator{why}. Save the numbers with a "
                "decimal point and no thousands separators."
            )
        return values, pc.if_else(np.isnan(values), text, None)

    def numbers(self, column: str) -> Floats:
        """A column of finite numbers, with NaN for a blank. Any other cell is an InputError."""
        values, words = self.numbers_and_words(column)
        if words.null_count < len(words):
            row = pc.index(words.is_valid(), True).as_py()
            raise InputError(
                f"{self.where(row)}: {shown(words[row].as_py())} in column {shown(column)} is not "
                "a number. Correct it."
            )
        return values


def read_table(
    path: Source,
    reading: Reading = AS_GUESSED,
    label: str | None = None,
    wanted: Iterable[str | None] = (),
) -> RawTable:
    """The table in `path`, which has at least one row.

    `label` and the other `wanted` names help to find the header, and a workbook's sheet.
    """
    names = [name for name in (label, *wanted) if name]
    return spill.spilled(_respelt(_read(path, reading, label, names), names))


def _respelt(raw: RawTable, wanted: list[str]) -> RawTable:
    """Hindfoot Length becomes a wanted hindfoot_length, if neither could be another column."""
    taken = set(map(raw.find, wanted))
    lacking = {_letters(name): name for name in wanted if raw.find(name) is None}
    spare = {name: _letters(name) for name in raw.header if lacking and name not in taken}
    counts = Counter(spare.values())
    names = {name: lacking.get(each, name) for name, each in spare.items() if counts[each] == 1}
    return replace(raw, cells={names.get(name, name): each for name, each in raw.cells.items()})


def _letters(name: str) -> str:
    """A name without what R, SQL and their like put for its spaces and brackets."""
    return re.sub(r"(?<!\d) | (?!\d)", "", re.sub(r"[\s_.()\[\]/-]+", " ", key(name)))


def _read(path: Source, reading: Reading, label: str | None, names: list[str]) -> RawTable:
    if isinstance(path, InMemory):
        return _typed_table(path, path.table, first_row=0)  # as `iloc` numbers them
    suffix = path.suffix.lower()
    if suffix in NOT_TABLES:
        raise InputError(f"Cannot read {path}, a {path.suffix} file. Save it as CSV or Parquet.")
    try:
        check_size(path.stat().st_size, path)
        if suffix in (".parquet", ".pq") or ".parquet" in map(str.lower, path.suffixes[-2:]):
            return _typed_table(path, read_parquet(path), first_row=1)
        if suffix in ENGINES:
            return _delimited_table(path, sheet_as_csv(path, names), reading, label, names)
        text, guessed = in_utf8(path, reading.encoding)
        raw = _delimited_table(path, text, reading, label, names)
        return replace(raw, windows_encoding=guessed)
    except CannotWrite:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None


def _delimited_table(
    path: Path, text: spill.Bytes, reading: Reading, label: str | None, wanted: list[str]
) -> RawTable:
    dialect = find_dialect(path, text, reading, wanted, label)
    columns, lines = read_cells(path, text, dialect)
    cells = _named(path, dialect.header, columns)
    _refuse_a_total(path, columns, lines)
    unnamed = [
        position + 1
        for position, name in enumerate(dialect.header)
        if position and not name and pc.any(pc.not_equal(columns[position], "")).as_py()
    ]
    marks = dialect.decimal_mark, dialect.mark_is_assumed
    return RawTable(path, cells, lines, *marks, dialect.separator, unnamed=tuple(unnamed))


def _typed_table(source: Source, table: pa.Table | None, first_row: int) -> RawTable:
    if table is None or not table.num_columns or not table.num_rows:
        raise InputError(f"{source} is empty. It needs columns and rows.")
    check_width(source, table.num_columns)
    cells = _named(source, table.column_names, list(map(plain, table.columns)))
    return RawTable(source, cells, first_row + np.arange(table.num_rows))


def _refuse_a_total(path: Path, columns: list[pa.ChunkedArray], lines: Ints) -> None:
    """A last row that begins with Total, unless that is a value in other rows too."""
    for column in columns:
        cell = column[-1].as_py()
        if not cell.strip():
            continue
        if TOTAL.fullmatch(cell.strip()) and pc.index(column, cell).as_py() == len(column) - 1:
            raise InputError(
                f"{path}, row {lines[-1]} begins with {shown(cell)}, like a sum of the rows above. "
                "Delete it or, if it is data, move it up."
            )
        return


def _named(
    path: Source, header: list[str], columns: list[pa.ChunkedArray]
) -> dict[str, pa.ChunkedArray]:
    if not len(columns[0]):
        raise InputError(f"{path} is empty below its header. It needs at least one row.")
    seen: set[str] = set()
    for name in filter(key, header):
        if key(name) in seen:
            raise InputError(
                f"{path} has two columns called {shown(name)}. Give it a header in which each "
                "column has its own name."
            )
        seen.add(key(name))
    return {tidy(name): cells for name, cells in zip(header, columns, strict=True) if key(name)}
