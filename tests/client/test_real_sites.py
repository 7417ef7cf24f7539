"""What a deployment does for each site: its answer, its log, and being left out or away."""

import json
import re
import shutil
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

import fedshift
from fedshift import queries
from fedshift.__main__ import main
from fedshift.data.schema.misfits import misfits
from fedshift.errors import InputError, RunError
from fedshift.privacy.secure.steps import DEAL
from fedshift.report import console, write_run_report
from fedshift.runs.defaults import resolve
from fedshift.runs.folder import RunFolder
from fedshift.settings import Settings
from fedshift_client.site.folder import run_folder
from fedshift_client.site.status import status_lines
from fedshift_client.site.unchanged import check_unchanged
from fedshift_server.cli import _fresh
from fedshift_server.finished.delivery import absentees, deliver
from real_sites import Sites
from tables import load, patients, read, told_by, without, write, write_sites
from tiny import site

QUICK = {"rounds": 2, "local_steps": 5, "calibration": "none"}
FEDAVG = QUICK | {"method": "fedavg"}
STAMP = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d[+-]\d\d:\d\d \[first-[-\d]{11}[0-9a-f]{8}\] \S"


def clinics(root, before=lambda name, message: None, **changed):
    columns = {name: patients(seed=seed) for seed, name in enumerate("abc")} | changed
    return Sites(write_sites(root / "data", **columns), root, before, label="outcome", id="code")


def log_of(sites, name):
    (folder,) = sites.folder(name).glob("first-*")
    return [event.text for event in RunFolder(folder).events()]


def warnings_of(run):
    return [event.text for event in run.events() if event.kind == "warning"]


def fedshift_says(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture
def no_pages(monkeypatch):
    """They take most of a small run's time."""
    monkeypatch.setattr("fedshift.report.write_run_report", lambda folder, summary: None)


@pytest.fixture(scope="module")
def answered(tmp_path_factory):
    """Site b's test rows have no labels, and an unknown ward. Site c has only test rows."""
    sites = clinics(tmp_path_factory.mktemp("answered"))
    new = without(patients(seed=5), "outcome") | {"ward": ["annexe"] * 60}
    write(sites.data / "b/test.csv", new)
    (sites.data / "c/train.csv").unlink()
    return sites, sites.train(**QUICK)


def test_a_site_gets_predictions_prevalence_interval_and_report(answered):
    sites, run = answered
    for theirs in run.nodes().nodes:
        latest = sites.folder(theirs.node) / "latest"
        assert latest.resolve().name.startswith(f"first-{time.strftime('%Y-%m-')}")
        table = read(latest / "prevalence.csv")
        assert [row["class"] for row in table] == ["ill", "well"]
        exact = [float(row["prevalence"]) for row in table]
        assert exact == pytest.approx(theirs.prevalence, abs=5 / 60 + 1e-6)
        assert len(read(latest / f"predictions/{theirs.node}.csv")) == 60
        assert f"Prevalence of outcome at {theirs.node}" in (latest / "report.html").read_text()


def test_a_sites_warnings_have_details_that_the_coordinator_never_sees(answered):
    sites, run = answered
    detail = "100% of the rows have a category"
    assert detail in (sites.folder("b") / "latest/report.html").read_text()
    assert any(detail in line for line in log_of(sites, "b"))
    told = (run.path / "summary.json").read_text()
    assert "cells in 'ward'" in told and detail not in told


def test_predict_report_and_load_open_a_sites_folder(answered):
    sites, _ = answered
    latest = sites.folder("a") / "latest"
    result = fedshift.load(latest)
    assert result.accuracy > 0.9 and result.history.empty and len(result.predictions) == 60
    lines = fedshift_says("predict", latest, sites.data / "a/test.csv").splitlines()[1:]
    shares = [float(line.split(",")[1]) for line in lines]
    assert shares == pytest.approx(list(result.prevalence.prevalence), abs=1e-5)
    (latest / "report.html").unlink()
    fedshift_says("report", latest)
    assert "at a</h1>" in (latest / "report.html").read_text()


def test_a_deployed_run_names_no_data_set(answered):
    sites, run = answered
    write_run_report(run, run.summary())
    for folder in (run.path, sites.folder("a") / "latest"):
        assert "digits" not in (folder / "config.toml").read_text()
        assert not re.search(r"(on |>)digits", (folder / "report.html").read_text())


def test_status_lists_runs_and_the_latest_answer(answered, monkeypatch):
    sites, _ = answered
    early = sites.folder("a") / "early-0a0b0c0d"  # as the release left a finished run
    for name in ("joined.json", "model.json"):
        write(early / name, {})
    shown = fedshift_says("client", "status", "--dir", sites.folder("a"))
    assert "stopped" in shown and len(re.findall(r"finished +(first|early)-", shown)) == 2
    assert re.search(r"Latest answer: .*first-.*report.html", shown)
    monkeypatch.chdir(sites.root)
    assert "fedshift-a, fedshift-b" in CliRunner().invoke(main, ["client", "status"]).stderr


def test_logs_on_both_sides_carry_the_time_and_the_runs_name(tmp_path, no_pages, capsys):
    with console.watch() as listener:
        clinics(tmp_path).train(listener=listener, **FEDAVG)
    coordinators, sites = (text.splitlines() for text in capsys.readouterr())
    assert any("Round 1/2" in line for line in coordinators)
    assert any("Training in round 1 of 2" in line for line in sites)
    assert all(re.match(STAMP, line) for line in coordinators + sites)
    # This run estimates nothing, and each site still gets a prevalence.
    assert len(read(tmp_path / "fedshift-a/latest/prevalence.csv")) == 2


@pytest.mark.parametrize("name", ["latest", "LATEST", "sent.log", "..", ".work", "../x"])
def test_a_runs_name_cannot_reach_a_sites_own_files(tmp_path, name):
    folder = run_folder(tmp_path, name)
    assert folder.parent == tmp_path and folder.name.lower() != name.lower()


def test_a_site_with_a_missing_column_is_left_out_told_and_joins_once_mended(tmp_path, no_pages):
    def mend(name, message):
        if message.metadata.message_type == queries.TRAIN.kind and name == "b":
            statuses.append("\n".join(status_lines(sites.folder("c"))))
            write_sites(sites.data, c=patients(seed=2))

    sites, statuses = clinics(tmp_path, mend, c=without(patients(seed=2), "cost")), []
    run = sites.train(**FEDAVG)
    assert [record.nodes for record in run.rounds()] == [2, 3]
    (warning,) = (text for text in warnings_of(run) if "Left out" in text)
    assert warning.startswith("Left out c in joining") and "no column 'cost'" in warning
    assert "left out" in statuses[0] and "no column 'cost'" in statuses[0]
    # Its values have no part in the encoding.
    card = json.loads((run.path / "model.json").read_text())
    mean = next(c["mean"] for c in card["data_schema"]["columns"] if c["name"] == "temperature")
    shutil.rmtree(sites.data / "c")
    others = Sites(sites.data, tmp_path / "others", **sites.config).train(**FEDAVG | {"rounds": 1})
    assert f'"mean": {mean}' in (others.path / "model.json").read_text()


def test_a_misfit_is_told_even_if_the_quorum_needs_it(tmp_path):
    sites = clinics(tmp_path, c=without(patients(), "cost"))
    with pytest.raises(InputError, match=r"Only 2 of 3 .* have c mend its data: .*'cost'"):
        sites.train(quorum=1, **FEDAVG)
    assert "no column 'cost'" in log_of(sites, "c")[-1]


def test_a_column_that_most_sites_lack_is_left_out_instead(tmp_path, no_pages):
    run = clinics(tmp_path, a=patients() | {"pulse": range(60)}).train(**FEDAVG | {"rounds": 1})
    assert not run.summary().dropped and any("'pulse'" in text for text in warnings_of(run))


@pytest.mark.parametrize(
    ("columns", "told"),
    [
        (without(patients(), "ward") | {"unit": patients()["ward"]}, "'ward'"),
        (patients() | {"temperature": ["high", "low", "low"] * 20}, "'temperature' holds text"),
        (without(patients(), "ward", "cost"), "'cost', 'ward'"),
    ],
)
def test_most_sites_decide_the_form(tmp_path, columns, told):
    sites = load(write_sites(tmp_path, a=columns, b=patients(), c=patients()))
    found = misfits(told_by(sites)[0])
    assert list(found) == ["a"] and told in str(found["a"])


def test_rows_of_another_shape_are_a_misfit():
    sites = [
        site(name, (20, 20), (5, 5), size) for name, size in zip("abc", (4, 3, 3), strict=True)
    ]
    assert list(misfits(told_by(sites)[0])) == ["a"]


@pytest.mark.parametrize(
    "method",
    [
        {"method": "fedbn", "model": "mlp-bn"},
        {"method": "ccvr", "set": ["samples=50"]},  # its last step changes the shared model
        {"method": "fedrod"},  # and these two's, the site's own
        {"method": "fedbabu"},
    ],
    ids=lambda given: given["method"],
)
def test_a_site_that_was_away_at_the_end_gets_the_same_answer_later(tmp_path, no_pages, method):
    def leave(name, message):
        if message.metadata.message_type == queries.FINISH.kind and name == "c":
            shutil.copytree(sites.folder("c"), tmp_path / "as it left")

    sites = clinics(tmp_path, leave)
    run = sites.train(**QUICK | method | {"adapt": "prior"})
    on_time = sites.folder("c").rename(tmp_path / "on time") / "latest"
    (tmp_path / "as it left").rename(sites.folder("c"))
    assert not absentees(run)

    assert deliver(sites, run, {4: "c"}, pytest.fail) == ["c"]
    for name in ("prevalence.csv", "predictions/c.csv", "model.safetensors", "model.json"):
        assert (sites.folder("c") / "latest" / name).read_bytes() == (on_time / name).read_bytes()
    assert not sites.replies[-1].content


def test_a_delivery_keeps_each_answer_that_the_site_had(tmp_path, no_pages):
    sites = clinics(tmp_path)
    run, latest = sites.train(**FEDAVG), sites.folder("c") / "latest"
    answers = []
    for seed in (7, 8):
        answers.append({p.relative_to(latest): p.read_bytes() for p in latest.glob("**/*.csv")})
        write(sites.data / "c/test.csv", patients(seed=seed))
        assert deliver(sites, run, {4: "c"}, pytest.fail) == ["c"]
    for number, answer in enumerate(answers, 1):
        kept = latest / "earlier" / str(number)
        for name in map(Path, ("prevalence.csv", "predictions/c.csv")):
            assert (kept / name).read_bytes() == answer[name] != (latest / name).read_bytes()
        assert len(fedshift.load(kept).predictions) == 60


def test_a_site_whose_values_change_is_left_out_until_they_are_back(tmp_path, no_pages):
    def change(name, message):
        if steps and (name, message.metadata.message_type) == steps[0][:2]:
            write_sites(sites.data, c=patients(seed=steps.pop(0)[2]))

    sites, steps = clinics(tmp_path, change), [("c", queries.TRAIN.kind, 9), ("c", DEAL, 2)]
    run = sites.train(**FEDAVG)
    assert [record.nodes for record in run.rounds()] == [2, 3]
    assert any("c in round 1: Its training data changed" in text for text in warnings_of(run))
    marks = json.loads((sites.folder("c") / "latest/joined.json").read_text())["fingerprints"]
    assert not any(mark in (sites.folder("c") / "sent.log").read_text() for mark in marks.values())


@pytest.mark.parametrize(
    ("part", "change", "noticed"),
    [
        ("train", lambda c: c | {"temperature": ["41", *c["temperature"][1:]]}, "training"),
        ("train", lambda c: c | {"outcome": ["well", "ill", *c["outcome"][2:]]}, "training"),
        ("train", lambda c: c | {"ward": c["ward"][::-1]}, "training"),
        ("test", lambda c: c | {"cost": c["cost"][::-1]}, "test"),
        ("train", lambda c: dict(reversed(c.items())), None),
    ],
)
def test_joining_again_does_not_hide_a_change(tmp_path, part, change, noticed):
    data, folder = write_sites(tmp_path / "data", a=patients()), tmp_path / "run"
    check_unchanged(load(data)[0], folder, joining=False, using=True)
    write(data / f"a/{part}.csv", change(patients()), lineterminator="\r\n")
    if noticed is None:
        return check_unchanged(load(data)[0], folder, joining=True, using=False)
    with pytest.raises(RunError, match=f"Its {noticed} data changed"):
        check_unchanged(load(data)[0], folder, joining=True, using=False)


def test_a_run_that_the_release_joined_still_has_its_counts_checked(tmp_path):
    (tmp_path / "joined.json").write_text('{"format": 1, "counts": {"0": 4, "1": 5}}')
    with pytest.raises(RunError, match="training data changed"):
        check_unchanged(site("a", (5, 4), (1, 1)), tmp_path, joining=False, using=True)
    check_unchanged(site("a", (4, 5), (1, 1)), tmp_path, joining=False, using=True)


@pytest.mark.parametrize("version", [{"version": "fedshift 9.0"}, {"version": None}])
def test_another_version_is_named_on_both_sides(tmp_path, version):
    def rewrite(name, message):
        plan = json.loads(message.content["config"]["plan"]) | version
        plan["settings"]["a_later_setting"] = 1
        message.content["config"]["plan"] = json.dumps(plan)

    sites = clinics(tmp_path, rewrite)
    with pytest.raises(RunError):
        sites.train(**FEDAVG)
    for text in (warnings_of(RunFolder(tmp_path / "first"))[0], log_of(sites, "a")[-1]):
        assert "versions differ" in text and (version["version"] or "an older one") in text


@pytest.mark.parametrize(("shape", "rows"), [((1, 8, 8), 400), ((5,), 20_000), ((3, 32, 32), 9000)])
def test_a_deployment_trains_as_long_as_a_simulation(shape, rows):
    deployed, simulated = (resolve(s, shape, 3, rows) for s in (_fresh({}), Settings(dataset="x")))
    differing = {name for name, value in deployed if value != getattr(simulated, name)}
    assert differing == {"dataset", "nodes_per_round", "eval_every", "checkpoint_seconds", "quorum"}
