"""Rows for a finished model to predict, read in the form that it was trained on."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fedshift.data.classes import class_positions
from fedshift.data.embedding import pictures_of
from fedshift.data.findings import in_new_rows
from fedshift.data.folders import form_of
from fedshift.data.memory import InMemory, Source
from fedshift.data.npz import read_npz
from fedshift.data.schema import Schema
from fedshift.data.sites import Rows
from fedshift.data.tables.options import AS_GUESSED, Reading
from fedshift.errors import InputError
from fedshift.support.arrays import Ints
from fedshift.support.spelling import shown

if TYPE_CHECKING:
    from fedshift.data.tables.reading import RawTable


class Named(NamedTuple):
    """What the run's settings said about its tables."""

    id: str | None
    site: str | None
    label: str | None
    reading: Reading


@dataclass(frozen=True)
class NewRows:
    rows: Rows
    sites: dict[str, Ints] | None = None  # each site's positions, if the rows name their sites
    warnings: list[str] = field(default_factory=list)


def read_new_rows(
    path: Source,
    schema: Schema,
    id: str | None,
    site: str | None = None,
    dates: str | None = None,
    label: str | None = None,
    reading: Reading = AS_GUESSED,
) -> NewRows:
    """The rows in a table, an .npz file or a folder of images.

    A table may lack the columns `id` and `site`. The column `dates` gives the rows' times.
    """
    if not path.exists():
        raise InputError(f"There is no file or folder called {path}.")
    form = form_of(path)
    if schema.columns and form == "table":
        return _read_table(path, schema, Named(id, site, label, reading), dates)
    if not schema.columns and form == "arrays":
        return NewRows(read_npz(path, "test", alone=True))
    images = len(schema.raw_shape) == 3
    if images and form == "images":
        assert isinstance(path, Path)
        return _read_images(path, schema)
    if isinstance(path, InMemory):
        wanted = "a DataFrame" if schema.columns else "an array"
        raise InputError(f"This run predicts from {wanted}, which is what it was trained on.")
    needed = "a folder of images or an .npz file" if images else "an .npz file"
    raise InputError(
        f"This run cannot predict from {path}. It needs "
        f"{'a CSV or Parquet file' if schema.columns else needed}."
    )


def _read_images(path: Path, schema: Schema) -> NewRows:
    from fedshift.data.images import in_shape, list_images

    rows = list_images(path)
    if schema.windows is None:
        return NewRows(rows)
    if schema.encoder is None:
        rows = in_shape(rows, schema.shape)
        depths = set(np.unique(np.asarray(rows.pool_depths)).tolist())
    else:
        depths = {image.depth for image in pictures_of(rows.pool).facts()}
    warning = (
        f"{path} has images of a depth that no training image had, so their own values set their "
        "black and white. To be sure of one scale, save them as the training images were."
    )
    return NewRows(rows, warnings=[] if all(map(schema.windows.of, depths)) else [warning])


def _read_table(path: Source, schema: Schema, names: Named, dates: str | None) -> NewRows:
    from fedshift.data.tables.loading import other_rows, rows_of_sites
    from fedshift.data.tables.times import dates_of

    raw, warnings, id, site = _raw_table(path, schema, names), [], names.id, names.site
    if id is not None and raw.find(id) is None:
        warnings.append(f"{path} has no column {shown(id)}, so its rows are numbered from 1.")
        id = None
    kinds = {column.name: column.kind for column in schema.columns}
    rows = other_rows(raw, kinds, None, id, names.reading)
    warnings += map(str, in_new_rows(rows, schema))
    if dates is not None:
        rows = replace(rows, pool_times=dates_of([raw], dates))
    return NewRows(rows, rows_of_sites(raw, site) if site and raw.find(site) else None, warnings)


def _raw_table(path: Source, schema: Schema, names: Named) -> "RawTable":
    from fedshift.data.tables.features import with_a_gap_at
    from fedshift.data.tables.reading import read_table

    wanted = [column.name for column in schema.columns]
    raw = read_table(path, names.reading, wanted=wanted)
    label = names.label or ""
    if names.reading.header is not False or not raw.separator or label not in raw.header:
        return raw
    # Columns go by position, so it matters whether the labels are among them.
    labels = raw.text(label)[:1000].drop_null().to_pylist()
    known = np.array(class_positions(labels, schema.classes)) < len(schema.classes)
    last = max(int(name) for name in (*wanted, names.id, names.site) if name and name.isdecimal())
    if len(raw.header) < last or 2 * known.sum() < len(known):
        return with_a_gap_at(raw, label)
    return raw
