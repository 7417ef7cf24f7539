"""From DataFrames, arrays and torch Datasets to the tables and arrays that files would give."""

import sys
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray
from scipy import sparse

from fedshift.data.limits import check_size
from fedshift.data.memory import InMemory
from fedshift.errors import InputError
from fedshift.support.spelling import key, listed, shown

PARTS = ("train", "test")
KERAS_NAMES = ("x_train", "y_train", "x_test", "y_test")
ROWS = "a DataFrame, (x, y), x alone or a torch Dataset"


@dataclass
class Converter:
    """A DataFrame's index is no feature. A level of it becomes a column only if it is `named`."""

    named: Collection[str | None] = ()
    label: str | None = None  # afterwards, also the column that a DataFrame's separate y went to

    def dataset(self, data: object, place: str = "dataset") -> InMemory:
        if isinstance(data, tuple | list) and len(data) == 4:
            data = dict(zip(KERAS_NAMES, data, strict=True))
        if isinstance(data, Mapping):
            by_key = {key(str(name)): data[name] for name in data}
            # Sites may be called x and y, too.
            y = by_key.get("y") if "x" in by_key else None
            if "x_train" in by_key or (hasattr(y, "shape") and not isinstance(y, pd.DataFrame)):
                return self._archive({str(name): data[name] for name in data}, place)
        if _holds_parts(data):
            return self._site(data, "dataset", place)
        if isinstance(data, Mapping):
            return self._sites(data, place)
        rows = self.rows(data, "dataset", place)
        if rows.arrays is not None and "y" not in rows.arrays:
            raise InputError(f"{place} has no labels. Give (x, y), or a DataFrame and label=.")
        return rows

    def rows(self, data: Any, stem: str, place: str) -> InMemory:
        if _is_dataset(data):
            data = _stacked(data, place)
        x, y = data if _is_pair(data) else (data, None)
        if isinstance(x, pd.DataFrame):
            return InMemory(stem, place, table=self._table(x, y, place))
        arrays = {"x": _features(x, place)} | ({} if y is None else {"y": _labels(y, place)})
        return InMemory(stem, place, arrays=arrays)

    def _archive(self, arrays: dict[str, Any], place: str) -> InMemory:
        """Arrays by the names that they have in an .npz file."""
        get = {key(name): array for name, array in arrays.items()}.get
        if isinstance(get("x"), pd.DataFrame):
            return self.rows((get("x"), get("y")), "dataset", place)
        if isinstance(get("x_train"), pd.DataFrame):
            pairs = [(get(f"x_{part}"), get(f"y_{part}")) for part in PARTS]
            return self._site(pairs, "dataset", place)
        converted = {}
        for name, array in arrays.items():
            if array is not None:
                convert = _features if key(name).partition("_")[0] == "x" else _labels
                converted[name] = convert(array, f"{name} in {place}")
        return InMemory("dataset", place, arrays=converted)

    def _sites(self, sites: Mapping[Any, Any], place: str) -> InMemory:
        if not sites:
            raise InputError(f"{place} is empty. Give each site's name with its (train, test).")
        parts: dict[str, InMemory] = {}
        for given, data in sites.items():
            name = str(given)
            if key(name) in ("", *PARTS, *parts):
                raise InputError(
                    f"{place} cannot have a site called {shown(name)}. Give each site a name of "
                    "its own, other than train and test."
                )
            parts[key(name)] = self._site(data, name, f"{place}[{given!r}]")
        return InMemory("dataset", place, parts=tuple(parts.values()))

    def _site(self, data: Any, name: str, place: str) -> InMemory:
        if isinstance(data, pd.DataFrame):  # for time= to split
            return InMemory(name, place, parts=(self.rows(data, "train", place),))
        if not _holds_parts(data):
            found = f"has the keys {listed(map(str, data))}" if isinstance(data, Mapping) else None
            raise InputError(
                f"{place} {found or 'is not (train, test)'}. A site needs its train and test rows, "
                f"each {ROWS}."
            )
        given = data.items() if isinstance(data, Mapping) else enumerate(data)
        parts = {}
        for at, rows in given:
            if rows is not None:
                stem = PARTS[at] if isinstance(at, int) else key(at)
                parts[stem] = self.rows(rows, stem, f"{place}[{at!r}]")
        if "test" not in parts:
            raise InputError(f"{place} has no test rows. They need no labels, but give some.")
        return InMemory(name, place, parts=tuple(parts.values()))

    def _table(self, frame: pd.DataFrame, y: object, place: str) -> pa.Table:
        columns = [(str(name), cells) for name, cells in frame.items()]
        present = {key(name) for name, _ in columns}
        wanted = {key(name) for name in self.named if isinstance(name, str)} - present
        for level, name in enumerate(frame.index.names):
            if name is not None and key(str(name)) in wanted:
                columns.append((str(name), frame.index.get_level_values(level).to_series()))
        if y is not None:
            self.label = self.label or "label"
            labels = _labels(y, place)
            if labels.shape not in ((len(frame),), (len(frame), 1)):
                raise InputError(
                    f"{place}: x has {len(frame):,} rows and y has shape {labels.shape}. "
                    "Give one label for each row."
                )
            if key(self.label) in present:
                raise InputError(
                    f"{place}: x has a column {shown(self.label)} beside the labels in y. Drop "
                    "it, or give the DataFrame alone."
                )
            columns.append((self.label, pd.Series(labels.ravel())))
        return pa.table([_column(cells) for _, cells in columns], [name for name, _ in columns])


def _is_torch(data: object, kind: str) -> bool:
    """Whoever has such an object has imported PyTorch."""
    module, _, name = kind.rpartition(".")
    return module in sys.modules and isinstance(data, getattr(sys.modules[module], name))


def _is_dataset(data: object) -> bool:
    return _is_torch(data, "torch.utils.data.Dataset")


def _is_pair(data: Any) -> bool:
    """Whether it is (x, y), and not a list of two rows."""
    two = isinstance(data, tuple | list) and len(data) == 2
    return two and (isinstance(data, tuple) or len(getattr(data[0], "shape", ())) > 1)


def _holds_parts(data: Any) -> bool:
    """Whether it is (train, test), and not (x, y) or a mapping of sites."""
    if isinstance(data, Mapping):
        return bool(data) and all(key(str(name)) in PARTS for name in data)
    if not (isinstance(data, tuple | list) and len(data) == 2):
        return False
    train, test = data
    if any(part is None or _is_pair(part) or _is_dataset(part) for part in data):
        return test is not None or not hasattr(train, "shape")
    tables = isinstance(train, pd.DataFrame) and isinstance(test, pd.DataFrame)
    return tables and (test.shape[1] > 1 or test.columns.isin(train.columns).any())


def _column(cells: pd.Series) -> pa.Array:
    if isinstance(cells.dtype, pd.PeriodDtype):
        return pa.array(cells)
    try:
        column = pa.array(cells, from_pandas=True)
        if not isinstance(getattr(column.type, "value_type", column.type), pa.ExtensionType):
            return column.cast(pa.float32()) if column.type == pa.float16() else column
    except (pa.ArrowException, TypeError, OverflowError):
        pass
    # Numbers mixed with words, intervals and the like are read as a CSV file would hold them.
    return pa.array(cells.astype(object).astype("string"), from_pandas=True)


def _array(data: Any, place: str) -> NDArray[Any]:
    if _is_torch(data, "torch.Tensor"):
        data = data.detach().cpu()
        return np.asarray(data.float() if data.is_floating_point() else data)
    try:
        return np.asarray(data.toarray() if sparse.issparse(data) else data)
    except ValueError:
        raise InputError(f"{place} has rows of different shapes. Give all the same.") from None


def _features(x: object, place: str) -> NDArray[Any]:
    if not (array := _array(x, place)).ndim:
        raise InputError(f"{place} cannot be of type {type(x).__name__}. Give {ROWS}.")
    return array


def _labels(y: object, place: str) -> NDArray[Any]:
    array = _array(y, place)
    return np.where(pd.isna(array), "", array).astype(str) if array.dtype == object else array


def _stacked(dataset: Any, place: str) -> tuple[NDArray[Any], NDArray[Any] | None]:
    """Each item is read once, so a random transform is drawn once."""
    length = len(dataset) if hasattr(dataset, "__len__") else 0
    # Iterating by index would run past the length of a Dataset that never raises IndexError.
    by_index = hasattr(dataset, "__len__") and not isinstance(dataset, Iterable)
    rows, labels, size = [], [], 0
    for item in map(dataset.__getitem__, range(length)) if by_index else dataset:
        fields = item if isinstance(item, tuple | list) else [item]
        if isinstance(item, Mapping) or len(fields) not in (1, 2):
            raise InputError(f"Each item of {place} must be (x, y), or x alone.")
        rows.append(_array(fields[0], place))
        labels += [_array(label, place) for label in fields[1:]]
        size += rows[-1].nbytes
        check_size(max(size, rows[0].nbytes * length), place)
    return _array(rows, place), _array(labels, place) if labels else None
