"""From a table's file to rows with labels and ids."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedshift.data.classes import merge_spellings, read_classes
from fedshift.data.limits import MOST_SITES
from fedshift.data.memory import Source
from fedshift.data.sites import UNLABELLED, Rows, whole
from fedshift.data.tables.columns import WITHHELD, Column, FeatureTable, Kind, NoLabelColumn
from fedshift.data.tables.features import (
    feature_names,
    guessed_columns,
    guesses,
    settled_columns,
    with_a_gap_at,
)
from fedshift.data.tables.options import Reading, names_in
from fedshift.data.tables.reading import BLANK_SPELLINGS, RawTable, read_table
from fedshift.data.tables.siblings import with_one_reading
from fedshift.data.tables.times import read_times, read_times_and_start
from fedshift.data.tables.units import refuse_units
from fedshift.errors import InputError
from fedshift.support.arrays import Ints
from fedshift.support.spelling import key, listed, shown


def _training_rows(
    raw: RawTable,
    reading: Reading,
    label: str | None,
    id: str | None,
    time: str | None,
    site: str | None = None,
) -> Rows:
    """All rows, labelled or not. Every column that is not named here is a feature."""
    if label is None:
        raise NoLabelColumn(
            f"Name the column of {raw.path} that holds the classes with --label. "
            f"Its header has {listed(raw.header, 20)}."
        )
    try:
        label = raw.require(label)
    except InputError as error:
        raise NoLabelColumn(str(error), feature_names(raw, reading, id, time)) from None
    flags: dict[str, str] = {}
    for flag, name in {"--label": label, "--id": id, "--site": site, "--time": time}.items():
        # A time may well identify a site's rows.
        same = name is not None and flags.setdefault(raw.require(name), flag)
        if same and same != flag and (same, flag) != ("--id", "--time"):
            raise InputError(f"{same} and {flag} need different columns.")
    if raw.text(label)[0].is_valid:  # Without a label, such a row does no harm.
        refuse_units(raw)
    labels = _labels(raw, label, reading)
    features = guessed_columns(raw, feature_names(raw, reading, *flags), reading)
    return _rows(raw, features, labels, id, tuple(guesses(raw, features, reading)))


def other_rows(
    raw: RawTable, kinds: Mapping[str, Kind], label: str | None, id: str | None, reading: Reading
) -> Rows:
    """Rows to predict, with the columns in `kinds`. Labels are optional."""
    refuse_units(raw)
    features = settled_columns(raw, kinds, reading)
    label = label and raw.find(label)
    labels = (
        _labels(raw, label, reading) if label else _Labels(np.full(len(raw), UNLABELLED), (), {})
    )
    return _rows(raw, features, labels, id)


def read_train_and_test(
    train_path: Source,
    test_path: Source,
    label: str | None,
    id: str | None,
    time: str | None,
    reading: Reading,
) -> tuple[Rows, Rows]:
    """The test file need not have the time column."""
    raw_train = read_table(train_path, reading, label, (id, time))
    raw = read_table(test_path, reading, wanted=raw_train.header)
    if reading.header is False and label in raw_train.header:
        if len(raw.header) == len(raw_train.header) - 1:
            raw = with_a_gap_at(raw, label)
        elif len(raw.header) != len(raw_train.header):
            raise InputError(
                f"{train_path} has {len(raw_train.header)} columns and {test_path} has "
                f"{len(raw.header)}. Without a header, only the label may be missing."
            )
    raw_train, raw = with_one_reading(raw_train, raw)
    train = _training_rows(raw_train, reading, label, id and raw_train.find(id), time)
    assert isinstance(train.pool, FeatureTable)
    if (train.labels == UNLABELLED).all():
        test = _test_only(raw, label, id, time, reading)
        return replace(test.nothing(), left_out=len(train)), test
    kinds: dict[str, Kind] = {}
    for column in train.pool.columns.values():
        numbers = column.numbers_at(train.picked)
        # Blanks, or yes and no, may be categories once the other sites have had their say.
        unsettled = (np.isnan(numbers) | (numbers == 0) | (numbers == 1)).all()
        if column.kind not in WITHHELD:
            kinds[column.name] = "categories" if unsettled else column.kind
        elif raw.find(column.name) and (column.codes is not None or column.numbers is not None):
            kinds[column.name] = column.kind  # The other sites may outvote this one.
    test = other_rows(raw, kinds, label, id, reading)
    if time is None:
        return train, test
    times = [*read_times([raw_train, raw] if raw.find(time) else [raw_train], time), None]
    return replace(train, pool_times=times[0]), replace(test, pool_times=times[1])


def read_test_only(
    path: Source, label: str | None, id: str | None, time: str | None, reading: Reading
) -> Rows:
    """The rows of a site without training rows. The other sites will settle the columns' kinds."""
    return _test_only(read_table(path, reading, wanted=(label, id, time)), label, id, time, reading)


def _test_only(
    raw: RawTable, label: str | None, id: str | None, time: str | None, reading: Reading
) -> Rows:
    names = feature_names(raw, reading, label, id, time)
    rows = other_rows(raw, dict.fromkeys(names, "categories"), label, id, reading)
    return replace(rows, pool_times=read_times([raw], time)[0]) if time and raw.find(time) else rows


class OneTable(NamedTuple):
    rows: Rows
    sites: dict[str, Ints]  # given a site column, the positions of each site's rows by its name
    start: float | None  # on the scale of the rows' times


def read_one_table(
    path: Source,
    label: str | None,
    id: str | None,
    site: str | None,
    time: str | None,
    start: str | None,
    reading: Reading,
) -> OneTable:
    raw = read_table(path, reading, label, (id, site, time))
    rows = _training_rows(raw, reading, label, id, time, site)
    sites = {} if site is None else rows_of_sites(raw, site)
    times, first = None, None
    if time is not None and start is not None:
        times, first = read_times_and_start(raw, time, start)
    elif time is not None:
        [times] = read_times([raw], time)
    del raw
    release_text()
    return OneTable(replace(rows, pool_times=times), sites, first)


def release_text() -> None:
    """Arrow would keep the memory of the files' text, twice their size, for the rest of the run."""
    pa.default_memory_pool().release_unused()


def rows_of_sites(raw: RawTable, site: str) -> dict[str, Ints]:
    column = raw.require(site)
    # Not `text`: NA may well be a site.
    coded = raw.typed(column).dictionary_encode()
    if len(coded.dictionary) > MOST_SITES:
        raise InputError(
            f"{raw.path}: column {shown(column)} names more than the limit of {MOST_SITES:,} "
            "sites. Check --site."
        )
    codes, names = merge_spellings(coded.dictionary.to_pylist(), coded.indices.to_numpy())
    if (codes == UNLABELLED).any():
        raise InputError(
            f"{raw.where(int(codes.argmin()))}: column {shown(column)} names no site. "
            "Fill it in, or delete the row."
        )
    pieces = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
    return dict(zip(names, pieces, strict=True))


class _Labels(NamedTuple):
    positions: Ints
    classes: tuple[str, ...]
    blanks: dict[str, int]


def _labels(raw: RawTable, column: str, reading: Reading) -> _Labels:
    coded = pc.utf8_trim_whitespace(raw.typed(column)).dictionary_encode()
    spellings, codes = coded.dictionary.to_pylist(), coded.indices.to_numpy()
    kept, no_label = set(map(key, names_in(reading.keep_label))), set(BLANK_SPELLINGS)
    blank = np.array([name in no_label and key(name) not in kept for name in spellings])
    counts = np.bincount(codes)
    positions, classes = read_classes(
        list(compress(spellings, ~blank)),
        np.where(blank, UNLABELLED, np.cumsum(~blank) - 1)[codes],
        f"Column {shown(column)} of {raw.path}",
        lambda row: f"row {raw.lines[row]}",
        kept,
    )
    return _Labels(
        positions, classes, {spellings[at]: int(counts[at]) for at in blank.nonzero()[0]}
    )


def _rows(
    raw: RawTable,
    columns: Sequence[Column],
    labels: _Labels,
    id: str | None,
    guessed: tuple[str, ...] = (),
) -> Rows:
    table = FeatureTable(
        str(raw.path),
        {key(column.name): column for column in columns},
        raw.lines,
        raw.windows_encoding,
        tuple(raw.header),
        labels.blanks,
        guessed,
    )
    rows = whole(table, labels.positions, labels.classes)
    if id is None:
        return rows
    ids = raw.typed(raw.require(id)).to_numpy(zero_copy_only=False)
    return replace(rows, pool_ids=ids.astype(np.dtypes.StringDType()), id_name=id)
