"""Compressed files and spreadsheets as the bytes of a CSV file, and batches as one table."""

import bz2
import csv
import gzip
import io
import lzma
import re
import warnings
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from fedshift.data import spill
from fedshift.data.limits import check_size
from fedshift.errors import InputError
from fedshift.support.spelling import is_hidden, key, listed

BLOCK = 2**24
ENGINES = {".xlsx": "openpyxl", ".xlsm": "openpyxl", ".xls": "xlrd", ".ods": "odfpy"}
HEADER_WITHIN = 20  # rows
PADDED = re.compile("00+")


def _only_member(path: Path) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        files = [name for name in archive.namelist() if not name.endswith("/")]
        files = [name for name in files if not any(map(is_hidden, name.split("/")))]
        if len(files) != 1:
            raise InputError(
                f"{path} holds {listed(files) or 'nothing'}, not one table. Unpack it."
            )
        return archive.open(files[0])


def _zstandard(path: Path) -> IO[bytes]:
    return io.BufferedReader(pa.input_stream(path, "zstd"))


UNPACKERS: dict[str, Any] = {
    ".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zip": _only_member, ".zst": _zstandard,
}  # fmt: skip


def blocks_of(path: Path) -> Iterator[bytes]:
    if (unpack := UNPACKERS.get(path.suffix.lower())) is None:
        with path.open("rb") as file:
            yield from iter(lambda: file.read(BLOCK), b"")
        return
    try:
        with unpack(path) as file:
            size = 0
            while block := file.read(BLOCK):
                check_size(size := size + len(block), path)
                yield block
    except (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile):
        raise _damaged(path) from None


def table_of(schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> pa.Table:
    """A large one is not held in memory."""
    spool = spill.Spool(spill.MOST_OF_A_FILE)
    with pa.ipc.new_stream(spool, schema) as writer:
        for batch in spill.releasing(batches):
            writer.write_batch(batch)
    stored = pa.ipc.open_stream(pa.py_buffer(spool.content()))
    return pa.Table.from_batches(spill.releasing(stored), schema)


def any_holds(arrays: Iterable[pa.StringArray], signs: bytes) -> bool:
    """The quick way: a search of the text's bytes, which may include rows that were sliced off."""
    contents = (bytes(array.buffers()[2] or b"") for array in arrays)
    return any(sign in content for content in contents for sign in signs)


def sheet_as_csv(path: Path, wanted: Collection[str]) -> bytes:
    """Of several sheets, the one whose first rows have the most of the names in `wanted`."""
    sheets = {name: rows for name, rows in _sheets(path).items() if any(map(any, rows))}
    found = {
        name: len({key(c) for row in rows[:HEADER_WITHIN] for c in row} & set(map(key, wanted)))
        for name, rows in sheets.items()
    }
    best = [name for name in sheets if found[name] == max(found.values())]
    if len(best) > 1:
        raise InputError(
            f"{path} has the sheets {listed(best)}, and any may be the table. Save it as a file "
            "of its own."
        )
    text = io.StringIO()
    csv.writer(text).writerows(sheets[best[0]] if best else [])
    return text.getvalue().encode()


def _sheets(path: Path) -> dict[str, list[list[str]]]:
    suffix = path.suffix.lower()
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                check_size(sum(entry.file_size for entry in archive.infolist()), path)
        with warnings.catch_warnings(action="ignore"):  # of styles and other things not read
            return _rows_by_sheet(path)
    except ImportError:
        raise InputError(
            f"Reading {path} needs {ENGINES[suffix]}. Run pip install {ENGINES[suffix]}, or save "
            "it as CSV."
        ) from None
    except InputError:
        raise
    except Exception:  # each engine has errors of its own
        raise _damaged(path) from None


def _rows_by_sheet(path: Path) -> dict[str, list[list[str]]]:
    import pandas as pd

    with pd.ExcelFile(path) as file:
        if file.engine == "openpyxl":  # pandas would drop the cells' formats and errors
            return {sheet.title: _as_shown(sheet) for sheet in file.book.worksheets}
        frames = file.parse(None, header=None, dtype=object, na_filter=False)
    return {
        str(name): [list(map(_as_text, row)) for row in frame.to_numpy()]
        for name, frame in frames.items()
    }


def _as_shown(sheet: Any) -> list[list[str]]:
    sheet.reset_dimensions()  # which some programs save wrongly
    rows = [list(map(_with_its_zeros, row)) for row in sheet.rows]
    for row in rows:
        while row and not row[-1]:
            row.pop()
    width = max(map(len, rows), default=0)
    return [row and row + [""] * (width - len(row)) for row in rows]


def _with_its_zeros(cell: Any) -> str:
    """A postcode is often the number 2116, shown as 02116."""
    if type(cell.value) is int and PADDED.fullmatch(cell.number_format):
        return str(cell.value).zfill(len(cell.number_format))
    return _as_text(cell.value)


def _as_text(cell: object) -> str:
    if isinstance(cell, timedelta):
        cell = cell.total_seconds()
    if isinstance(cell, float) and cell.is_integer():
        cell = int(cell)
    text = "" if cell is None else str(cell)
    # The number 1.234 must not pass for a thousand.
    return f"{text}0" if isinstance(cell, float) and text[-4:-3] == "." else text


def _damaged(path: Path) -> InputError:
    return InputError(
        f"{path} is cut off, damaged, locked or not a {path.suffix} file. Save it again."
    )
