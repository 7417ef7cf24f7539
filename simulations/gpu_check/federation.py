"""A simulator's own rounds, without the messages and checked settings that need other packages."""

import time
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from fedshift.aggregation.census import Census, census_sums
from fedshift.aggregation.optimizer import Optimizer
from fedshift.errors import DivergedError
from fedshift.learning.batches import TrainingSet
from fedshift.methods import find_method
from fedshift.methods.method import Method, ServerRound, overrides, own_names
from fedshift.models.flat import FlatModel
from fedshift.node.training import Round
from fedshift.support.arrays import Features, Floats, Ints, Weights
from fedshift_sim.batching.merging import merged
from fedshift_sim.batching.stacked import Trainer

USUAL = {
    "seed": 0, "set": {}, "batch_size": 64, "momentum": 0.0, "weight_decay": 0.0, "mu": 0.01,
    "augment": "none", "weighting": "logits", "class_parts": "equal", "server_optimizer": "sgd",
    "server_weight_decay": 0.0,
}  # fmt: skip


class Choices(SimpleNamespace):
    """In place of `Settings`. What is not given is not used."""

    def __getattr__(self, name: str) -> None:
        return None


@dataclass(eq=False)
class Member:
    """What a round needs of a `Node`."""

    name: str
    resolved: Choices
    method: Method
    model: FlatModel
    data: TrainingSet
    state: Weights = field(default_factory=dict)
    privacy = SimpleNamespace(
        seen=lambda node, turn: turn,
        weight=lambda method, turn: method.weight(turn),
        trained=lambda *_: _diverged(),
    )

    @property
    def site(self) -> SimpleNamespace:
        return SimpleNamespace(train=self.data.labels)

    def training_set(self, early: bool) -> TrainingSet:
        return self.data

    def read_state(self, kept: None) -> Weights:
        return dict(self.state)

    def write_state(self, round_number: int, state: Weights) -> None:
        self.state = state

    def check_loss(self, loss: float, when: str) -> None:
        if not np.isfinite(loss):
            _diverged()


def _diverged() -> None:
    raise DivergedError("Training diverged.")


class Federation:
    def __init__(
        self,
        settings: dict[str, Any],
        model: FlatModel,
        parts: list[tuple[Features, Ints]],
        test_prior: Floats,
    ) -> None:
        kind = find_method(settings["method"])
        self.settings = chosen = Choices(**USUAL | settings | dict(kind.fixed))
        self.model, self.method = model, kind(chosen)
        sets = [TrainingSet.of(*part, len(test_prior), model.device) for part in parts]
        self.members = [Member(str(n), chosen, self.method, model, s) for n, s in enumerate(sets)]
        counts = sum(census_sums(data.counts)["census"] for data in sets)
        self.census = Census.of({"census": counts}, test_prior)
        self.trainer, self.optimizer = Trainer(model, chosen.stack), Optimizer.of(chosen)
        self.weights, self.state = model.unpack(model.read()), Weights()
        self.losses: list[float] = []
        self.training_seconds: list[float] = []  # of each round, without the server's step

    def take_round(self) -> None:
        rng, count = np.random.default_rng(len(self.losses)), self.settings.nodes_per_round
        chosen = rng.choice(len(self.members), count or len(self.members), replace=False)
        members, began = dict.fromkeys(self.members[n] for n in chosen), time.perf_counter()
        mean, _, loss, total = merged(self._round(), self.trainer, members)
        self.training_seconds.append(time.perf_counter() - began)
        target = self.method.step(self._server(), mean, total)
        self.weights = self.optimizer.step(self.weights, target, self.model.layout.trainable)
        self.losses.append(loss / len(members))

    def finish(self) -> None:
        if overrides(self.method, "after_training"):
            sent = [self._round().after_training(member, None) for member in self.members]
            total = {name: sum(each[name].astype(float) for each in sent) for name in sent[0]}
            self.weights |= self.method.final_step(self._server(), total)

    def vector_of(self, member: Member) -> torch.Tensor:
        """What it predicts with."""
        own = own_names(self.method, self.model.layout) & member.state.keys()
        return self.model.pack(self.weights | {name: member.state[name] for name in own})

    def _round(self) -> Round:
        number, census = len(self.losses) + 1, self.census.parts()
        told = Choices(round=number, lr=self.settings.lr, census=census, zeta=0.0)
        return Round(self.members[0], told, self.weights, self.method.broadcast(self._server()))

    def _server(self) -> ServerRound:
        layout = self.model.layout
        start = {name: self.weights[name] for name in layout.trainable}
        return ServerRound(start, len(self.members), self.state, layout)


def images(rows: int, shape: tuple[int, ...], classes: int) -> tuple[Features, Ints]:
    """Noise round a pattern for each class."""
    rng, labels = np.random.default_rng(0), np.arange(rows) % classes
    patterns = rng.standard_normal((classes, *shape), np.float32)
    return patterns[labels] + rng.standard_normal((rows, *shape), np.float32), labels


def split(features: Features, labels: Ints, nodes: int) -> list[tuple[Features, Ints]]:
    return list(zip(np.array_split(features, nodes), np.array_split(labels, nodes), strict=True))
