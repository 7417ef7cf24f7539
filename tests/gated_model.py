"""A user's model that can hold a site in the middle of a chosen round, so drills do not race.

While the file that $GATE names exists, and the run that it names has finished enough rounds, a
training step waits.
"""

import json
import os
import time
from pathlib import Path

from torch import nn

from fedshift.models.builders import mlp
from fedshift.runs.folder import RunFolder


def plain(shape, classes):
    return _gated(mlp(shape, classes))


def normalised(shape, classes):
    return _gated(mlp(shape, classes, batch_norm=True))


def large(shape, classes):
    """With one array of 20 MB, more than nginx takes in one request."""
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 80_000), nn.Linear(80_000, classes))


def _gated(model):
    model.register_forward_pre_hook(_wait)
    return model


def _wait(model, _):
    gate = Path(os.environ.get("GATE", ""))
    if model.training and gate.is_file():
        run, in_round = json.loads(gate.read_text())
        if len(RunFolder(Path(run)).rounds()) + 1 == in_round:
            held = gate.with_suffix(".held")
            held.touch()
            while held.exists():
                time.sleep(0.2)
