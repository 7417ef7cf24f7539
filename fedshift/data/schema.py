"""How sites agree on classes and on one encoding, from aggregate statistics alone."""

from collections.abc import Mapping

import numpy as np
from pydantic import BaseModel, ConfigDict

from fedshift.arrays import Features, Ints
from fedshift.data.sites import UNLABELLED, Rows, Site
from fedshift.errors import InputError

# The moments of fewer rows than this say too much about each of them.
FEWEST_ROWS_FOR_MOMENTS = 10


class Description(BaseModel):
    """All that a site tells about its data when it joins."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    label_counts: dict[str, int]
    test_rows: int
    shape: tuple[int, ...]
    mean: list[float] | None
    variance: list[float] | None


class Schema(BaseModel):
    """The federation's classes, and how a row becomes the model's input of `shape`."""

    model_config = ConfigDict(frozen=True)

    classes: tuple[str, ...]
    shape: tuple[int, ...]
    mean: list[float]
    scale: list[float]


def describe(site: Site) -> Description:
    rows = site.train
    counts = np.bincount(rows.labels, minlength=len(rows.classes))
    mean = variance = None
    if len(rows) >= FEWEST_ROWS_FOR_MOMENTS:
        values = rows.pool[rows.picked]
        axes = (0, *range(2, values.ndim))
        mean = values.mean(axes, dtype=np.float64).tolist()
        variance = values.var(axes, dtype=np.float64).tolist()
    return Description(
        label_counts=dict(zip(rows.classes, counts.tolist(), strict=True)),
        test_rows=len(site.test),
        shape=rows.pool.shape[1:],
        mean=mean,
        variance=variance,
    )


def agree(descriptions: Mapping[str, Description]) -> Schema:
    """One schema for the sites, which are keyed by name."""
    (first_name, first), *_ = descriptions.items()
    for name, other in descriptions.items():
        if other.shape != first.shape:
            raise InputError(
                f"Rows have shape {first.shape} at {first_name} and {other.shape} at {name}. "
                "Give every site the same shape."
            )
    classes = tuple(dict.fromkeys(name for d in descriptions.values() for name in d.label_counts))
    told = [d for d in descriptions.values() if d.mean is not None]
    mean, scale = np.full(first.shape[0], 64.0), np.full(first.shape[0], 96.0)
    if told:
        sizes = [sum(d.label_counts.values()) for d in told]
        means = np.array([d.mean for d in told])
        mean = np.average(means, 0, sizes)
        spread = np.array([d.variance for d in told]) + (means - mean) ** 2
        scale = np.sqrt(np.average(spread, 0, sizes))
        scale[scale == 0] = 1
    return Schema(classes=classes, shape=first.shape, mean=mean.tolist(), scale=scale.tolist())


def class_counts(description: Description, schema: Schema) -> Ints:
    """A site's labelled rows in each of the federation's classes."""
    return np.array([description.label_counts.get(name, 0) for name in schema.classes])


def encode(rows: Rows, schema: Schema) -> Features:
    """The model's input: float32, of shape (rows, *schema.shape)."""
    values: Features = rows.pool[rows.picked].astype(np.float32)
    along_first_axis = (-1,) + (1,) * (len(schema.shape) - 1)
    values -= np.array(schema.mean, np.float32).reshape(along_first_axis)
    values /= np.array(schema.scale, np.float32).reshape(along_first_axis)
    return values


def encode_labels(rows: Rows, schema: Schema) -> Ints:
    """Positions in `schema.classes`: UNLABELLED for a blank, one past the end for another class."""
    known = {name: position for position, name in enumerate(schema.classes)}
    positions = [known.get(name, len(known)) for name in rows.classes]
    return np.array([*positions, UNLABELLED])[rows.labels]
