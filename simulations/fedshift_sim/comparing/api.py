"""`compare`, for programs and notebooks."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from fedshift.cli.options import given_values
from fedshift.errors import InputError
from fedshift.report.comparison.results import csv_rows
from fedshift.runs.compared import read_comparison
from fedshift.runs.handover import named
from fedshift.support import plugins
from fedshift.support.process_state import borrowed
from fedshift.support.systems import refuse_windows
from fedshift_sim.api import AnyPath, as_path
from fedshift_sim.comparing.progress import Silent
from fedshift_sim.comparing.running import run_comparison
from fedshift_sim.interrupts import InterruptedRun


@borrowed()
def compare(
    dataset: Any = None,
    *,
    config: AnyPath | None = None,
    out: AnyPath | None = None,
    **settings: Any,
) -> pd.DataFrame:
    """Run a comparison, quietly, and return the rows of its results.csv.

    `settings` are the flags of `fedshift compare`, with underscores, and `variants`. A list is a
    sweep. Data and code may be objects, as in `simulate`. The result's `attrs["folder"]` says
    where the tables are.

    >>> compare(methods=["fedavg", "iw-erm"], lr=[0.03, 0.1], seeds=3)  # doctest: +SKIP
    """
    refuse_windows()
    stored, path = given_values(as_path(config), {}), as_path(out)
    if "study" in stored:
        raise InputError(f"{config} is a study. Run it with `fedshift compare --config`.")
    if "method" in settings:
        settings.setdefault("methods", settings.pop("method"))
    objects: dict[str, Any] = {}
    flags = _named(settings, objects)
    if _is_list(dataset) and all(isinstance(each, str | os.PathLike) for each in dataset):
        flags["dataset"] = list(map(os.fspath, dataset))
    elif dataset is not None:
        columns = {k: v for k, v in (stored | flags).items() if isinstance(v, str)}
        data = named(columns | {"dataset": dataset}, objects)
        flags |= {key: value for key, value in data.items() if value != columns.get(key)}
        flags["dataset"] = data["dataset"]
    try:
        with plugins.handing(objects):
            folder = run_comparison(stored, flags, path, Silent())
    except InterruptedRun as stop:
        stop.add_note(f"To go on, repeat the call with out={str(stop)!r}.")
        raise
    header, *rows = csv_rows(folder, read_comparison(folder).runs)
    results = pd.DataFrame(rows, columns=header)
    results.attrs["folder"] = str(folder)
    return results


def _named(settings: Mapping[str, Any], objects: dict[str, Any]) -> dict[str, Any]:
    """`named`, also inside lists and variants."""

    def one(key: str, value: Any) -> Any:
        if key == "variants" and isinstance(value, Mapping):
            return {name: one("variant", own) for name, own in value.items()}
        if key == "variant" and isinstance(value, Mapping):
            return _named(value, objects)
        if key == "set" and isinstance(value, Mapping):
            return {name: one("option", own) for name, own in value.items()}
        if key == "dataset" and not isinstance(value, str | os.PathLike | list):
            raise InputError("A variant's dataset must be a name or a path.")
        if _is_list(value) or isinstance(value, np.ndarray | np.generic):
            listed = value.tolist() if hasattr(value, "tolist") else list(value)
            return [one(key, each) for each in listed] if _is_list(listed) else listed
        setting = "method" if key in ("methods", "baseline") else key
        return named({setting: value}, objects)[setting]

    return {key: one(key, value) for key, value in settings.items()}


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple | range)
