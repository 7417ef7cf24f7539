"""All that a site tells about its data when it joins. docs/data.md lists it for users.

Names and forms are a disclosure. Every count and moment is a sum, of which only the total is used.
"""

from math import ceil, log2, prod
from pathlib import PurePath
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, model_validator

from fedshift.data.limits import MOST_CLASSES, MOST_COLUMNS, MOST_VALUES_IN_A_ROW
from fedshift.data.moments import LARGEST, MOMENT_SUMS, moment_sums, possible
from fedshift.data.pictures import Pictures, summaries
from fedshift.data.sites import Rows, Site
from fedshift.data.tables.columns import FeatureTable
from fedshift.data.tables.encoding import (
    COLUMN_SUMS,
    ColumnForm,
    Name,
    Telling,
    fit_forms,
    summarise,
)
from fedshift.data.windows import BYTES, COUNTS_SHAPE, FLOATS, NEGATIVE, depth_sums, summary
from fedshift.support.arrays import Floats, Ints, Sums, Weights
from fedshift.support.spelling import counts_digest, key

VALUES_AT_A_TIME = 2**20
MOST_ROWS = 10**12
SPARING = Telling()

Value = Annotated[float, Field(ge=-LARGEST, le=LARGEST)]


class Disclosure(BaseModel):
    """A site without labels has no classes, and tells of a column just the name."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    classes: tuple[Name, ...] = Field(max_length=MOST_CLASSES)
    digest: str = Field(max_length=64)  # of the label counts, to notice that the data changed
    has_test_rows: bool
    has_unlabelled_rows: bool  # left out of the training rows
    timed: bool
    # Of a table:
    file: str = ""
    windows_encoding: bool = False
    columns: tuple[ColumnForm, ...] = Field(default=(), max_length=MOST_COLUMNS)
    # Of images or vectors. A site too small to send moments in the open tells a rough range.
    shape: tuple[Annotated[int, Field(ge=1)], ...] = ()
    value_range: tuple[Value, Value] = (0.0, 0.0)
    any_image_shape: bool = False  # image files take the run's shape, if they have no say in it

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if not (self.classes or self.has_test_rows):
            raise ValueError("a site needs labels or test rows")
        if len(self.shape) not in ((0,) if self.columns else (1, 3)):
            raise ValueError("rows are a table's, vectors or images")
        if prod(self.shape) > MOST_VALUES_IN_A_ROW:
            raise ValueError("rows are too large")
        return self


def describe(site: Site, late: bool = False, telling: Telling = SPARING) -> tuple[Disclosure, Sums]:
    """The sums follow the order of the disclosed names: Flower sends each array on its own.

    `late` is once the schema stands. Then there are no sums, and only classes with rows are named.
    """
    labelled, sums = len(site.train) > 0, Sums()
    rows = site.train if labelled else site.test
    counts = np.bincount(site.train.labels, minlength=len(rows.classes))
    by_class = dict(zip(rows.classes, counts.tolist(), strict=True)) if labelled else {}
    if telling.classes is not None:
        by_class = {name: count for name, count in by_class.items() if name in telling.classes}
        counts = np.array(list(by_class.values()))
    form: dict[str, Any]
    if isinstance(pool := rows.pool, FeatureTable):
        form = {"file": PurePath(pool.path).name, "windows_encoding": pool.windows_encoding}
        if labelled:
            told = [summarise(column, rows.picked, telling) for column in pool.columns.values()]
            form["columns"] = [column for column, _ in told]
            sums["columns"] = np.array([part for _, part in told])
        else:
            form["columns"] = [ColumnForm(name=c.name) for c in pool.columns.values()]
    else:
        form = {"shape": pool.shape[1:]}
        if late or not labelled:
            form["any_image_shape"] = rows.files is not None
        elif isinstance(pool, Pictures):
            sums |= _depth_sums(rows, telling)
        elif len(rows) < telling.fewest_numbers:
            form["value_range"] = _rough_range(pool[rows.picked])
            sums |= _depth_sums(rows, telling)
        else:
            sums |= {"values": _channel_sums(pool, rows.picked)} | _depth_sums(rows, telling)
    disclosure = Disclosure(
        classes=tuple(name for name, count in by_class.items() if count or not late),
        digest=counts_digest(by_class),
        has_test_rows=len(site.test) > 0,
        has_unlabelled_rows=site.train.left_out > 0,
        timed=rows.pool_times is not None,
        **form,
    )
    return disclosure, sums | {"classes": counts.astype(float)} if labelled and not late else {}


def by_name(site: Disclosure, sums: Weights) -> Weights:
    """A site's sums under names that hold at every site. Impossible ones raise a ValueError."""
    if not site.classes:
        return {}
    shapes: dict[str, tuple[int, ...]] = {"classes": (len(set(site.classes)),)}
    if site.columns:
        shapes["columns"] = (len(site.columns), COLUMN_SUMS)
    elif "values" in sums:
        shapes["values"] = (MOMENT_SUMS, site.shape[0])
    if "depths" in sums and len(site.shape) == 3:
        shapes |= {"depths": COUNTS_SHAPE, "deep": (MOMENT_SUMS, 2, site.shape[0])}
    if {name: array.shape for name, array in sums.items()} != shapes:
        raise ValueError("its sums have the wrong names or shapes")
    sums = {name: np.asarray(array, float) for name, array in sums.items()}
    counts, rows = sums["classes"], sums["classes"].sum()
    if counts.min() < 0 or (counts % 1).any() or not 0 < rows <= MOST_ROWS:
        raise ValueError("its label counts are not valid")
    named = {f"class/{name}": count for name, count in zip(site.classes, counts, strict=True)}
    valid = True
    if site.columns:
        valid = fit_forms(sums["columns"], site.columns, rows)
        parts = zip(site.columns, sums["columns"], strict=True)
        named |= {f"column/{key(column.name)}": part for column, part in parts}
    elif "values" in sums:
        valid = (sums["values"][0] == rows).all() and possible(sums["values"])
        # With the shape, so that `agree` gets to name a site whose rows have another.
        named[f"values/{site.shape}"] = sums["values"]
    if "depths" in sums:
        depths, deep = sums["depths"], sums["deep"]
        valid = (
            valid and depths.min() >= 0 and depths[:, :NEGATIVE].sum() <= rows and possible(deep)
        )
        named |= {"depths": depths, f"deep/{site.shape}": deep}
    if not valid:
        raise ValueError("its sums cannot be those of its rows")
    return named


def _depth_sums(rows: Rows, telling: Telling) -> Sums:
    """Nothing, unless some images have more than 8 bits."""
    pool, picked = rows.pool, rows.picked
    assert not isinstance(pool, FeatureTable)
    if isinstance(pool, Pictures):
        facts = pool.facts(picked)
        depths, parts = np.array([image.depth for image in facts], np.uint8), [summaries(facts)]
    elif pool.ndim == 4 and pool.shape[1] in (1, 3) and pool.dtype != np.uint8:
        given, step = rows.pool_depths, max(1, VALUES_AT_A_TIME // pool[0].size)
        depths = np.full(len(rows), FLOATS, np.uint8) if given is None else given[picked]
        parts = [summary(pool[picked[at : at + step]]) for at in range(0, len(rows), step)]
    else:
        return {}
    if (depths == BYTES).all():
        return {}
    counts, moments = depth_sums(depths, np.concatenate(parts))
    return {"depths": counts, "deep": moments * (moments[0] >= telling.fewest_numbers)}


def _rough_range(values: NDArray[Any]) -> tuple[float, float]:
    ends = -float(values.min()), float(values.max())
    below, above = (2.0 ** ceil(log2(end)) if end > 0 else 0.0 for end in ends)
    return -below, above


def _channel_sums(pool: NDArray[Any], picked: Ints) -> Floats:
    axes, step = (0, *range(2, pool.ndim)), max(1, VALUES_AT_A_TIME // pool[0].size)
    chunks = (pool[picked[at : at + step]].astype(float) for at in range(0, len(picked), step))
    parts = (moment_sums(len(chunk), chunk.mean(axes), chunk.var(axes)) for chunk in chunks)
    return sum(parts, np.zeros(1))
