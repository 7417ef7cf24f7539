"""The file of predictions: a row for each input row, in the input's order."""

from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.csv

from fedshift.data.sites import Rows
from fedshift.data.spill import blocks
from fedshift.support.arrays import Floats
from fedshift.support.files import spreadsheet_text

DECIMALS = 6


def predictions_csv(
    rows: Rows, classes: Sequence[str], plain: Floats, adapted: Floats | None
) -> Iterator[bytes]:
    """The id, the predicted class (after adaptation, if there was any) and the probabilities."""
    stages = {"plain": plain} | ({} if adapted is None else {"adapted": adapted})
    header = [spreadsheet_text(rows.id_name), "predicted"]
    header += [f"{stage}:{name}" for stage in stages for name in classes]
    names = pa.array(map(spreadsheet_text, classes))
    for at in blocks(len(rows)):
        picked, outputs = rows.picked[at], [probs[at] for probs in stages.values()]
        if rows.pool_ids is None:
            ids = pa.array(picked + 1)
        else:
            ids = pa.array(map(spreadsheet_text, rows.pool_ids[picked].tolist()), pa.large_string())
        columns = [ids, names.take(outputs[-1].argmax(axis=1))]
        for probs in outputs:
            columns += map(pa.array, probs.astype(float).round(DECIMALS).T)
        sink = pa.BufferOutputStream()
        options = pyarrow.csv.WriteOptions(include_header=not at.start)
        pyarrow.csv.write_csv(pa.table(columns, names=header), sink, options)
        yield bytes(sink.getvalue())
