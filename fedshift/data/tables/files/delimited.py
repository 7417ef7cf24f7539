"""Finding the separator and the header of a CSV file, and reading the cells below it."""

import codecs
import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import multimode

import charset_normalizer
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from fedshift.data import spill
from fedshift.data.limits import MOST_COLUMNS
from fedshift.data.memory import Source
from fedshift.data.options import Reading
from fedshift.data.spill import Bytes
from fedshift.data.tables.files import containers
from fedshift.data.tables.files.headers import NO_HEADER, Sample, header_line, is_data
from fedshift.data.tables.files.numbers import evident_mark, marks_that_fit
from fedshift.errors import InputError
from fedshift.support.arrays import Ints
from fedshift.support.spelling import key, listed

# The comma comes last, because it loses a tie: it is also a decimal mark.
SEPARATORS = "\t;|,"
NO_SEPARATOR = "\x1f"  # which no text holds
ENCODINGS = ["utf_8", "utf_16", "cp1252"]
PARSED_BYTES = 2**23  # at a time, and so the longest row
SAMPLE_ROWS = 200
SAMPLE_CHARACTERS = 2**19


@dataclass(frozen=True)
class Dialect:
    separator: str
    header_line: int  # without a header, the line above the first row
    header: list[str]
    decimal_mark: str | None
    mark_is_assumed: bool


def check_width(path: Source, columns: int) -> None:
    if columns > MOST_COLUMNS:
        raise InputError(
            f"{path} has more than the limit of {MOST_COLUMNS:,} columns. "
            "Remove some, or save the numbers as .npz."
        )


def in_utf8(path: Path, named: str | None) -> tuple[Bytes, bool]:
    """The text, and whether it was taken for Windows-1252."""
    encoding, spool = named or _encoding_of(path), spill.Spool(spill.MOST_OF_A_FILE)
    try:
        for text in codecs.iterdecode(containers.blocks_of(path), _with_byte_order(encoding, path)):
            spool.write(text.encode())
    except UnicodeError:
        raise _not_text(path, named) from None
    if b"\0" in (content := spool.content())[:SAMPLE_CHARACTERS]:
        raise _not_text(path, named)
    return content, encoding == "cp1252" and not named


def find_dialect(
    path: Path, text: Bytes, reading: Reading, wanted: Sequence[str], label: str | None
) -> Dialect:
    """The header is expected to have the names in `wanted`."""
    stream = io.TextIOWrapper(pa.BufferReader(text), "utf_8", newline="")
    start = stream.read(SAMPLE_CHARACTERS).lstrip("\ufeff")
    samples = {separator: _sample(start, separator) for separator in SEPARATORS}
    separator = max(SEPARATORS, key=lambda s: _regularity(samples[s]))
    sample = samples[separator]
    if reading.text and _lists_texts(sample, reading.text, wanted):
        separator, sample = NO_SEPARATOR, _sample(start, NO_SEPARATOR)
    if not sample:
        raise InputError(f"{path} is empty. It needs a header and rows below it.")
    if reading.header is False:
        width = _commonest_width(sample.values())
        line = next(number for number, row in sample.items() if len(row) == width) - 1
        header = [str(position + 1) for position in range(width)]
    else:
        header = sample[line := header_line(sample, wanted)]
    check_width(path, len(header))
    body = [row for number, row in sample.items() if number > line]
    if reading.header is None and label is not None and is_data(header, body, label):
        raise InputError(
            f"{path}, row {line} looks like data, not like a header: {listed(header)}. "
            f"{NO_HEADER}. If that is its header, add --header."
        )
    width = _commonest_width(body or [header])
    # A separator may end the header alone, or every row but the header.
    if not any(header[width:]) and not any(any(row[len(header) :]) for row in body):
        header = (header + [""] * width)[:width]
    cells = {cell for row in body for cell in row if "." in cell or "," in cell}
    mark = evident_mark(cells)
    # Without a sign of decimal commas, 1.234 is no thousand.
    hint_of_commas = separator == ";" or any("," in c and marks_that_fit(c) for c in cells)
    assumed = not (mark or hint_of_commas)
    return Dialect(separator, line, header, "." if assumed else mark, assumed)


def read_cells(path: Path, text: Bytes, dialect: Dialect) -> tuple[list[pa.ChunkedArray], Ints]:
    """The columns below the header as typed, without empty rows, and each row's number."""
    names = [str(position) for position in range(len(dialect.header))]
    skipped: list[int] = []
    ragged: list[pyarrow.csv.InvalidRow] = []
    filled = [np.zeros(0, bool)]

    def without_empty_rows(batch: pa.RecordBatch) -> pa.RecordBatch:
        filled.append(_filled_rows(batch))
        return batch if filled[-1].all() else batch.filter(filled[-1])

    def skip_if_empty(row: pyarrow.csv.InvalidRow) -> str:
        if row.number > dialect.header_line and row.text.strip(f'{dialect.separator} \t"\x1a'):
            ragged.append(row)
            return "error"
        skipped.append(row.number)
        return "skip"

    try:
        reader = pyarrow.csv.open_csv(
            pa.BufferReader(text),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=PARSED_BYTES),
            pyarrow.csv.ParseOptions(
                delimiter=dialect.separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=skip_if_empty,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
        table = containers.table_of(reader.schema, map(without_empty_rows, reader))
    except pa.ArrowInvalid:
        cause = "a quotation mark is never closed, or a row is longer than 8 MB"
        if ragged:
            usual = f"the header in row {dialect.header_line}" if dialect.header_line else "row 1"
            cause = (
                f"row {ragged[0].number} has {ragged[0].actual_columns} cells, and {usual} "
                f"has {len(names)}. Correct or delete that row; a cell "
                f"that holds {dialect.separator!r} needs quotation marks"
            )
        raise InputError(f"Cannot read {path}: {cause}.") from None
    kept = np.concatenate(filled)
    lines = np.delete(np.arange(len(kept) + len(skipped) + 1), [0, *skipped])[kept]
    columns = (column for batch in spill.releasing(table.to_batches()) for column in batch.columns)
    if containers.any_holds(columns, b"\r\n"):
        _check_quotes(path, text, dialect.separator)
    first = int(np.searchsorted(lines, dialect.header_line, side="right"))
    return table.slice(first).columns, lines[first:]


def _filled_rows(batch: pa.RecordBatch) -> NDArray[np.bool]:
    filled = np.zeros(len(batch), bool)
    for column in batch.columns:
        filled |= pc.binary_length(pc.utf8_trim_whitespace(column)).to_numpy() > 0
        if filled.all():
            break
    return filled


def _check_quotes(path: Path, text: Bytes, separator: str) -> None:
    """A cell that begins with a lone quotation mark would take in the rows up to the next one.

    The csv module would give up on a cell of over 128 KB, as those rows may well make.
    """
    inner = rf"[^{separator}\r\n]"  # any byte but a cell's border
    opening = rf'"(?:(?<!{inner}")|(?<=\xef\xbb\xbf"))'  # after a border, or a byte-order mark
    quoted = rf'{opening}[^"]*(?:""[^"]*)*(?:(?P<closed>" *(?!{inner}))|"?)'
    row = 1
    for found in re.finditer(rf"{quoted}|\r\n?|\n".encode(), text):
        if found[0].isspace():
            row += 1
        elif not found["closed"] and len(found[0].rstrip().splitlines()) > 1:
            raise InputError(
                f"{path}, row {row}: a quotation mark is not closed in its own cell. "
                "Close it, or save the table as Parquet."
            )


def _lists_texts(sample: Sample, column: str, wanted: Sequence[str]) -> bool:
    """Whether the file is that column alone, in which a comma is just a comma."""
    headers = [n for n, row in sample.items() if key(column) in map(key, row)]
    alone = bool(headers) and all(len(sample[number]) == 1 for number in headers)
    return alone and {key(name) for name in wanted} == {key(column)}


def _encoding_of(path: Path) -> str:
    """A table is no prose, so the library is to ask only whether the bytes decode."""
    content = next((block for block in containers.blocks_of(path) if not block.isascii()), b"")
    if len(content) == containers.BLOCK:  # it must end on a whole character, also in UTF-16
        content = content[: len(content.rstrip(bytes(range(128, 256)))) // 2 * 2]
    match = charset_normalizer.from_bytes(
        content,
        steps=1,
        chunk_size=1,
        threshold=100,
        cp_isolation=ENCODINGS,
        preemptive_behaviour=False,
    ).best()
    return match.encoding if match else "utf_8"


def _with_byte_order(encoding: str, path: Path) -> str:
    """A decoder that works in blocks assumes none."""
    if codecs.lookup(encoding).name != "utf-16":
        return encoding
    marks = codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE
    return encoding if next(containers.blocks_of(path), b"").startswith(marks) else "utf-16-le"


def _not_text(path: Path, encoding: str | None) -> InputError:
    return InputError(
        f"{path} is not text in {encoding or 'a known encoding'}, or has NUL bytes. Name its "
        "encoding with --encoding, or save it as CSV in UTF-8."
    )


def _sample(start: str, separator: str) -> Sample:
    reader = csv.reader(io.StringIO(start, newline=""), delimiter=separator)
    sample: Sample = {}
    try:
        for number, row in enumerate(islice(reader, SAMPLE_ROWS), 1):
            if any(cell.strip(f"{SEPARATORS} ") for cell in row):
                sample[number] = [cell.strip() for cell in row]
    except csv.Error:
        pass  # An overlong cell ends the sample.
    return sample


def _commonest_width(rows: Iterable[list[str]]) -> int:
    return max(multimode(map(len, rows)))


def _regularity(sample: Sample) -> int:
    """How many rows a separator cuts into the same number of cells."""
    return max(Counter(len(row) for row in sample.values() if len(row) > 1).values(), default=0)
