"""From users' files to predictions, in the run and with `fedshift predict` afterwards."""

import csv
import shutil

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from fedshift.__main__ import main
from fedshift.data.sites import whole
from fedshift.runs.predictions import predictions_csv
from tables import patients, read, without, write, write_sites

COLUMNS = {"label": "outcome", "id": "code"}
CLASSES = ("=1+1", "ill", "well")
IDS = ["007", " 1e3 ", "NA", "=1+1", 'a,"b"\nc', "Zoë", "007"]


def predict(*arguments):
    return CliRunner().invoke(main, ["predict", *map(str, arguments)])


def test_the_file_follows_the_adapted_probabilities_and_numbers_the_rows():
    rows = whole(np.zeros((3, 1)), np.zeros(3), ("x",)).subset(np.array([0, 2]))
    plain, adapted = np.array([[0.6, 0.4], [1 / 3, 2 / 3]]), np.array([[0.25, 0.75], [1, 0]])
    [written] = predictions_csv(rows, ("-1", "@b"), plain, adapted)
    assert written.decode().splitlines() == [
        '"row","predicted","plain:-1","plain:@b","adapted:-1","adapted:@b"',
        '1,"\'@b",0.6,0.4,0.25,0.75',
        '3,"-1",0.333333,0.666667,1,0',
    ]
    [written] = predictions_csv(rows, "ab", plain, None)
    assert written.decode().splitlines()[1] == '1,"a",0.6,0.4'


def test_a_folder_of_tables_gives_predictions_now_and_next_month(tmp_path, run):
    data = write_sites(tmp_path / "data", a=patients(300, 0, CLASSES), b=patients(90, 1, CLASSES))
    write(data / "b/train.csv", patients(200, 2, CLASSES[:2]))
    new = without(patients(90, 1, CLASSES), "outcome")
    new["code"][: len(IDS)] = IDS
    write(data / "b/test.csv", new)
    folder = run(dataset=str(data), rounds=10, local_steps=10, **COLUMNS)

    a, b = folder.nodes().nodes
    assert a.accuracy > 0.9 and b.accuracy is None
    assert b.train_mix[2] == 0 and b.prevalence[2] == pytest.approx(1 / 3, abs=0.1)
    rows = read(folder.path / "predictions/b.csv")
    assert [row["code"] for row in rows] == [code.replace("=", "'=") for code in new["code"]]
    predicted = np.array([row["predicted"] for row in rows])
    assert (predicted == ["'=1+1", "ill", "well"] * 30).mean() > 0.9

    shutil.rmtree(data)
    moved = shutil.move(folder.path, tmp_path / "moved")
    month = write(tmp_path / "month.csv", dict(reversed(new.items())), delimiter=";")
    result = predict(moved, month, "--site", "b", "--out", tmp_path / "out.csv")
    assert read(tmp_path / "out.csv") == rows
    printed = list(csv.DictReader(result.stdout.splitlines()))
    assert [row["class"] for row in printed] == ["'=1+1", "ill", "well"]
    for column, field in {"prevalence": b.prevalence, "low": b.prevalence_low}.items():
        assert [float(row[column]) for row in printed] == pytest.approx(field, abs=1e-5)


def test_predict_names_mistakes_and_overwrites_nothing(tmp_path, run):
    folder = run(dataset=str(write_sites(tmp_path / "data", a=patients())), **COLUMNS).path
    good, out = tmp_path / "data/a/test.csv", tmp_path / "out.csv"
    out.write_text("mine")
    wordy = write(tmp_path / "wordy.csv", patients() | {"cost": ["1", "much"] * 30})
    for arguments, message in [
        ((folder, good, "--out", out), "add --overwrite"),
        ((folder, good, "--out", good, "--overwrite"), "would replace the input"),
        ((folder, write(tmp_path / "x.csv", without(patients(), "ward"))), "no column 'ward'"),
        ((folder, wordy), "wordy.csv, row 3: 'much'"),
        ((folder, tmp_path / "data"), "needs a CSV or Parquet file"),
        ((folder, tmp_path / "gone.csv"), "no file or folder"),
        ((folder, good, "--site", "z"), "no site called z"),
        ((tmp_path, good), "not a finished run"),
    ]:
        result = predict(*arguments)
        assert result.exit_code == 2 and message in result.stderr
    assert out.read_text() == "mine"

    odd = write(tmp_path / "odd.csv", without(patients(), "code") | {"ward": ["N"] * 60})
    warnings = predict(folder, odd, "--out", out, "--overwrite").stderr
    assert "numbered from 1" in warnings and "'ward', 100% of the rows" in warnings
    assert [row["row"] for row in read(out)] == [str(row) for row in range(1, 61)]


@pytest.mark.parametrize("own_model", [{"method": "fedbn", "adapt": "prior"}, {"adapt": "olsa"}])
def test_a_site_with_a_path_for_a_name_stays_inside_and_finds_its_model(tmp_path, run, own_model):
    columns = patients(200) | {"town": ["../../x"] * 100 + ["Oslo"] * 100}
    table = write(tmp_path / "all.csv", columns)
    folder = run(dataset=str(table), site="town", **COLUMNS, **own_model).path
    assert sorted(tmp_path.iterdir()) == [table, folder]
    [file] = (path for path in (folder / "predictions").iterdir() if path.name != "Oslo.csv")
    rows = read(file)

    picked = [columns["code"].index(row["code"]) for row in rows]
    again = write(table, {name: [cells[row] for row in picked] for name, cells in columns.items()})
    for site in ("../../x", "Oslo"):
        predict(folder, again, "--site", site, "--out", tmp_path / "out.csv", "--overwrite")
        assert (read(tmp_path / "out.csv") == rows) == (site == "../../x")


def test_a_run_on_images_predicts_for_images_of_any_size_and_for_arrays(tmp_path, run):
    rng = np.random.default_rng(0)
    for name, level in {"dark": 0, "light": 150}.items():
        for part in ("train", "test"):
            (tmp_path / "data" / part / name).mkdir(parents=True)
            for row, pixels in enumerate(rng.integers(level, level + 100, (40, 8, 8), np.uint8)):
                Image.fromarray(pixels).save(tmp_path / f"data/{part}/{name}/{row}.png")
    folder = run(dataset=str(tmp_path / "data"), scenario="iid", nodes=2).path
    (tmp_path / "new").mkdir()
    Image.new("RGB", (30, 20), (200,) * 3).save(tmp_path / "new/a.jpg")
    Image.new("L", (8, 8), 50).save(tmp_path / "new/b.png")
    np.savez(tmp_path / "new.npz", x=np.stack([np.full((8, 8), 200), np.full((8, 8), 50)]))
    for file, ids in {"new": ["a.jpg", "b.png"], "new.npz": ["1", "2"]}.items():
        predict(folder, tmp_path / file, "--out", tmp_path / "out.csv", "--overwrite")
        found = [tuple(row.values())[:2] for row in read(tmp_path / "out.csv")]
        assert found == list(zip(ids, ["light", "dark"], strict=True))
