"""The classes and the encoding that sites have agreed on, and rows as the model's input."""

import numpy as np
from pydantic import BaseModel, ConfigDict

from fedshift.data.classes import class_positions
from fedshift.data.embedding import Embedding
from fedshift.data.moments import FURTHEST, Scale
from fedshift.data.pictures import ANY_SIZE
from fedshift.data.sites import UNLABELLED, Rows
from fedshift.data.tables.columns import FeatureTable
from fedshift.data.tables.encoding import ColumnEncoding, encode_table
from fedshift.data.windows import Windows
from fedshift.encoders.encoder import Encoder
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
    windows: Windows | None = None  # of images; the first release had none
    encoder: Encoder | None = None  # its features follow the columns' inputs, if there are any
    text: str | None = None  # the column that it reads; without one, it takes images

    @property
    def raw_shape(self) -> tuple[int, ...]:
        """Of a site's rows: none for a table."""
        return () if self.columns else ANY_SIZE if self.encoder else self.shape


def embedding_of(schema: Schema) -> Embedding:
    assert schema.encoder is not None
    return Embedding(schema.encoder, schema.text, schema.windows or Windows())


def encode(rows: Rows, schema: Schema, device: str = "auto") -> Features:
    """The model's input: float32, of shape (rows, *schema.shape). An encoder runs on `device`."""
    if not len(rows):
        return np.zeros((0, *schema.shape), np.float32)
    if isinstance(rows.pool, FeatureTable):
        check_shape((), schema, rows.pool.path)
        columns = encode_table(rows.pool, rows.picked, schema.columns)
        if schema.encoder is None:
            return columns
        return np.hstack([columns, embedding_of(schema).features(rows, device)])
    if schema.encoder is not None:
        return embedding_of(schema).features(rows, device)
    if rows.files is not None and len(schema.shape) == 3:
        from fedshift.data.images import pixel_values

        values = pixel_values(rows, schema.shape, schema.windows)
    else:
        check_shape(rows.pool.shape[1:], schema, "The input")
        assert isinstance(rows.pool, np.ndarray)
        values = rows.pool[rows.picked].astype(np.float32, copy=False)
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
    if shape == ANY_SIZE:
        return "images"
    return f"rows of shape {shape}" if shape else "a table"


def check_shape(shape: tuple[int, ...], schema: Schema, subject: str) -> None:
    agreed = schema.raw_shape
    if shape != agreed:
        raise InputError(
            f"{subject} has {shape_in_words(shape)}, and the run needs {shape_in_words(agreed)}."
        )
