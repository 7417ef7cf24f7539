"""Clinics whose tables grow month by month, and the local monitor to compare theirs with."""

import shutil

import numpy as np
import pandas as pd

from fedshift.monitoring.by_run import by_run
from fedshift.monitoring.frame import SHARES, frame_of
from fedshift.monitoring.reading import Asked
from fedshift.runs.card import read_card

COLUMNS = {"label": "y", "time": "day", "test_from": "2024-04-01"}
FIGURES = ["rows", "labelled", *SHARES]


def month(number, name, rows=None, labelled=None):
    """Of 2024, at the clinic with a name of one letter. Its first rows are the labelled ones."""
    rows, rng = rows or 23 + ord(name), np.random.default_rng([number, ord(name)])
    ill = rng.random(rows) < 0.15 + 0.03 * number
    columns = {
        "day": [f"2024-{number:02}-{day:02}" for day in rng.integers(1, 29, rows)],
        "fever": rng.normal(3.0 * ill).round(3),
        "sex": rng.choice([*"fm"], rows),
        "y": np.where(ill, "ill", "well"),
    }
    table = pd.DataFrame(columns)
    return table.assign(y=table.y.where(table.index < (rows if labelled is None else labelled)))


def until(last, name):
    """The last month has no labels yet."""
    return [*(month(number, name) for number in range(1, last)), month(last, name, labelled=0)]


def save(data, name, months):
    (data / name).mkdir(parents=True, exist_ok=True)
    pd.concat(months).to_csv(data / name / "visits.csv", index=False)


def pooled(run, data, site_folders, folder, **flags):
    """The table of `fedshift monitor`, with all sites' rows and parts of the model in one place."""
    shutil.copytree(run, folder)
    for own in site_folders:
        shutil.copytree(own / "sites", folder / "sites", dirs_exist_ok=True)
    tables = [pd.read_csv(path).assign(clinic=path.parent.name) for path in data.glob("*/*.csv")]
    pd.concat(tables).to_csv(folder / "pooled.csv", index=False)
    card = read_card(folder).model_copy(update={"label": "y", "time": "day", "site": "clinic"})
    given = by_run(folder, card, folder / "pooled.csv", Asked("month", **flags))
    return indexed(frame_of(given.findings()))


def indexed(table):
    texts = dict.fromkeys(["site", "group", "change", "warnings"], "")
    return table.fillna(texts).set_index(["site", "period", "class"]).sort_index()


def read(folder):
    return indexed(pd.read_csv(folder / "prevalence.csv"))


def assert_alike(ours, theirs):
    pd.testing.assert_frame_equal(ours[FIGURES], theirs[FIGURES], atol=2e-6, check_dtype=False)
    assert ours.change.tolist() == theirs.change.tolist()
