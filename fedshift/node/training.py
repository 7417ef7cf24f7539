"""A round: the method's hooks, around one node's local steps. It knows of no message."""

import math
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor

from fedshift.aggregation.census import Census
from fedshift.aggregation.optimizer import Optimizer
from fedshift.aggregation.sums import add, prefixed, under
from fedshift.errors import InputError
from fedshift.learning.own_rows import OwnRows
from fedshift.learning.training import Job, Recipe
from fedshift.methods.method import NodeRound, overrides
from fedshift.support.arrays import Sums, Weights
from fedshift.support.seeds import derive_seed

if TYPE_CHECKING:
    from fedshift.node.node import Node
    from fedshift.protocol import Instruction
    from fedshift.runs.store import Kept

Sent = tuple[Weights, float, float, Sums]  # the parts of an `Update`

# The training that a node's next message asks for, where a simulator has done it already.
done_ahead = WeakKeyDictionary["Node", Any]()


class Turn(NamedTuple):
    """One node's part in a round."""

    node: "Node"
    hooks: NodeRound  # what the method sees of it
    job: Job
    weight: float


class Round:
    """What all nodes are told in one round, and the sum of what they contribute."""

    def __init__(
        self, node: "Node", told: "Instruction", arrays: Weights, received: Weights
    ) -> None:
        settings, method = node.resolved, node.method
        self.settings, self.method, self.model = settings, method, node.model
        self.instruction, self.received = told, received
        self.census = Census(*map(np.array, self.instruction.census))
        self.when = f"in round {self.instruction.round}"
        self.shared = self.model.pack(arrays)
        self.start = {name: arrays[name] for name in self.model.layout.trainable}
        self.private = frozenset(method.private(self.model.layout))
        self.keeps_state = bool(self.private) or overrides(method, "contribute")
        self.contributed: Sums = {}
        offset = method.logit_offset(self.census)
        self.recipe = Recipe(
            steps=settings.local_steps or 1,
            epochs=settings.local_epochs,
            batch_size=settings.batch_size,
            lr=self.instruction.lr,
            momentum=settings.momentum,
            weight_decay=settings.weight_decay,
            zeta=self.instruction.zeta,
            offset=None if offset is None else self.shared.new_tensor(offset),
            mu=method.proximal(),
            augment=settings.augment,
            loss=method.loss if overrides(method, "loss") else None,
            untrained=self.model.places(method.untrained(self.model.layout)),
        )

    def answer(self, node: "Node", kept: "Kept") -> Sent:
        turn = self.begin(node, kept)
        number = self.instruction.round
        result = node.privacy.trained(node, turn.hooks, turn.job, self.recipe, number)
        return self.own_update(turn, *result)

    def after_training(self, node: "Node", kept: "Kept") -> Weights:
        """The node's state is stored as that of one more round."""
        hooks, _ = self._prepared(node, node.read_state(kept))
        arrays = self.method.after_training(hooks)
        node.write_state(self.instruction.round, hooks.state)
        return {name: np.asarray(array) for name, array in arrays.items()}

    def _prepared(self, node: "Node", state: Weights) -> tuple[NodeRound, Job]:
        told, data = self.instruction, node.training_set(self.instruction.early)
        steps = self.recipe.steps_on(len(data.labels))
        own = {name: state[name] for name in self.private if name in state}
        start = self.model.overlay(self.shared, own) if own else self.shared
        job = Job(data, derive_seed(self.settings.seed, node.name, told.round), start)
        rows = OwnRows(self.model, job, self.recipe, not self.settings.one_gradient)
        seen = self.start, self.received, state, self.model.layout, rows
        hooks = NodeRound(data.counts, self.census, told.lr, steps, *seen)
        return node.privacy.seen(node, hooks), job

    def begin(self, node: "Node", kept: "Kept") -> Turn:
        state = node.read_state(kept) if self.keeps_state else {}
        hooks, job = self._prepared(node, state)
        if overrides(self.method, "further_loss"):
            job = replace(job, further_loss=partial(self.method.further_loss, hooks))
        if (weights := self.method.class_weights(hooks)) is not None:
            use = "loss_weights" if self.settings.weighting == "loss" else "sampling_weights"
            job = replace(job, **{use: np.asarray(weights, float)})  # type: ignore[arg-type]
        if overrides(self.method, "correction"):
            given = self.method.correction(hooks) or {}
            whole = {name: given.get(name, 0 * array) for name, array in self.start.items()}
            job = replace(job, correction=self.model.pack(whole))
        if not 0 < (weight := float(node.privacy.weight(self.method, hooks))) < math.inf:
            raise InputError(f"The method gave a site the weight {weight}. It must be positive.")
        return Turn(node, hooks, job, weight)

    def end(self, turn: Turn, vector: Tensor) -> None:
        """For a method that `keeps_state`."""
        if overrides(self.method, "contribute"):
            arrays = self.method.contribute(turn.hooks, self.model.unpack(vector, self.start))
            add(self.contributed, {name: np.asarray(array) for name, array in arrays.items()})
        own, state = self.model.unpack(vector, self.private), turn.hooks.state
        if own and self.settings.one_gradient:
            own = self._stepped(self.model.unpack(turn.job.start, self.private), own, state)
        turn.node.write_state(self.instruction.round, state | own)

    def own_update(self, turn: Turn, vector: Tensor, loss: Tensor | float) -> Sent:
        turn.node.check_loss(float(loss) if vector.sum().isfinite() else math.nan, self.when)
        self.contributed = {}
        if self.keeps_state:
            self.end(turn, vector)
        return self.update(vector, turn.weight, float(loss))

    def update(self, vector: Tensor, weight: float, loss: float) -> Sent:
        shared = self.model.unpack(vector, self.model.tensors.keys() - self.private)
        return shared, weight, loss, self.contributed

    def _stepped(self, start: Weights, trained: Weights, state: Weights) -> Weights:
        """The step at rate 1 only read the gradient. Here the node does what the server would."""
        optimizer = Optimizer.of(self.settings)
        optimizer.state = under("optimizer", state)
        stepped = optimizer.step(start, trained, self.model.layout.trainable)
        return stepped | prefixed("optimizer", optimizer.state)
