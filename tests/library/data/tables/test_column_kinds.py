"""Which columns are codes, numbers or lists, and which have rows enough to be used."""

import numpy as np
import pandas as pd
import pytest

from fedshift.data.inputs import encode
from fedshift.data.new_rows import read_new_rows
from fedshift.data.options import Layout
from fedshift.data.schema.agreement import agree
from fedshift.data.schema.description import by_name, describe
from fedshift.data.sites import Site, whole
from fedshift.data.tables.encoding import ColumnEncoding
from fedshift.errors import InputError
from fedshift.node.node import Home, Node
from fedshift.protocol import Plan
from fedshift.runs.store import CarriedStore
from fedshift.settings import Settings
from fedshift_client.privacy.outbox import exact_privacy
from two_sites import Federation, as_csv, base, cells, coded


def test_codes_are_categories_at_every_site(sites):
    folder = sites(coded("02116", "10001", "02117"))
    for part in ("train", "test"):
        as_csv(coded("2116", "90210", "90210")(base(60, 0)), folder / "b" / part)
    found = Federation(folder)
    assert found.columns["x"].categories == ("2116", "2117", "10001", "90210")
    assert encode(found.sites[1].test, found.schema, "cpu")[:2, :4].argmax(1).tolist() == [0, 3]
    assert "'x' look like codes" in found.warning and not found.notes
    # Real sites cannot see each other's columns.
    warnings = " ".join(map(str, Federation(folder, thresholds="site").cautions))
    assert "--categorical at every site" in warnings


def test_a_header_may_say_that_numbers_are_codes(sites):
    folder = sites(lambda t: coded(110, 250, 401)(t).rename(columns={"x": "ICD_code"}))
    assert Federation(folder).columns["ICD_code"].categories == ("110", "250", "401")


def test_flags_overrule_the_guesses(sites):
    assert not Federation(sites(coded("02116", "10001")), numeric="X").columns["x"].categories
    long = ("123456788", "123456789")
    found = Federation(sites(coded(*long)), categorical="x", ignore=["z"])
    assert found.schema.columns == (ColumnEncoding(name="x", categories=long),)
    assert encode(found.sites[0].test, found.schema, "cpu")[:2].tolist() == [[1, 0], [0, 1]]
    found = Federation(sites(cells("x", [3], "<5")), numeric="x")
    assert encode(found.sites[0].test, found.schema, "cpu")[3, :2].tolist() == [0, 1]
    assert "the words in 'x' are read as blanks" in found.cautions[0].message
    folder = sites(lambda table: table.rename(columns={"x": "age, years", "z": "ward_id"}))
    assert list(Federation(folder, ignore="age, years", numeric="ward_id").columns) == ["ward_id"]
    assert len(Federation(sites(lambda t: t.assign(extra=1), "a/"), ignore="extra").columns) == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"ignore": "x,zz"}, "--ignore names 'zz'.*Did you mean z"),
        ({"numeric": "x", "categorical": "X"}, "both name"),
        ({"ignore": "x,z"}, "no column to learn from"),
    ],
)
def test_a_mistaken_flag_is_refused(sites, flags, message):
    with pytest.raises(InputError, match=message):
        Federation(sites(), **flags)


def test_thresholds_apply_to_the_total_of_tiny_sites(tmp_path):
    table = base(500, 0).assign(s=np.arange(500) // 5, ward=np.resize([*"nsw"], 500))
    as_csv(cells("ward", [0], "rare")(table), tmp_path / "t")
    found = Federation(tmp_path / "t.csv", site="s")
    assert found.columns["ward"].categories == ("n", "s", "w")
    assert found.columns["x"].count == 400
    assert found.columns["x"].scale == pytest.approx(125**0.5, 0.05)
    with pytest.raises(InputError, match="no site has 10 numbers"):
        Federation(tmp_path / "t.csv", site="s", thresholds="site")


@pytest.mark.parametrize("shape", [(3,), (1, 4, 4)])
def test_a_tiny_site_of_arrays_tells_no_range_under_secure(shape):
    x = np.random.default_rng(0).normal(500, 9, (4, *shape)).astype(np.float32)
    rows = whole(x, np.arange(4) % 2, ("0", "1"))
    plans = (Plan(settings=Settings(secure=on, holdout=0), run="run") for on in (False, True))
    nodes = (Node(Home(Site("a", rows, rows), CarriedStore()), plan) for plan in plans)
    plain, secure = (
        describe(node.site, telling=node.home.telling(exact_privacy(node.settings).telling))
        for node in nodes
    )
    assert plain[0].value_range[1] >= 512 and "values" not in plain[1]
    assert secure[0].value_range == (0, 0)
    schema = agree({"a": secure[0]}, by_name(*secure))
    assert encode(rows, schema, "cpu").std() == pytest.approx(1, 0.01)


def as_parquet(table, path):
    table.to_parquet(path.with_suffix(".parquet"))


def embedded(table):
    return table.assign(e=list(table[["x", "z"]].to_numpy())).drop(columns=["x", "z"])


def test_a_column_of_lists_gives_a_feature_for_each_element(sites):
    folder = sites(embedded, save=as_parquet)
    found = Federation(folder)
    assert found.inputs == Federation(sites()).inputs
    rows = read_new_rows(folder / "a/test.parquet", found.schema, Layout(id="id")).rows
    assert encode(rows, found.schema, "cpu").tolist() == found.inputs[1][0]
    for lists, message in {
        ((1.0, 2, 3),) * 3: "needs lists of 2 numbers, as in the training rows, and has 3",
        ((1.0, 2), (1.0,), (3.0, 4)): "row 2: column 'e' has a list of 1 numbers",
    }.items():
        as_parquet(pd.DataFrame({"e": list(map(list, lists))}), folder / "new")
        with pytest.raises(InputError, match=message):
            read_new_rows(folder / "new.parquet", found.schema)
    as_parquet(pd.DataFrame({"e": [None, [50.0, 1.0]]}), folder / "new")
    rows = read_new_rows(folder / "new.parquet", found.schema).rows
    assert encode(rows, found.schema, "cpu")[0].tolist() == [0, 0]


def test_threads_read_a_table_as_one_does_and_give_the_first_error(tmp_path, monkeypatch):
    as_csv(base(200, 0), tmp_path / "t")
    plain = Federation(tmp_path / "t.csv").inputs
    monkeypatch.setattr("fedshift.data.tables.features.MANY_ROWS", 1)
    assert Federation(tmp_path / "t.csv").inputs == plain
    as_csv(cells("z", [1], "first")(cells("x", [150], "late")(base(200, 0))), tmp_path / "t")
    with pytest.raises(InputError, match="row 152: 'late'"):
        Federation(tmp_path / "t.csv")
