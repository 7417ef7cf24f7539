"""Every built-in model and method on the device, against the CPU's plain loop."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fedshift.learning.training import Job, Recipe
from fedshift.methods import BUILT_IN
from fedshift.models.builders import MODELS
from fedshift.models.flat import fresh_model
from fedshift.privacy.dp import sgd
from fedshift.settings import CROSS_FIT, FOLDS
from fedshift.shift.likelihood import uniform
from fedshift.support.arrays import Floats
from fedshift.support.randomness import Randomness
from gpu_check.federation import Federation, images, split

CLASSES, SIDE, ROWS = 3, 12, 120
SHORT = {
    "nodes": 3, "rounds": 2, "local_steps": 2, "batch_size": 8, "lr": 0.01, "momentum": 0.9,
    "augment": "shift-flip", "method": "fedavg", "model": "mlp",
}  # fmt: skip
OLSA = {"adapt": "olsa", "olsa_steps": 2}
TOLERANCE = 0.02  # of each gap; an array that fails to train leaves a gap of 1
CPU = torch.device("cpu")


class Recurrent(nn.Module):
    """As a user's model: with frozen layers, and with weights that cuDNN moves."""

    def __init__(self, shape: tuple[int, ...], classes: int) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(shape[0], 1, 1), nn.BatchNorm2d(1))
        self.stem.requires_grad_(False)
        self.reader, self.head = nn.GRU(shape[-1], 8, batch_first=True), nn.Linear(8, classes)

    def forward(self, images: Tensor) -> Tensor:
        self.reader.flatten_parameters()
        return self.head(self.reader(self.stem(images)[:, 0])[0][:, -1])


class Outcome(NamedTuple):
    losses: Floats
    moves: Floats  # of the first node's weights
    logits: Floats


def cases() -> Iterator[tuple[str, dict[str, Any]]]:
    """Each one's settings, as `simulate` takes them."""
    yield CROSS_FIT, {"model": CROSS_FIT, "augment": "none"}
    for model in sorted(MODELS.keys() - {CROSS_FIT}):
        # At the usual rate, so deep a model magnifies rounding errors to near the tolerance.
        yield model, {"model": model} | ({"lr": 1e-4} if model == "resnet18" else {})
    for method in BUILT_IN:
        yield method, {"method": method, "model": "mlp-bn" if method == "fedbn" else "mlp"}
    yield "one step, fused", {"model": "lenet", "local_steps": 1}
    # Only nodes of one size are stacked by epochs.
    yield "epochs", {"local_steps": None, "local_epochs": 1, "holdout": 0, "scenario": "opposed"}
    local = {"predictor": "local", "predictor_steps": 3, "weighting": "loss"}
    yield "local predictors", {"method": "iw-erm", **local}
    yield "OLSA", OLSA
    for model in ("mlp", "cnn"):
        yield f"{model}, with noise", {"model": model, "epsilon": 8, "augment": "none"}
    recurrent = {"model": f"{__name__}:Recurrent"}
    yield "a user's GRU, with OLSA", recurrent | OLSA
    yield "a user's GRU, with noise", recurrent | {"epsilon": 8, "augment": "none"}


def shape_for(changes: dict[str, Any]) -> tuple[int, ...]:
    return (SIDE * SIDE,) if changes.get("model") == CROSS_FIT else (1, SIDE, SIDE)


def outcome(changes: dict[str, Any], device: torch.device, stack: int | None) -> Outcome:
    settings, shape = SHORT | changes | {"stack": stack}, shape_for(changes)
    rows, labels = images(ROWS, shape, CLASSES)
    model, training = fresh_model(settings["model"], shape, CLASSES, 0, device), rows
    if settings["model"] == CROSS_FIT:
        training = np.column_stack([rows, np.arange(ROWS, dtype=np.float32) % FOLDS])
    start, parts = model.read().clone(), split(training, labels, settings["nodes"])
    federation = Federation(settings, model, parts, np.array([0.6, 0.3, 0.1]))
    for _ in range(settings["rounds"]):
        federation.take_round()
    federation.finish()
    vector = federation.vector_of(federation.members[0])
    for setting, go_on in {"epsilon": _noised, "predictor": _predictor, "adapt": _adapted}.items():
        if setting in changes:
            start, vector = vector, go_on(federation, vector).clone()
    model.load(vector)
    moves = (vector - start)[: model.trainable_size].cpu().numpy()
    return Outcome(np.array(federation.losses), moves, model.logits(rows))


def gaps(found: Outcome, expected: Outcome) -> list[float]:
    return [
        float(np.linalg.norm(own - right) / np.linalg.norm(right))
        for own, right in zip(found, expected, strict=True)
    ]


def verdict(changes: dict[str, Any], device: torch.device) -> list[str]:
    """With the gaps. Without a GPU, the CPU stands in for one, with stacking on."""
    first, again = (outcome(changes, device, 4 if device == CPU else None) for _ in range(2))
    found = gaps(first, outcome(changes, CPU, 1))
    said = "ok" if all(map(np.array_equal, first, again)) else "VARIES"
    agrees = all(gap <= TOLERANCE for gap in found)
    return [said if agrees else "DIFFERS", *(f"{gap:.1e}" for gap in found)]


def _noised(federation: Federation, start: Tensor) -> Tensor:
    data, noise = federation.members[0].data, Randomness(np.random.default_rng(0))
    privacy = sgd.Privacy(0.5, 1.0, 1e-3, len(data.labels), data.counts, np.zeros(CLASSES), noise)
    return sgd.train_privately(federation.model, Job(data, 0, start), Recipe(2, 8, 0.1), privacy)[0]


def _predictor(federation: Federation, start: Tensor) -> Tensor:
    jobs = [Job(member.data, 0, start) for member in federation.members]
    recipe = Recipe(federation.settings.predictor_steps, 8, 1e-3, zeta=0.1, adam=True, decay=True)
    return next(federation.trainer.train_each(jobs, recipe))[0]


def _adapted(federation: Federation, start: Tensor) -> Tensor:
    from fedshift.learning.olsa import OlsaSettings, fit_olsa

    model, (source, target) = federation.model, (m.data for m in federation.members[:2])
    model.load(start)
    probs = torch.from_numpy(model.logits(source.features)).float().softmax(1).numpy()
    olsa = OlsaSettings(federation.settings.olsa_steps, 1e-3, 1.0, 0.1, 0.1, 8)
    rng = np.random.default_rng(0)
    fit_olsa(model.module, source, target.features, probs, uniform(CLASSES), olsa, rng)
    return model.read()
