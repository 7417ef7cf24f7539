"""What each released commit stored opens whole, predicts, reports and resumes, and the commands
and keys remain. Estimates may improve. A failure is mended in the product, never in `stored`.
"""

import csv
import json
import os
import shutil
import signal
import sqlite3
import tomllib
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import click
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from cryptography.hazmat.primitives.asymmetric import ec
from release import cases
from release.server_folder import ADDRESS, write_deployment

from fedshift import load
from fedshift.__main__ import main
from fedshift.deployment.signing import private_text
from fedshift.runs.folder import RunFolder
from fedshift_sim import simulate
from real_sites import Sites
from tiny import distance

STORED = Path(__file__).parent / "stored"
INTERFACE = json.loads(STORED.with_name("interface.json").read_text())
FIRST, *_, LAST = cases.RELEASES
TOLERANCE = 1e-3  # other CPUs round differently


def runs(kind):
    return [(commit, run) for commit, each in cases.RELEASES.items() for run in getattr(each, kind)]


@pytest.fixture
def commit():
    return FIRST


@pytest.fixture
def stored(commit, tmp_path, monkeypatch):
    """Work in a copy of the folder that the commit left."""
    shutil.copytree(STORED / commit, tmp_path, symlinks=True, dirs_exist_ok=True)
    shutil.copytree(STORED / "data", tmp_path / "data")
    for path in [*tmp_path.rglob("*.toml"), *tmp_path.rglob("*.json")]:
        path.write_text(path.read_text().replace(cases.ROOT, str(tmp_path)))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path


@pytest.fixture
def deployment(stored):
    """The deployment commands set variables and signal handlers, which must not outlast a test."""
    write_deployment(stored, [stored / "default", stored / "scaffold"])
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    with patch.dict(os.environ):
        yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


def fedshift(command, status=0):
    result = CliRunner().invoke(main, command, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def text(*parts):
    return Path(*parts).read_text("utf-8")


def assert_settings_hold(run, config):
    now = RunFolder(Path(run)).settings().model_dump()
    for key, value in tomllib.loads(config).items():
        assert key == "format" or now[key.replace("-", "_")] == value, key


def assert_went_on(commit, run):
    """A run that began again would have other times for its first rounds."""
    now, before = (
        [json.loads(line)["seconds"] for line in text(root, run, "metrics.jsonl").splitlines()]
        for root in (".", STORED / commit)
    )
    assert now[: cases.STOPPED_AFTER] == before and len(now) == load(run).rounds > len(before)


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("[!.]*.*")}


@pytest.mark.parametrize(("commit", "run"), runs("finished"))
def test_a_run_opens_whole(stored, run):
    result, summary = load(run), json.loads(text(run, "summary.json"))
    assert result.model_dump(mode="json").items() >= summary.items()
    assert_settings_hold(run, text(run, "config.toml"))
    assert len(result.history) == result.rounds
    assert len(result.predictions) == sum(
        node.test_rows for node in RunFolder(Path(run)).nodes().nodes
    )
    assert f"{result.accuracy:.3f}" in result._repr_html_()


@pytest.mark.parametrize(
    ("commit", "run"), [each for each in runs("finished") if "images" not in each]
)
def test_a_run_predicts_with_the_model_that_it_stored(stored, run):
    """The model's own probabilities rest on no estimate, and are those that the run wrote."""
    path, settings = min(Path(run, "predictions").iterdir()), RunFolder(Path(run)).settings()
    then = pd.read_csv(path, index_col="patient").filter(like="plain:")
    table = "data/timed.csv" if settings.time else "data/pooled.csv"
    rows = pd.read_csv(table, index_col="patient").loc[then.index].drop(columns="diagnosis")
    rows.to_csv("rows.csv")
    printed = fedshift(f"predict {run} rows.csv --site {path.stem} --out now.csv").stdout
    now = pd.read_csv("now.csv", index_col="patient")
    np.testing.assert_allclose(now[then.columns], then, atol=TOLERANCE)
    shares = [float(row["prevalence"]) for row in csv.DictReader(printed.splitlines())]
    assert len(shares) == 3 and sum(shares) == pytest.approx(1, abs=TOLERANCE)


def test_a_run_on_images_predicts(stored):
    then = pd.read_csv("images/predictions/node-0.csv", index_col="row").filter(like="plain:")
    np.savez("rows.npz", x=np.load("data/images.npz")["x_test"][then.index - 1])
    fedshift("predict images rows.npz --out now.csv")
    np.testing.assert_allclose(pd.read_csv("now.csv")[then.columns], then, atol=TOLERANCE)
    fedshift("predict images data/new-images --out pictures.csv")
    assert len(pd.read_csv("pictures.csv")) == 5


@pytest.mark.parametrize(("commit", "run"), runs("finished"))
def test_a_run_reports(stored, run, monkeypatch):
    if run != "timed":  # drawing takes most of the time
        monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    fedshift(f"report {run}")
    assert f"{load(run).accuracy:.3f}" in text(run, "report.html")


@pytest.mark.parametrize(("commit", "run"), runs("interrupted"))
def test_an_interrupted_run_resumes(stored, commit, run):
    config = text(run, "config.toml")
    fedshift(f"resume {run}")
    assert_went_on(commit, run)
    assert_settings_hold(run, config)
    assert load(run).accuracy > 0.5


@pytest.mark.parametrize("commit", [LAST])
@pytest.mark.parametrize(
    ("run", "cause"),
    [
        ("repeated", "share their --id"),
        ("repeated-apart", "share their --id"),
        ("minus-one", "'-1' was a class"),
    ],
)
def test_a_run_whose_rows_are_now_read_otherwise_says_why_and_stays_whole(stored, run, cause):
    before, config = files(run), text(run, "config.toml")
    assert cause in fedshift(f"resume {run}", status=2).stderr
    assert_settings_hold(run, config)
    assert [path.name for path, now in files(run).items() if now != before[path]] in (
        [],
        ["config.toml"],
    )
    assert files(run).keys() == before.keys()
    fedshift(f"simulate --config {run}/config.toml --out again")
    assert len(RunFolder(Path("again")).nodes().classes) == 3


def test_a_run_reruns_from_its_config(stored):
    """FedBN's shared weights rest on no estimate."""
    fedshift("simulate --config fedbn-olsa/config.toml --adapt none --out again")
    assert distance(Path("again"), Path("fedbn-olsa")) < TOLERANCE


def test_a_settings_file_means_what_it_did(stored):
    fedshift("simulate --config settings.toml --out again")
    now = RunFolder(Path("again")).settings()
    published = ("local", False, "equal", 0.05)
    assert (now.predictor, now.safeguards, now.class_parts, now.lr) == published


@pytest.mark.parametrize("commit", cases.RELEASES)
def test_a_comparison_reports_and_goes_on(stored, commit, monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    done = {path: text(path) for path in Path("comparison").glob("runs/*/summary.json")}
    [stopped] = Path("comparison").glob("runs/*/checkpoint.safetensors")
    fedshift("report comparison")
    page = text("comparison", "report.html")
    assert done and "1 unfinished" in page
    assert all(f"{json.loads(each)['accuracy']:.3f}" in page for each in done.values())

    flags = cases.RELEASES[commit].comparison
    fedshift(f"compare {flags} {cases.EVERY_ROUND} --out comparison")
    assert {path: text(path) for path in done} == done
    assert_went_on(commit, stopped.parent)
    assert set(pd.read_csv("comparison/results.csv").status) == {"finished"}
    assert "Δ FedAvg" in text("comparison", "results.md")


def test_a_study_keeps_its_draws(stored):
    Path("study", "results.csv").unlink()
    assert "Running" not in fedshift(f"{cases.STUDY} --out study").output
    now, then = (pd.read_csv(Path(root, "study/results.csv")) for root in (".", STORED / FIRST))
    pd.testing.assert_frame_equal(now[then.columns], then)


@pytest.mark.parametrize("commit", [LAST])
def test_a_deployment_and_its_sites_report_and_predict(stored, monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    for run, words in (("deployed", "Totals over 3 sites"), ("fedshift-north/latest", "at north")):
        fedshift(f"report {run}")
        assert words in text(run, "report.html")
    fedshift("predict fedshift-north/latest data/clinics/north/test.csv --out now.csv")
    then = pd.read_csv("fedshift-north/latest/predictions/north.csv").filter(like="plain:")
    np.testing.assert_allclose(pd.read_csv("now.csv")[then.columns], then, atol=TOLERANCE)


@pytest.mark.parametrize("commit", [LAST])
def test_a_deployment_resumes_with_its_sites_journals_and_ledgers(stored, commit, monkeypatch):
    def own_key(name, message):
        if not (key := stored / f"{name}.key").exists():
            key.write_text(private_text(ec.generate_private_key(ec.SECP384R1())))
        sites.config["key"] = key.read_text()

    def kept():
        [path] = Path("fedshift-north").glob("deployed-stopped-*/secure.sqlite")
        with closing(sqlite3.connect(path)) as journal:
            lines = set(journal.execute("SELECT * FROM journal WHERE key != 'format'"))
        return lines, json.loads(text("fedshift-north/ledger.json"))["runs"]

    monkeypatch.setattr("fedshift.report.write_run_report", lambda folder, summary: None)
    lines, [entry, begun] = kept()
    sites = Sites(stored / "data/clinics", stored, own_key, label="diagnosis", id="patient")
    sites.train("deployed-stopped")
    assert_went_on(commit, "deployed-stopped")
    more_lines, [same, ended] = kept()
    entry["answers"]["scores"] += [0, 0]  # the unlabelled rows and the doubt, which it lacked
    assert lines < more_lines and same.items() >= entry.items()
    assert (
        begun["spent"] < ended["spent"] <= 50
        and ended["answers"].items() >= begun["answers"].items()
    )
    status = " ".join(fedshift("client status --dir fedshift-north").stdout.split())
    assert f"finished {entry['run']}" in status and f"{entry['spent']:.3g} {entry['run']}" in status


def test_a_server_folder_lists_enrolls_and_revokes(deployment):
    def status():
        return " ".join(fedshift("server status").stdout.split())

    assert ADDRESS in status() and "offline north" in status()
    assert f"finished {Path.cwd() / 'default'}" in status()
    assert f"interrupted {Path.cwd() / 'scaffold'}" in status()

    fedshift("server enroll south")
    north, south = (tomllib.loads(text(f"{name}.bundle")) for name in ("north", "south"))
    assert (south["address"], south["authority"]) == (north["address"], north["authority"])
    fedshift("server revoke north")
    assert "offline south" in status() and "offline north" not in status()


def test_a_site_reads_its_bundle(deployment):
    """A site checks its bundle, then its data, and only then dials."""
    command = "client start north.bundle --data data/clinics/north --label absent"
    assert "absent" in fedshift(command, status=2).stderr
    Path("north.bundle").write_text(text("north.bundle").replace("OPENSSH", "OTHER"))
    assert "north.bundle is damaged" in fedshift(command, status=2).stderr


@pytest.mark.parametrize("words", INTERFACE["commands"])
def test_every_flag_and_choice_remains(words):
    command = main
    for word in words.split():
        command = command.get_command(click.Context(command), word)
    options = {flag: each for each in command.params for flag in each.opts + each.secondary_opts}
    for flag, *choices in map(str.split, INTERFACE["commands"][words]):
        assert flag in options
        for choice in choices:
            assert options[flag].type.convert(choice, None, None) == choice


@pytest.mark.parametrize(
    ("command", "head", "keys"),
    [
        ("simulate", "", INTERFACE["settings"]),
        ("compare", "", INTERFACE["comparison"]),
        *(("compare", f"study = '{name}'", keys) for name, keys in INTERFACE["studies"].items()),
    ],
)
def test_every_settings_key_remains(stored, command, head, keys):
    """A known key is refused for its value, and an unknown one for its name."""
    for key in keys:
        Path("key.toml").write_text(f"format = 1\n{head}\n{key} = [[]]")
        refusal = fedshift(f"{command} --config key.toml", status=2).stderr
        assert f"{key} cannot be" in refusal or f"--{key} takes" in refusal


def test_every_summary_key_remains(stored):
    quick = {"workers": 0, "device": "cpu", "report": False, "rounds": 2, "local_steps": 1}
    summary = simulate(out="new", dataset="data/images.npz", nodes=2, method="fedavg", **quick)
    written = json.loads(text("new", "summary.json"))
    for key in INTERFACE["summary"]:
        assert getattr(summary, key) == written[key]
