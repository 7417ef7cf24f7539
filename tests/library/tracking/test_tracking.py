"""`--track`, read back through TensorBoard's and MLflow's own clients."""

import os
import sys
from urllib.parse import quote

import pytest
from click.testing import CliRunner
from mlflow import MlflowClient
from mlflow.telemetry.utils import is_telemetry_disabled

from comparisons import compare, results
from fedshift.__main__ import main
from fedshift.runs.folder import METRICS, RunFolder
from fedshift.runs.records import RoundRecord
from fedshift.settings import Settings
from fedshift.tracking import tracked
from fedshift_sim import launch
from tracked import from_tensorboard

RUN = {"workers": 0, "report": False, "rounds": 5, "local_steps": 1, "nodes": 2, "method": "fedavg"}


def mlflow_runs(store):
    client = MlflowClient(f"sqlite:///{quote(str(store))}/mlflow.db")
    return client, client.search_runs([client.get_experiment_by_name("fedshift").experiment_id])


def from_mlflow(folder):
    client, (run,) = mlflow_runs(folder.path / "mlflow")
    assert run.info.status == ("FINISHED" if folder.finished else "KILLED")
    assert run.data.params["lr"] == str(folder.settings().lr)
    return lambda key: [(m.step, m.value) for m in client.get_metric_history(run.info.run_id, key)]


@pytest.fixture(autouse=True)
def nowhere_else(monkeypatch):
    for name in ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("track", "read"), [("tensorboard", from_tensorboard), ("mlflow", from_mlflow)]
)
def test_each_round_is_there_once_after_a_resume(tmp_path, monkeypatch, track, read):
    def interrupt(event):
        if event.record and event.record.round == 3:  # its checkpoint is that of round 1
            raise KeyboardInterrupt

    monkeypatch.chdir(tmp_path)
    folder = RunFolder(tmp_path / "it's 100%41 sure?")
    with pytest.raises(KeyboardInterrupt):
        launch.start(
            RUN | {"track": track, "checkpoint_seconds": 1e6}, folder.path, False, interrupt
        )
    assert [step for step, _ in read(folder)("loss")] == [1, 2, 3]
    launch.resume(folder, {})
    history = read(folder)
    for key in ("loss", "accuracy"):
        assert history(key) == [(r.round, pytest.approx(getattr(r, key))) for r in folder.rounds()]
    assert history("final/macro_f1") == [(5, pytest.approx(folder.summary().macro_f1))]
    assert list(tmp_path.iterdir()) == [folder.path]


def test_a_round_that_was_given_up_hides_no_later_one_from_a_resumed_tracker(tmp_path):
    folder = RunFolder(tmp_path)
    folder.create(Settings(track="mlflow", lr=0.1))
    for rounds in ([1, 3], [4, 5]):
        with pytest.raises(KeyboardInterrupt), tracked(folder, "run", None, pytest.fail):
            for number in rounds:
                folder.append(METRICS, RoundRecord(round=number, loss=1, nodes=2, seconds=1))
            raise KeyboardInterrupt
    assert [step for step, _ in from_mlflow(folder)("loss")] == [1, 3, 4, 5]


def test_a_comparison_has_one_store_or_the_one_that_the_user_names(tmp_path, monkeypatch):
    same = ("--methods=fedavg", "--lr=0.1,0.2", "--track=mlflow", "--no-report", "--out", tmp_path)
    assert compare(*same).exit_code == 0
    logged = {(row["lr"], float(row["accuracy"])) for row in results(tmp_path)}
    _, runs = mlflow_runs(tmp_path / "mlflow")
    assert {(r.data.params["lr"], r.data.metrics["final/accuracy"]) for r in runs} == logged
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow/mlflow.db")
    elsewhere = tmp_path / "elsewhere"
    launch.start(RUN | {"track": "mlflow"}, elsewhere, False)
    assert len(mlflow_runs(tmp_path / "mlflow")[1]) == 3 and not (elsewhere / "mlflow").exists()
    assert os.environ["MLFLOW_DISABLE_TELEMETRY"] == "true" and is_telemetry_disabled()


def test_a_tracker_that_fails_stops_no_run(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "no-such-scheme://")
    folder = launch.start(RUN | {"track": "mlflow"}, tmp_path, False)
    told = [event.text for event in folder.events() if "Tracking with mlflow" in event.text]
    assert folder.finished and len(told) == 1


@pytest.mark.parametrize("command", ["simulate", "compare", "server run"])
@pytest.mark.parametrize("extra", ["tensorboard", "mlflow"])
def test_a_missing_extra_is_named_before_any_work(tmp_path, monkeypatch, command, extra):
    monkeypatch.setitem(sys.modules, extra, None)
    monkeypatch.setattr("fedshift_server.cli.interrupt_on_signals", lambda: None)
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(main, f"{command} --track {extra}")
    assert result.exit_code == 2 and not list(tmp_path.iterdir())
    assert (
        result.output
        == f"Error: --track {extra} needs an extra: pip install 'fedshift[{extra}]'.\n"
    )
