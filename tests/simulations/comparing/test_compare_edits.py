"""A comparison runs again what an edit of the user's code has made stale, and nothing else."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch

from fedshift.errors import InputError
from fedshift.formats import Format
from fedshift.runs.compared import Comparison
from fedshift.runs.folder import read_record
from fedshift.runs.handover import named
from fedshift.settings import Settings
from fedshift.support import plugins
from fedshift_sim import compare
from fedshift_sim.comparing.own_code import code_digest
from tiny import QUICK, distance

SHORT = QUICK | {"nodes": 2, "scenario": "iid", "calibration": "none"}
FILES = {
    "edited_helper": "WIDTH = 8\nDEPTH = 1\n",
    "edited_lazily": "def act():\n    return 'ReLU'\n",
    "edited": """
import functools, threading, fedshift, numpy as np, torch
from edited_helper import WIDTH

POWER, KINDS, LOCK, TABLE = 1.0, {"a", "b", "c"}, threading.Lock(), np.array([3, 4])

@functools.cache
def power(extra=0):
    return POWER + extra

class Base(fedshift.Method):
    @property
    def scale(self):
        return 2

class Mine(Base):
    def weight(self, node):
        with LOCK:
            return self.scale * node.counts.sum() ** power() + len(KINDS) + TABLE[0]

class Net(torch.nn.Sequential):
    def __init__(self, shape, classes):
        from edited_lazily import act
        layers = torch.nn.Linear(64, WIDTH), getattr(torch.nn, act())()
        super().__init__(torch.nn.Flatten(), *layers, torch.nn.Linear(WIDTH, classes))

def estimate(probs, source):
    return probs.mean(0) * 1

def unused():
    return 5  # a comment
""",
}
OWN = Settings(method="edited:Mine", model="edited:Net", estimator="edited:estimate")


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Writes the modules with one replacement, as a new process would find them."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(old="", new=""):
        assert any(old in text for text in FILES.values())
        for name, text in FILES.items():
            (tmp_path / f"{name}.py").write_text(text.replace(old, new))
            sys.modules.pop(name, None)

    write()
    yield write
    write()


@pytest.mark.parametrize(
    ("old", "new", "counts"),
    [
        ("** power()", "* power()", True),
        ("= 1.0,", "= 0.5,", True),
        ("extra=0", "extra=1", True),
        ("return 2", "return 3", True),
        ('"c"', '"d"', True),
        ("[3, 4]", "[3, 5]", True),
        ("WIDTH = 8", "WIDTH = 9", True),
        ("ReLU", "Tanh", True),
        ("mean(0) * 1", "mean(0) * 2", True),
        ("return 5", "return 6", False),
        ("DEPTH = 1", "DEPTH = 2", False),
        ("class Base", "# moved down\n\nclass Base", False),
    ],
)
def test_which_edits_count(edit, old, new, counts):
    before = code_digest(OWN)
    edit(old, new)
    assert (code_digest(OWN) != before) == counts


def test_another_process_finds_the_same_digest(edit, tmp_path):
    script = (
        "from fedshift.settings import Settings\n"
        "from fedshift_sim.comparing.own_code import code_digest\n"
        f"print(code_digest(Settings(**{OWN.model_dump(exclude_defaults=True)})))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert printed.strip() == code_digest(OWN) and code_digest(Settings()) is None


def test_objects_count_with_their_weights_and_closures():
    def digest(model):
        objects = {}
        settings = Settings(**named({"model": model}, objects))
        with plugins.handing(objects):
            return code_digest(settings)

    def module(bias):
        layer = torch.nn.Linear(2, 2)
        torch.nn.init.zeros_(layer.weight), torch.nn.init.constant_(layer.bias, bias)
        return torch.nn.Sequential(layer)

    def builder(width):
        return lambda: torch.nn.Linear(2, width)

    for make in (module, builder):
        assert digest(make(1)) == digest(make(1)) != digest(make(2))


def test_only_the_edited_rows_run_again(edit, tmp_path):
    def call(out="out"):
        rows = compare(methods=["fedavg", "edited:Mine"], out=tmp_path / out, **SHORT)
        return [tmp_path / out / folder for folder in rows.folder], rows.seconds.tolist()

    _, first = call()
    assert call()[1] == first
    edit("self.scale * node.counts.sum()", "node.counts[0]")
    (_, own), second = call()
    assert second[0] == first[0] and second[1] != first[1]
    assert distance(own, call("fresh")[0][1]) == 0 and call()[1] == second

    # As the release stored it: its code is unknown, and a still earlier one names no defaults.
    path = tmp_path / "out/comparison.json"
    stored = json.loads(path.read_text()) | {"format": 4}
    for run in stored["runs"]:
        del run["code"]
    path.write_text(json.dumps({key: stored[key] for key in stored.keys() - {"defaults"}}))
    assert read_record(path, Comparison, Format.COMPARISON).defaults == 1
    path.write_text(json.dumps(stored | {"format": Format.COMPARISON.version}))
    third = call()[1]
    assert third[0] == first[0] and third[1] != second[1]


def test_edited_rows_are_refused(tmp_path):
    x = np.random.default_rng(0).normal(size=(100, 2))
    same = SHORT | {"methods": "fedavg", "lr": 0.1, "out": tmp_path}
    first = compare((x, x[:, 0] > 0), **same)
    assert compare((x, x[:, 0] > 0), **same).equals(first)
    for more in ({}, {"lr": [0.1, 0.3]}, {"methods": "scaffold"}, {"seed": 5}):
        with pytest.raises(InputError, match=r"rows changed.*another --out"):
            compare((x, x[:, 1] > 0), **same | more)


def test_an_edited_partition_is_refused(tmp_path):
    def call(cut):
        train = {"a": [*range(cut)], "b": [*range(cut, 100)]}
        (tmp_path / "dealt.json").write_text(json.dumps({"train": train, "test": [100, 101]}))
        dealt = {"partition": str(tmp_path / "dealt.json"), "calibration": "none"}
        return compare(methods="fedavg", out=tmp_path / "out", **QUICK | dealt)

    assert call(50).equals(call(50))
    with pytest.raises(InputError, match=r"dealt\.json .*rows changed"):
        call(60)
