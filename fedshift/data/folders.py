"""A site's folder: its training and test rows, in whichever format they come."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedshift.data.memory import InMemory, Source
from fedshift.data.npz import holds_training_rows, read_npz
from fedshift.data.sites import Rows
from fedshift.data.tables.options import AS_GUESSED, Reading
from fedshift.errors import InputError
from fedshift.support.spelling import is_hidden, listed, shown

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".pq")
# These count only where there is none of the above, of which they may be the original.
OTHER_TABLES = re.compile(
    r"\.(xls[xm]?|ods|(csv|tsv|txt)\.(gz|bz2|xz|zip|zst)|(snappy|gz|zstd)\.parquet|parquet\.gzip)$",
    re.IGNORECASE,
)


def entries(folder: Source) -> Sequence[Source]:
    if isinstance(folder, InMemory):
        return sorted(folder.parts or (), key=lambda part: part.name)
    try:
        return sorted(entry for entry in folder.iterdir() if not is_hidden(entry.name))
    except OSError as error:
        raise InputError(f"Cannot read the folder {folder}: {error.strerror}.") from None


def find_part(folder: Source, part: str) -> Source | None:
    """train.csv, Train.parquet, train.npz, train/ and the like."""
    found = [
        entry
        for entry in entries(folder)
        if entry.stem.lower() == part
        and (entry.is_dir() or entry.suffix.lower() in (*TABLE_SUFFIXES, ".npz"))
    ] or [table for table in _other_tables(folder) if bare_name(table).lower() == part]
    if len(found) > 1:
        raise InputError(f"{folder} has {listed(entry.name for entry in found)}. Keep only one.")
    return found[0] if found else None


def bare_name(path: Source) -> str:
    """visits, of visits.csv and of visits.csv.gz."""
    return OTHER_TABLES.sub("", path.name) if OTHER_TABLES.search(path.name) else path.stem


def _other_tables(folder: Source) -> list[Source]:
    return [e for e in entries(folder) if OTHER_TABLES.search(e.name) and e.is_file()]


def form_of(path: Source) -> str:
    return "images" if path.is_dir() else "arrays" if path.suffix.lower() == ".npz" else "table"


def lone_table(folder: Source) -> Source | None:
    """The table in a folder that has no other, and no test rows of any kind."""
    if find_part(folder, "test"):
        return None
    if train := find_part(folder, "train"):
        return train if form_of(train) == "table" else None
    tables = [e for e in entries(folder) if e.suffix.lower() in TABLE_SUFFIXES and e.is_file()]
    # A README.txt may lie beside it.
    plain = [table for table in tables if table.suffix.lower() != ".txt"]
    data = [table for table in tables if not table.stem.lower().startswith("readme")]
    tables = plain or data or _other_tables(folder) or tables
    return tables[0] if len(tables) == 1 else None


def read_folder(
    folder: Source,
    label: str | None,
    id: str | None,
    time: str | None = None,
    reading: Reading = AS_GUESSED,
) -> tuple[Rows, Rows]:
    """The training and test rows. Training rows may lack a label, and there may be none."""
    train, test = find_part(folder, "train"), find_part(folder, "test")
    archives = [entry for entry in entries(folder) if form_of(entry) == "arrays"]
    if train is None and len(archives) == 1 and archives != [test]:
        refuse_time(time, folder)
        return read_archive(archives[0])
    if test is None and isinstance(folder, InMemory):
        raise InputError(f"{folder} is one table. Give (train, test), or time= to split it by.")
    if test is None:
        held = listed(entry.name for entry in entries(folder))
        raise InputError(
            f"{folder} has no test.csv, test.parquet, test.npz or test/ folder of images. It holds "
            f"{held or 'nothing'}. A site needs test rows, or one table and --time to split it by."
        )
    if form_of(test) != "table":
        refuse_time(time, folder)
    if train is None:
        return _without_training_rows(folder, test, label, id, time, reading)
    if form_of(train) != form_of(test):
        raise InputError(f"{train} and {test} hold different kinds of data. Use one kind.")
    if form_of(train) == "arrays":
        return _of_one_shape(read_npz(train, "train", True), read_npz(test, "test", True), folder)
    if form_of(train) == "images":
        assert isinstance(train, Path) and isinstance(test, Path)
        from fedshift.data.images import list_images

        return list_images(train), list_images(test)
    from fedshift.data.tables.loading import read_train_and_test

    return read_train_and_test(train, test, label, id, time, reading)


def refuse_time(time: str | None, data: Source | str) -> None:
    if time is not None:
        raise InputError(f"--time names a table's column, and {data} has none. Leave --time out.")


def _without_training_rows(
    folder: Source,
    test: Source,
    label: str | None,
    id: str | None,
    time: str | None,
    reading: Reading,
) -> tuple[Rows, Rows]:
    # Labelled rows under a name such as training.csv must not go unnoticed.
    for entry in entries(folder):
        if "train" in entry.stem.lower():
            raise InputError(
                f"{folder} has {shown(entry.name)}, but no train.csv, train.parquet, "
                "train.npz or train/ folder of images. Rename it or, if the site has no labels, "
                "move it away."
            )
    if form_of(test) == "arrays":
        return read_archive(test, alone=True)
    if form_of(test) == "images":
        assert isinstance(test, Path)
        from fedshift.data.images import list_images

        rows = list_images(test)
    else:
        from fedshift.data.tables.loading import read_test_only

        rows = read_test_only(test, label, id, time, reading)
    return rows.nothing(), rows


def read_archive(path: Source, alone: bool = False) -> tuple[Rows, Rows]:
    """Both parts from one file. If the test part may be `alone` there, it may be called x."""
    if not holds_training_rows(path):
        test = read_npz(path, "test", alone)
        return test.nothing(), test
    return _of_one_shape(read_npz(path, "train"), read_npz(path, "test"), path)


def _shape(rows: Rows) -> tuple[int, ...]:
    assert isinstance(rows.pool, np.ndarray)
    return rows.pool.shape[1:]


def _of_one_shape(train: Rows, test: Rows, path: Source) -> tuple[Rows, Rows]:
    if _shape(train) != _shape(test):
        raise InputError(
            f"{path}: training rows have shape {_shape(train)} and test rows {_shape(test)}. "
            "Give both the same shape."
        )
    return train, test
