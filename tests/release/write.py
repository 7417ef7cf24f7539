"""Writes `stored/COMMIT` with that commit's own code. From a `git archive` of it:

    PYTHONPATH=.:client:server:simulations:tests python PATH/TO/write.py COMMIT

It uses the internals of the commits in `cases.RELEASES`, and may not run on later code.
"""

import json
import os
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import cases
import click
import numpy as np
import pandas as pd
from click.testing import CliRunner
from PIL import Image

from fedshift.__main__ import main
from fedshift.runs.records import Summary
from fedshift.settings import Settings, dashed
from fedshift_server.coordinator import Coordinator
from fedshift_sim.studies.settings import OlsaStudySettings, RatioStudySettings

HERE = Path(__file__).resolve().parent
STORED = HERE / "stored"
FIRST, *_, LAST = cases.RELEASES
CLASSES = np.array(["cold", "flu", "well"])
SETTINGS = """\
format = 1
dataset = "data/clinics"
label = "diagnosis"
id = "patient"
rounds = 4
local-steps = 4
predictor_steps = 20
workers = 0
device = "cpu"
report = false
"""
STUDY = """\
format = 1
study = "vrls-ratio"
dataset = "data/images.npz"
device = "cpu"
train-rows = 40
validation-rows = 40
test-rows = 30
fewest-rows = 4
predictor-steps = 10
batch-size = 16
trials = 2
test-alphas = [1]
test-sizes = [30]
zetas = [0]
"""


def table(rng, counts, prefix):
    """Two measures, one with blanks, and a category. The classes overlap."""
    labels = rng.permutation(np.repeat(np.arange(3), counts))
    fever, pulse = rng.normal(np.array([[1.5, 0], [2, 2], [0, 0.5]])[labels], 0.8).T
    return pd.DataFrame(
        {
            "patient": [f"{prefix}{number}" for number in range(len(labels))],
            "fever": (37 + fever).round(1),
            "pulse": np.where(rng.random(len(labels)) < 0.1, np.nan, (70 + 8 * pulse).round()),
            "cough": np.where(rng.random(len(labels)) < 0.2 + 0.5 * (labels == 0), "dry", "wet"),
            "diagnosis": CLASSES[labels],
        }
    )


def pictures(rng, count):
    """A class is a bright band of rows, under noise."""
    labels = np.arange(count) % 3
    band = np.arange(12)[:, None] // 4 == labels[:, None, None]
    return (60 * band + 60 * rng.integers(4, size=(count, 12, 12))).astype(np.uint8), labels


def write_data():
    rng, pooled = np.random.default_rng(0), []
    for turn, name in enumerate(("north", "south", "west")):
        folder = Path("data/clinics", name)
        folder.mkdir(parents=True)
        for part, counts in (("train", [40, 25, 15]), ("test", [5, 10, 25])):
            rows = table(rng, np.roll(counts, turn), f"{name[0]}-{part}-")
            rows.to_csv(folder / f"{part}.csv", index=False)
            pooled.append(rows.assign(clinic=name))
    pd.concat(pooled).to_csv("data/pooled.csv", index=False)
    table(rng, [6, 18, 6], "new-").drop(columns="diagnosis").to_csv("data/new.csv", index=False)
    (x_train, y_train), (x_test, y_test) = pictures(rng, 150), pictures(rng, 60)
    arrays = {"x_train": x_train, "y_train": y_train, "x_test": x_test, "y_test": y_test}
    np.savez_compressed("data/images.npz", **arrays)
    Path("data/new-images").mkdir()
    for number, pixels in enumerate(pictures(rng, 5)[0]):
        Image.fromarray(pixels).save(f"data/new-images/{number}.png")
    write_variants(pd.concat(pooled), rng)


def write_variants(pooled, rng):
    timed = pd.concat(
        table(rng, [50, 40, 50], name).assign(clinic=name, day=rng.permutation(140))
        for name in ("north", "south", "west")
    )
    timed.to_csv("data/timed.csv", index=False)
    twice = pooled.assign(patient=np.arange(len(pooled)) // 2)
    twice.to_csv("data/repeated.csv", index=False)
    for name, rows in twice.drop(columns="clinic").groupby(twice.clinic.to_numpy()):
        Path("data/repeated", name).mkdir(parents=True)
        rows[:80].to_csv(f"data/repeated/{name}/train.csv", index=False)
        rows[80:].to_csv(f"data/repeated/{name}/test.csv", index=False)
    codes = np.where(rng.random(len(pooled)) < 0.15, -1, CLASSES.searchsorted(pooled.diagnosis))
    pooled.assign(diagnosis=codes).to_csv("data/minus-one.csv", index=False)


def run(command, status=0):
    result = CliRunner().invoke(main, command, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stdout


def stopping(spared=None):
    tell = Coordinator._tell

    def stop(self, event):
        tell(self, event)
        due = event.record and event.record.round == cases.STOPPED_AFTER
        if due and self.settings.method != spared:
            raise KeyboardInterrupt

    return patch.object(Coordinator, "_tell", stop)


def interrupt(command, spared=None):
    with stopping(spared):
        run(f"{command} {cases.EVERY_ROUND}", status=130)


def deploy(root):
    """Real sites' folders, with a journal and a ledger each."""
    from cryptography.hazmat.primitives.asymmetric import ec

    from fedshift.deployment.signing import private_text
    from real_sites import Sites

    def own_key(name, message):
        if not (key := root / f".{name}.key").exists():
            key.write_text(private_text(ec.generate_private_key(ec.SECP384R1())))
        sites.config["key"] = key.read_text()

    sites = Sites(root / "data/clinics", root, own_key, label="diagnosis", id="patient")
    settings = {"secure": True, "epsilon": 50, "local_steps": 2, "device": "cpu"}
    sites.train("deployed", rounds=2, **settings)
    with stopping(), suppress(KeyboardInterrupt):
        sites.train("deployed-stopped", rounds=5, **settings)


def store(root, target):
    """Less the pages, the locks, and the checkpoints that finished runs no longer need."""
    shutil.rmtree(target, ignore_errors=True)
    ignored = shutil.ignore_patterns(".*", "*.html", "figures", "data")
    shutil.copytree(root, target, symlinks=True, ignore=ignored)
    for summary in target.rglob("summary.json"):
        summary.with_name("checkpoint.safetensors").unlink(missing_ok=True)
    for path in target.rglob("*.*"):
        if path.suffix in (".toml", ".json", ".jsonl"):
            path.write_text(path.read_text().replace(str(root), cases.ROOT))


def options(command, words=()):
    """Each command, with each of its flags and the flag's choices."""
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from options(command.get_command(context, name), (*words, name))
        return
    flags = [
        " ".join([flag, *getattr(option.type, "choices", [])])
        for option in command.params
        if isinstance(option, click.Option)
        for flag in option.opts + option.secondary_opts
    ]
    yield " ".join(words), flags


def interface():
    def keys(model):
        return [dashed(name) for name in model.model_fields if name != "study"]

    return {
        "commands": dict(options(main)),
        "settings": keys(Settings),
        "comparison": ["methods", "variants", "nodes", "seeds"],
        "studies": {"olsa": keys(OlsaStudySettings), "vrls-ratio": keys(RatioStudySettings)},
        "summary": list(Summary.model_fields),
    }


def write(commit, root):
    release = cases.RELEASES[commit]
    write_data()
    shutil.copytree("data", STORED / "data", dirs_exist_ok=True)
    for name, flags in release.finished.items():
        run(f"simulate {flags} --out {name}")
    for name, flags in (release.interrupted | release.read_otherwise).items():
        interrupt(f"simulate {flags} --out {name}")
    interrupt(f"compare {release.comparison} --out comparison", spared="fedavg")
    if commit == FIRST:
        Path("settings.toml").write_text(SETTINGS)
        Path("study.toml").write_text(STUDY)
        run(f"{cases.STUDY} --out study")
    if commit == LAST:
        deploy(root)
        (HERE / "interface.json").write_text(json.dumps(interface(), indent=1) + "\n")
    store(root, STORED / commit)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["HOME"] = str(Path.cwd())  # data-dir is stored as an absolute path
        write(sys.argv[1], Path.cwd())
