"""Parquet files, and Arrow's other types as numbers or text."""

import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fedshift.data.memory import Source
from fedshift.data.tables.files.containers import table_of
from fedshift.data.tables.files.delimited import check_width
from fedshift.errors import InputError
from fedshift.support.spelling import shown

CELLS_AT_A_TIME = 2**21
PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
LISTS = (pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list)


def read_parquet(path: Path) -> pa.Table:
    import pyarrow.parquet

    pa.array(pd.array([], "period[D]"))  # teaches Arrow the type, whose cells would be mere counts
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**16, pre_buffer=False) as file:
            check_width(path, width := len(file.schema_arrow))
            batches = file.iter_batches(CELLS_AT_A_TIME // max(width, 1), use_threads=False)
            table = table_of(file.schema_arrow, batches)
    except pa.ArrowException:
        raise InputError(f"{path} is cut off, damaged or not Parquet. Save it again.") from None
    # pandas saves its unnamed index under such a name.
    header = ["" if name.startswith("__index_level_") else name for name in table.column_names]
    return table.rename_columns(header)


def plain(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Durations as seconds, periods as their first and last days, and UUIDs as they are written."""
    kind = cells.type
    if isinstance(kind, pa.BaseExtensionType):
        stored = pa.chunked_array([chunk.storage for chunk in cells.chunks], kind.storage_type)
        if kind.extension_name == "pandas.period":
            return pa.chunked_array([_periods(cells.to_pandas())])
        return cells if kind.extension_name.startswith("pandas.") else plain(stored)
    if pa.types.is_dictionary(kind) and pa.types.is_duration(kind.value_type):
        return plain(cells.cast(kind.value_type))
    if pa.types.is_duration(kind):
        ticks = cells.cast(pa.int64()).cast(pa.float64(), safe=False)
        return pc.divide(ticks, float(PER_SECOND[kind.unit]))
    if kind == pa.binary(16):
        texts = [cell and str(uuid.UUID(bytes=cell)) for cell in cells.to_pylist()]
        return pa.chunked_array([pa.array(texts, pa.string())])
    return cells.cast(pa.float32()) if kind == pa.float16() else cells


def _periods(cells: pd.Series) -> pa.Array:
    first, last = cells.dt.start_time, cells.dt.end_time
    if not (last - first).dt.days.any():
        return pa.array(first)
    return pa.array(first.dt.strftime("%Y-%m-%d to ") + last.dt.strftime("%Y-%m-%d"))


def holds_vectors(cells: pa.ChunkedArray) -> bool:
    if not any(is_list(cells.type) for is_list in LISTS):
        return False
    inner = cells.type.value_type
    return any(test(inner) for test in (pa.types.is_floating, pa.types.is_integer))


def vectors(path: Source, name: str, cells: pa.ChunkedArray, lines: np.ndarray) -> np.ndarray:
    """A column of lists as rows × length, with NaN for a row without one."""
    lengths = pc.list_value_length(cells).fill_null(0).to_numpy()
    length = int(np.bincount(lengths[lengths > 0], minlength=1).argmax())
    for row in np.flatnonzero((lengths != length) & (lengths > 0))[:1]:
        raise InputError(
            f"{path}, row {lines[row]}: column {shown(name)} has a list of {lengths[row]:,} "
            f"numbers, and in most rows of {length:,}. Make them equally long, or add it to "
            "--ignore."
        )
    check_width(path, length)
    values = np.full((len(cells), length), np.nan, np.float32, order="F")
    if length:
        flat = pc.list_flatten(cells).cast(pa.float32(), safe=False)
        values[lengths > 0] = flat.to_numpy().reshape(-1, length)
    for row in np.flatnonzero(np.isinf(values).any(axis=1))[:1]:
        raise InputError(
            f"{path}, row {lines[row]}: a number in column {shown(name)} is too large. Correct it."
        )
    return values
