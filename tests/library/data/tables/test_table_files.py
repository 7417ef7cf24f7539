"""A table gives the same inputs however it was saved, or a message that names the cause."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from fedshift.data.tables.files.reading import read_table
from fedshift.errors import InputError
from tables import joined, model_inputs, patients, without, write, write_sites


def decimal_commas(text):
    return text.replace(",", ";").replace(".", ",")


def each_row(change):
    return lambda text: "".join(f"{change(row)}\n" for row in text.splitlines())


def spaced(row):
    code, rest = row.split(",", 1)
    return f"{code}, {rest.replace(',', ' , ').replace('north wing', 'north  wing')} "


SAVED = {
    "semicolons": decimal_commas,
    "thousands": lambda text: re.sub(r";(\d)(\d{3},)", r";\1.\2", decimal_commas(text)),
    "quoted commas": lambda text: re.sub(r"(\d+)\.(\d+)", r'"\1,\2"', text),
    "tabs": lambda text: text.replace(",", "\t"),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "windows": lambda text: text.replace("\n", "\r\n").encode("cp1252"),
    "utf-16": lambda text: text.replace(",", "\t").encode("utf-16"),
    "title": lambda text: f"Patients, by ward\n\n{text}",
    "padded title": lambda text: f"Patients;;;;;\nExported:;1.2.2024;;;;\n{decimal_commas(text)}",
    "empty rows": each_row(lambda row: f"\n{row}\n,,,,,\n  "),
    "trailing separator": each_row(lambda row: f"{row},"),
    "unnamed index": lambda text: each_row(lambda row: f"7,{row}")(text)[1:],
    "NA": lambda text: text.replace(",,", ",NA,"),
    "question marks": lambda text: text.replace(",,", ",?,"),
    "dashes": lambda text: text.replace(",,", ",-,"),
    "spaces": each_row(spaced),
    "capitals": str.upper,
    "some capitals": lambda text: text.replace("well", "Well", 3),
    "yes and no": lambda text: text.replace("TRUE", "yes").replace("FALSE", "No"),
    "ones and zeros": lambda text: text.replace("TRUE", "1").replace("FALSE", "0"),
    "reversed columns": each_row(lambda row: ",".join(reversed(row.split(",")))),
}


def outcome(folder):
    sites, _, schema = joined(folder)
    ids = [site.test.pool_ids[site.test.picked].tolist() for site in sites]
    return schema.classes, model_inputs(sites, schema), ids


@pytest.fixture
def folder(tmp_path):
    return write_sites(tmp_path, a=patients(80), b=patients(seed=1))


@pytest.mark.parametrize("how", SAVED)
def test_a_site_may_save_its_files_in_its_own_way(folder, how):
    clean = outcome(folder)
    for path in (folder / "b").iterdir():
        content = SAVED[how](path.read_text(encoding="utf-8"))
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    assert outcome(folder) == clean


def test_parquet_equals_csv(folder):
    clean, columns = outcome(folder), patients(seed=1)
    for name in ("temperature", "cost"):
        columns[name] = [float(cell) if cell else None for cell in columns[name]]
    columns["smoker"] = [cell == "TRUE" for cell in columns["smoker"]]
    columns["ward"] = pa.array(columns["ward"]).dictionary_encode()
    for path in list((folder / "b").iterdir()):
        pyarrow.parquet.write_table(pa.table(columns), path.with_suffix(".parquet"))
        path.unlink()
    assert outcome(folder) == clean


def table_of(tmp_path, content, name="t.csv"):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_table(tmp_path / name)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("x,y\n1.234,a\n5,b\n", [1.234, 5]),
        ("x;y\n1.234;0,5\n950;1\n", [1234, 950]),
        ("surgery,x\ntotal,1\npartial,2\ntotal,3\n", [1, 2, 3]),
        ("x;y\n1,234;0,5\n", [1.234]),
        ('x,y\n"1,234",0.5\n"$12,000.50",1\n', [1234, 12000.5]),
        ("x;y\n1 234,5 €;a\n−2;b\n15%;c\n1,5E+03;d\nn/a;e\n", [1234.5, -2, 0.15, 1500, np.nan]),
    ],
)
def test_numbers(tmp_path, content, expected):
    np.testing.assert_array_equal(table_of(tmp_path, content).numbers("x"), expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "t.csv is empty"),
        ("x,y\n\n", "t.csv is empty below its header"),
        ("Title\n\nx,y\n1,2\n\nten,2\n", "t.csv, row 6: 'ten' in column 'x'"),
        ("id,x\na,1\nb,2\n\nTOTAL,3\n", "row 5 begins with 'TOTAL'"),
        ("id,y,x\na,b,1\n,Grand total:,1\n,,\n", "row 3 begins with 'Grand total:'"),
        ("x,y\n1,2\ninf,2\n", "row 3: 'inf'"),
        ("x;y\n950;1\n1.234;2\n", "row 3: '1.234' .* decimal mark or a thousands separator"),
        ("x,y\n1,2\n1,2,3\n1,2\n", "row 3 has 3 cells, and the header in row 1 has 2"),
        ('x,y\n1,"2\n3,4\n', "row 2: a quotation mark is not closed"),
        ("x,X \n1,2\n", "two columns called 'X'"),
        (b"PK\3\4\0\0\0", "not text"),
        (",".join(f"c{n}" for n in range(5001)), "limit of 5,000 columns"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_bad_file_is_named(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        table_of(tmp_path, content).numbers("x")


@pytest.mark.parametrize(
    ("name", "message"),
    [("t.json", "Save it as CSV"), *((f"t.{s}", "cut off") for s in ("parquet", "xlsx", "csv.gz"))],
)
def test_other_formats_are_named(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        table_of(tmp_path, "x,y\n1,2\n", name)


def changed(column, row, cell):
    columns = patients()
    columns[column][row] = cell
    return columns


@pytest.mark.parametrize(
    ("file", "columns", "message"),
    [
        ("train", without(patients(), "outcome"), "b/train.csv has no column 'outcome'"),
        ("train", without(patients(), "cost"), "b/train.csv has no column 'cost', unlike a/"),
        ("test", without(patients(), "cost"), "b/test.csv has no column 'cost'"),
        ("test", without(patients(), "code"), "b/test.csv has no column 'code'"),
        ("train", changed("cost", 4, "high"), "b/train.csv, row 6: 'high' is not a number"),
        ("test", changed("cost", 9, "high"), "b/test.csv, row 11: 'high' is not a number"),
        ("train", changed("cost", 0, "1e39"), "b/train.csv, row 2: .* too large"),
        ("train", patients() | {"outcome": patients()["cost"]}, "b/train.csv holds continuous"),
        ("train", patients() | {"outcome": patients()["code"]}, "b/train.csv has another value"),
    ],
)
def test_a_mistake_is_named_with_its_file(folder, file, columns, message):
    write(folder / "b" / f"{file}.csv", columns)
    with pytest.raises(InputError, match=message):
        joined(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"outcome": ["ill", " ILL"] * 3003}, "'outcome' of .*t.csv holds a single class"),
        ({"outcome": [f"c{n % 1001}" for n in range(6006)]}, "limit is 1,000 classes"),
        ({"outcome": [20 + int(n**0.5) for n in range(6006)]}, "continuous values: 78 different"),
        ({"ward": [f"w{n % 1001}" for n in range(6006)]}, "'ward' .* limit of 1,000 categories"),
    ],
)
def test_labels_and_categories_have_limits(tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        joined(write(tmp_path / "t.csv", patients(6006) | change))
