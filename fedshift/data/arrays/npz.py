"""NumPy's files: one array, or rows as Keras's x_train, y_train, x_test and y_test, or x and y."""

import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from fedshift.data.arrays.values import Arrays
from fedshift.data.classes import labelled_rows, rows_by_site
from fedshift.data.limits import MOST_VALUES_IN_A_ROW, check_size
from fedshift.data.memory import InMemory, Source
from fedshift.data.options import AS_GUESSED, Reading
from fedshift.data.sites import UNLABELLED, Halves, Rows, whole
from fedshift.errors import InputError
from fedshift.support.arrays import Ints
from fedshift.support.spelling import listed, shown


def read_npz(
    path: Source, part: Literal["train", "test"], alone: bool = False, reading: Reading = AS_GUESSED
) -> Rows:
    """x_PART and y_PART; or x and y, if the file holds this part `alone`. y is optional."""
    suffixes = (f"_{part}", "") if alone else (f"_{part}",)
    arrays = _read_arrays(path, suffixes, labelled=part == "train")
    (x_name, x), *labels = arrays.items()
    pool = Arrays(_features(x, f"{x_name} in {path}"), str(path))
    if not labels:
        return whole(pool, np.full(len(x), UNLABELLED), ())
    [(y_name, y)] = labels
    if y.shape[:1] != x.shape[:1]:
        raise InputError(
            f"{path}: {x_name} has shape {x.shape} and {y_name} has {y.shape}. "
            "Give one label for each row."
        )
    source = f"{y_name} in {path}"
    return labelled_rows(pool, *_labels(y, source), source, "index {}".format, reading)


def read_archive(path: Source, reading: Reading = AS_GUESSED, alone: bool = False) -> Halves:
    """Both parts from one file. If the test part may be `alone` there, it may be called x."""
    if not holds_training_rows(path):
        test = read_npz(path, "test", alone, reading)
        return test.nothing(), test
    train, test = read_npz(path, "train", False, reading), read_npz(path, "test", False, reading)
    return of_one_shape(train, test, path)


def of_one_shape(train: Rows, test: Rows, path: Source) -> Halves:
    if train.pool.row_shape != test.pool.row_shape:
        raise InputError(
            f"{path}: training rows have shape {train.pool.row_shape} and test rows "
            f"{test.pool.row_shape}. Give both the same shape."
        )
    return train, test


def read_array(path: Source, name: str, or_only: bool = True) -> NDArray[Any]:
    """The array called `name`, or else the file's only one."""
    with _opened(path) as file:
        names = list(file)
        if name not in names and not (or_only and len(names) == 1):
            raise InputError(
                f"{path} needs an array called {shown(name)}, and has {listed(names)}."
            )
        return np.asarray(file[name if name in names else names[0]])


def holds_training_rows(path: Source) -> bool:
    with _opened(path) as file:
        return any("train" in name.lower() for name in file)


def holds_undivided_rows(path: Source) -> bool:
    with _opened(path) as file:
        names = {name.lower() for name in file}
    return {"x", "y"} <= names and not any("train" in name or "test" in name for name in names)


def _read_arrays(
    path: Source, suffixes: tuple[str, ...], labelled: bool
) -> dict[str, NDArray[Any]]:
    """The features and, if they are there, the labels."""
    with _opened(path) as file:
        names = {name.lower(): name for name in file}
        suffix = next((s for s in suffixes if f"x{s}" in names), suffixes[0])
        # Any further array may be the labels, under another name.
        labelled &= not names.keys() <= {"x", "x_train", "x_test", "y_test"}
        for needed in (f"x{suffix}", f"y{suffix}")[: 1 + labelled]:
            if needed not in names:
                raise InputError(
                    f"{path} has no array called {needed}, only {listed(list(file)) or 'none'}."
                    f" Save it with numpy.savez(file, {needed}=...)."
                )
        wanted = [names[name] for name in (f"x{suffix}", f"y{suffix}") if name in names]
        return {name: np.asarray(file[name]) for name in wanted}


@contextmanager
def _opened(path: Source) -> Iterator[Mapping[str, NDArray[Any]]]:
    """An .npz file's arrays, or a .npy file's one under the name that savez would give it."""
    if isinstance(path, InMemory):
        yield path.arrays or {}
        return
    try:
        with path.open("rb") as stream:
            if stream.peek().startswith(np.lib.format.MAGIC_PREFIX):
                yield {"arr_0": np.load(stream, allow_pickle=False)}
                return
            with np.lib.npyio.NpzFile(stream, allow_pickle=False) as file:
                assert file.zip is not None
                check_size(sum(entry.file_size for entry in file.zip.infolist()), path)
                yield file
    except InputError:
        raise
    except (OSError, EOFError, ValueError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        if "allow_pickle" in str(error):
            raise InputError(
                f"{path} holds Python objects, which are never loaded because they can run code. "
                "Save arrays of numbers, and labels as numbers or with .astype(str)."
            ) from None
        cause = getattr(error, "strerror", None) or "it is cut off, damaged or not a NumPy file"
        raise InputError(f"Cannot read {path}: {cause}. Save or copy it again.") from None


def read_all_arrays(path: Source) -> dict[str, NDArray[Any]]:
    with _opened(path) as file:
        return {name: np.asarray(file[name]) for name in file}


def read_sites(path: Source, name: str, rows: int) -> dict[str, Ints]:
    """The positions of each site's rows, by the array `name`."""
    sites, source = read_array(path, name, or_only=False), f"{name} in {path}"
    if sites.shape not in ((rows,), (rows, 1)) or sites.dtype.kind not in "buifUS":
        raise InputError(
            f"{source} is {sites.dtype} of shape {sites.shape}. It needs a number or a name for "
            f"each of the {rows:,} rows."
        )
    return rows_by_site(*_spellings(sites.ravel()), source, lambda at: f"Index {at} of {source}")


def _features(x: NDArray[Any], source: str) -> NDArray[Any]:
    if x.dtype.kind not in "buif" or x.ndim not in (2, 3, 4) or not x.size:
        raise InputError(
            f"{source} is {x.dtype} of shape {x.shape}. It needs rows of numbers: "
            "(rows, features), (rows, height, width), or images with channels first or last."
        )
    if x[0].size > MOST_VALUES_IN_A_ROW:
        raise InputError(
            f"{source} has {x[0].size:,} values a row, and the limit is {MOST_VALUES_IN_A_ROW:,}. "
            "Make the rows smaller."
        )
    if x.dtype != np.uint8:
        with np.errstate(over="ignore"):
            x = x.astype(np.float32, copy=False)
        finite = np.isfinite(x).all(axis=tuple(range(1, x.ndim)))
        if not finite.all():
            raise InputError(
                f"{source} has NaN or an infinite value at index {finite.argmin()}. Fill it in."
            )
    if x.ndim == 3:
        x = x[:, None]
    elif x.ndim == 4 and x.shape[3] < x.shape[1]:
        x = x.transpose(0, 3, 1, 2)
    return np.ascontiguousarray(x)


def _labels(y: NDArray[Any], source: str) -> tuple[list[str], Ints]:
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    elif y.ndim == 2 and y.dtype.kind in "buif" and np.isin(y, (0, 1)).all():
        y = y.argmax(axis=1) if (y.sum(axis=1) == 1).all() else y
    if y.ndim != 1 or y.dtype.kind not in "buifUS":
        raise InputError(
            f"{source} is {y.dtype} of shape {y.shape}. It needs one class for each row: a number, "
            "a name or a one-hot vector."
        )
    return _spellings(y)


def _spellings(values: NDArray[Any]) -> tuple[list[str], Ints]:
    """The distinct values as text, and each row's position among them."""
    distinct, codes = np.unique(values, return_inverse=True)
    if values.dtype.kind == "S":
        distinct = np.strings.decode(distinct, errors="replace")
    return ["" if name == "nan" else name for name in distinct.astype(str).tolist()], codes
