"""The classes and the encoding that sites have agreed on, and rows as the model's input."""

import numpy as np
from pydantic import BaseModel, ConfigDict

from fedshift.data.classes import class_positions
from fedshift.data.moments import FURTHEST, Scale
from fedshift.data.sites import UNLABELLED, Rows
from fedshift.data.tables.columns import FeatureTable
from fedshift.data.tables.encoding import ColumnEncoding, encode_table
from fedshift.errors import InputError
from fedshift.support.arrays import Features, Ints

FIRST_INEXACT = 2**24  # in float32


class Schema(BaseModel):
    """The federation's classes, and how a row becomes the model's input of `shape`."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    classes: tuple[str, ...]
    shape: tuple[int, ...]
    mean: list[float] = []
    scale: list[Scale] = []
    columns: tuple[ColumnEncoding, ...] = ()  # for tables, in place of `mean` and `scale`
    integers: bool = False  # the model takes whole numbers, such as token ids, as they are
    frozen: float | None = None  # a fingerprint of the weights that all build and none sends


def encode(rows: Rows, schema: Schema) -> Features:
    """The model's input: float32, of shape (rows, *schema.shape)."""
    if not len(rows):
        return np.zeros((0, *schema.shape), np.float32)
    if rows.image_folder is not None:
        from fedshift.data.images import in_shape

        rows = in_shape(rows, schema.shape)
    if isinstance(rows.pool, FeatureTable):
        check_shape((), schema, rows.pool.path)
        return encode_table(rows.pool, rows.picked, schema.columns)
    check_shape(rows.pool.shape[1:], schema, "The input")
    values: Features = rows.pool[rows.picked].astype(np.float32, copy=False)
    if schema.integers:
        if (values % 1).any() or np.abs(values).max() >= FIRST_INEXACT:
            raise InputError(
                f"The model takes integers, so the rows need whole numbers below {FIRST_INEXACT:,}."
            )
        return values
    along_first_axis = (-1,) + (1,) * (len(schema.shape) - 1)
    values -= np.array(schema.mean, np.float32).reshape(along_first_axis)
    values /= np.array(schema.scale, np.float32).reshape(along_first_axis)
    return values.clip(-FURTHEST, FURTHEST, out=values) if values.ndim == 2 else values


def encode_labels(rows: Rows, schema: Schema) -> Ints:
    """Positions in `schema.classes`: UNLABELLED for a blank, one past the end for another class."""
    return np.array([*class_positions(rows.classes, schema.classes), UNLABELLED])[rows.labels]


def shape_in_words(shape: tuple[int, ...]) -> str:
    return f"rows of shape {shape}" if shape else "a table"


def check_shape(shape: tuple[int, ...], schema: Schema, subject: str) -> None:
    agreed = () if schema.columns else schema.shape
    if shape != agreed:
        raise InputError(
            f"{subject} has {shape_in_words(shape)}, and the run needs {shape_in_words(agreed)}."
        )
