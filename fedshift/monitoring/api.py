"""`monitor` on one table that has all the sites' rows."""

import os
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

from fedshift.data.memory import Source
from fedshift.data.objects import Converter
from fedshift.data.options import Layout
from fedshift.data.times.periods import known_period
from fedshift.monitoring.by_scores import by_scores
from fedshift.monitoring.frame import frame_of
from fedshift.monitoring.reading import Asked, Read
from fedshift.settings import user_path


def as_source(rows: Any, named: Iterable[str | None]) -> Source:
    if isinstance(rows, str | os.PathLike):
        return user_path(os.fspath(rows))
    return Converter(list(named)).rows(rows, "rows", "rows")


def as_frame(read: Read) -> pd.DataFrame:
    findings = read.findings()
    for warning in findings.warnings:
        warnings.warn(warning, stacklevel=3)
    return frame_of(findings)


def monitor(
    rows: Any,
    *,
    scores: str | Sequence[str],
    label: str,
    time: str,
    every: str | float = "month",
    site: str | None = None,
    id: str | None = None,
    audit: str | None = None,
    by: str | None = None,
    weight: str | None = None,
) -> pd.DataFrame:
    """Each class's share at each site in each period, from any model's probabilities.

    `rows` is a DataFrame or a path, with labels where they are known. The other arguments name its
    columns, as the flags of `fedshift monitor` do. docs/monitor.md describes the table returned.
    """
    layout = Layout(label=label, time=time, site=site, id=id)
    asked = Asked(known_period(every), audit, by, weight)
    source = as_source(rows, [*layout.named.values(), audit, by, weight])
    return as_frame(by_scores(source, scores, layout, asked))
