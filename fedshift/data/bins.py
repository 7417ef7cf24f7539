"""Encoded rows as coarse bins of each column, for the test of label shift."""

import numpy as np

from fedshift.data.schema import Schema
from fedshift.shift.drift import BINS
from fedshift.support.arrays import Features, Ints

EDGES = np.array([-6, -3, -2, -1.25, -0.6, 0, 0.6, 1.25, 2, 3, 4.5, 7])  # standard deviations
BLANK = BINS - 1
ENCODERS_FEATURES = 8  # each sees all of an image, so a few will do
MOST_ROWS, MOST_COUNTS = 20_000, 250_000


def column_count(schema: Schema) -> int:
    """All columns, unless so many classes would make their histograms too large."""
    columns = 2 if len(schema.shape) == 3 else len(schema.columns) or schema.shape[0]
    if schema.encoder and not schema.columns:
        columns = min(schema.encoder.width, ENCODERS_FEATURES)
    return min(columns, MOST_COUNTS // (len(schema.classes) * BINS))


def binned(features: Features, schema: Schema) -> tuple[list[str], Ints]:
    """The columns' names, and the bin of each cell. Of many rows, an even sample serves."""
    features, count = features[:: -(-len(features) // MOST_ROWS) or 1], column_count(schema)
    if len(schema.shape) == 3:
        summaries = np.column_stack([features.mean((1, 2, 3)), features.std((1, 2, 3))])
        return ["brightness", "contrast"], np.digitize(summaries, EDGES)
    if not schema.columns:
        return [f"feature {i}" for i in range(count)], np.digitize(features[:, :count], EDGES)
    columns, start = [], 0
    for column in schema.columns[:count]:
        inputs = features[:, start : start + column.width - column.marks_blanks]
        start += column.width
        bins = inputs.argmax(axis=1) % BLANK if column.categories else np.digitize(inputs, EDGES)
        # A blank, and a category that the run does not know, leave all inputs at zero.
        columns.append(np.where(inputs.any(axis=1), bins.ravel(), BLANK))
    return [column.name for column in schema.columns[:count]], np.column_stack(columns)
