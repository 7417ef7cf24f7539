"""Answering `train`: for one node at a site, or for all of a worker's nodes with one reply."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from weakref import WeakKeyDictionary

import numpy as np
import torch
from flwr.app import RecordDict
from torch import Tensor

from fedshift import protocol
from fedshift.aggregation.optimizer import Optimizer
from fedshift.aggregation.sums import add, prefixed, under
from fedshift.errors import DivergedError, FedshiftError, InputError
from fedshift.learning.fused import can_fuse
from fedshift.learning.stacked import Trainer
from fedshift.learning.training import Job, Recipe
from fedshift.methods.method import NodeRound, overrides
from fedshift.protocol import Config, Instruction, Update
from fedshift.support.arrays import Sums, Weights
from fedshift.support.seeds import derive_seed
from fedshift_client.node import Node
from fedshift_client.private import noised_counts
from fedshift_client.private_training import trained_privately

MOST_ROWS_TO_FUSE = 1_000_000  # their draws are held at once

trainer_for = lru_cache(maxsize=1)(Trainer)
_updates = WeakKeyDictionary[Node, Update]()  # between `with_updates` and each node's answer


def train_node(node: Node, content: RecordDict) -> RecordDict:
    ready = _updates.pop(node, None)
    return (ready or train_nodes([node], [protocol.config_of(content)], content)).content()


def with_updates(
    nodes: Sequence[Node], configs: Sequence[Config], arrays: RecordDict
) -> Iterator[Node]:
    """The nodes in turn, each to mask its own update. Where stacking pays, stacks train ahead."""
    done = 0
    with suppress(FedshiftError, torch.OutOfMemoryError):  # the node meets it again, and reports it
        this = _Round(nodes[0], Instruction.read(configs[0]), arrays)
        trainer = trainer_for(this.model, this.settings.stack)
        while trainer.stack > 1 and (group := nodes[done : done + trainer.stack]):
            turns, jobs = zip(*map(this.begin, group, configs[done:]), strict=True)
            results = trainer.train_each(jobs, this.recipe)
            for node, turn, job, (vector, loss) in zip(group, turns, jobs, results, strict=True):
                check_loss(node, loss if vector.sum().isfinite() else math.nan, "")
                this.contributed = {}
                if this.keeps_state:
                    this.end(node, turn, job, vector)
                _updates[node] = this.update(vector, this.weight(turn), loss)
            done += len(group)
            yield from group
    yield from nodes[done:]


def train_nodes(nodes: Sequence[Node], configs: Sequence[Config], arrays: RecordDict) -> Update:
    """The nodes' weighted mean, and the total of what they contribute. All are of one round."""
    model, this = nodes[0].model, _Round(nodes[0], Instruction.read(configs[0]), arrays)
    trainer = trainer_for(model, nodes[0].settings.stack)
    mean = _WeightedMean(len(model.read()), model.device)
    losses: list[Tensor] = []
    noised, most_rows = nodes[0].private, max(len(node.site.train) for node in nodes)
    size = 1 if noised else trainer.jobs_at_once(this.recipe, most_rows)
    if fuses := len(nodes) > 1 and this.fuses():
        size = max(size, MOST_ROWS_TO_FUSE // this.recipe.batch_size)
    for first in range(0, len(nodes), size):
        group = range(first, min(first + size, len(nodes)))
        turns, jobs = zip(*(this.begin(nodes[i], configs[i]) for i in group), strict=True)
        weights, done = [this.weight(turn) for turn in turns], 0
        if fuses and (fused := trainer.train_as_one(jobs, weights, this.recipe)):
            mean.add(fused[0][None], [sum(weights)])
            losses.append(fused[1])
            continue
        for trained, loss in (
            [trained_privately(nodes[first], turns[0], jobs[0], this.recipe, this.instruction)]
            if noised
            else trainer.train(jobs, this.recipe)
        ):
            mean.add(trained, weights[done : done + len(trained)])
            losses.append(loss)
            for i, vector in enumerate(trained.unbind() if this.keeps_state else (), done):
                this.end(nodes[first + i], turns[i], jobs[i], vector)
            done += len(trained)
    node_losses = torch.cat(losses).tolist()
    when = f"in round {this.instruction.server_round}"
    for node, node_loss in zip(nodes, node_losses, strict=True):
        check_loss(node, node_loss, when)
    if not mean.sum.sum().isfinite():
        # The mean is finite only if every reply is. Training again, one by one, finds the culprit.
        if len(nodes) > 1:
            for node, config in zip(nodes, configs, strict=True):
                train_nodes([node], [config], arrays)
        check_loss(nodes[0], math.nan, when)
    vector = mean.result() if len(nodes) > 1 else mean.result().float()
    return this.update(vector, mean.weight, sum(node_losses))


def own_model(node: Node, content: RecordDict) -> Tensor:
    """The model of this message, with the layers that the method keeps at the node."""
    model = node.model
    shared = model.pack(protocol.to_weights(content.array_records["arrays"]))
    if not (private := node.method.private(model.layout)):
        return shared
    state = node.read_state(protocol.kept_of(protocol.config_of(content)))
    return model.overlay(shared, {name: state[name] for name in private if name in state})


class _Round:
    """Calls the method's hooks for each node, and keeps what they contribute."""

    def __init__(self, first: Node, instruction: Instruction, content: RecordDict) -> None:
        self.settings, self.method, self.model = first.settings, first.method, first.model
        self.instruction, records = instruction, content.array_records
        arrays = protocol.to_weights(records["arrays"])
        self.shared = self.model.pack(arrays)
        self.start = {name: arrays[name] for name in self.model.layout.trainable}
        self.received = protocol.to_weights(records["broadcast"]) if "broadcast" in records else {}
        self.private = frozenset(self.method.private(self.model.layout))
        self.keeps_state = bool(self.private) or overrides(self.method, "contribute")
        self.contributed: Sums = {}

    @cached_property
    def recipe(self) -> Recipe:
        settings = self.settings
        return Recipe(
            steps=settings.local_steps or 1,
            epochs=settings.local_epochs,
            batch_size=settings.batch_size,
            lr=self.instruction.lr,
            momentum=settings.momentum or 0.0,
            weight_decay=settings.weight_decay or 0.0,
            zeta=self.instruction.zeta,
            mu=self.method.proximal(),
            augment=settings.augment or "none",
            loss=self.method.loss if overrides(self.method, "loss") else None,
        )

    def fuses(self) -> bool:
        """Privacy needs each node's own update, and so does a method with state or a correction."""
        settings = self.settings
        private = settings.withholds
        apart = private or self.keeps_state or overrides(self.method, "correction")
        return not apart and settings.stack != 1 and can_fuse(self.model, self.recipe)

    def begin(self, node: Node, config: Config) -> tuple[NodeRound, Job]:
        told, data = self.instruction, node.training_set(self.instruction.early)
        state = node.read_state(protocol.kept_of(config)) if self.keeps_state else {}
        steps = self.recipe.steps_on(len(data.labels))
        counts = noised_counts(node) if node.private else data.counts
        turn = NodeRound(counts, told.census, told.lr, steps, self.start, self.received, state)
        own = {name: state[name] for name in self.private if name in state}
        start = self.model.overlay(self.shared, own) if own else self.shared
        job = Job(data, derive_seed(self.settings.seed, node.name, told.server_round), start)
        if (weights := self.method.class_weights(turn)) is not None:
            use = "loss_weights" if self.settings.weighting == "loss" else "sampling_weights"
            job = replace(job, **{use: np.asarray(weights, float)})  # type: ignore[arg-type]
        if correction := self.method.correction(turn):
            whole = {name: correction.get(name, 0 * array) for name, array in self.start.items()}
            job = replace(job, correction=self.model.pack(whole))
        elif overrides(self.method, "correction"):  # a stack needs one for each node, or for none
            job = replace(job, correction=torch.zeros_like(start[: self.model.trainable_size]))
        return turn, job

    def weight(self, turn: NodeRound) -> float:
        if self.settings.epsilon is not None and overrides(self.method, "class_weights"):
            return float(turn.counts.sum())  # a logit adjustment draws no row more than another
        if not 0 < (weight := float(self.method.weight(turn))) < math.inf:
            raise InputError(f"The method gave a node the weight {weight}. It must be positive.")
        return weight

    def end(self, node: Node, turn: NodeRound, job: Job, vector: Tensor) -> None:
        if overrides(self.method, "contribute"):
            arrays = self.method.contribute(turn, self.model.unpack(vector, self.start))
            add(self.contributed, {name: np.asarray(array) for name, array in arrays.items()})
        own = self.model.unpack(vector, self.private)
        if own and self.settings.one_gradient:
            own = self._stepped(self.model.unpack(job.start, self.private), own, turn.state)
        node.write_state(self.instruction.server_round, turn.state | own)

    def update(self, vector: Tensor, weight: float, loss: float) -> Update:
        shared = self.model.unpack(vector, self.model.tensors.keys() - self.private)
        return Update(shared, weight, loss, self.contributed)

    def _stepped(self, start: Weights, trained: Weights, state: Weights) -> Weights:
        """The step at rate 1 only read the gradient. Here the node does what the server would."""
        optimizer = Optimizer.of(self.settings)
        optimizer.state = under("optimizer", state)
        stepped = optimizer.step(start, trained, self.model.layout.trainable)
        return stepped | prefixed("optimizer", optimizer.state)


def check_loss(node: Node, loss: float, when: str) -> None:
    if not loss < protocol.HOPELESS_LOSS:
        settings = node.settings
        advice = "--server-lr" if settings.one_gradient else "--lr"
        if not settings.one_gradient and settings.server_lr != 1:
            advice += " or --server-lr"
        if settings.weighting == "loss":
            advice += ", or use --weighting resample"
        raise DivergedError(
            f"Training diverged at {node.name} {when}: the loss is {loss:.3g}. Lower {advice}."
        )


class _WeightedMean:
    """Sums in float64: in float32, the order of summation alone changes the trained model."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.sum = torch.zeros(size, dtype=torch.float64, device=device)
        self.weight = self._unit = 0.0
        self._scratch = self.sum.new_empty(0)

    def add(self, vectors: Tensor, weights: list[float]) -> None:
        self.weight, self._unit = self.weight + sum(weights), self._unit or weights[0]
        weights = [weight / self._unit for weight in weights]
        if weights == [1] and self.sum.is_cpu:
            # NumPy widens as it adds, which saves a pass over the model for nodes of equal size.
            with np.errstate(invalid="ignore"):
                np.add(self.sum.numpy(), vectors.numpy()[0], out=self.sum.numpy())
            return
        widened = self._scratch.resize_(vectors.shape).copy_(vectors)
        if len(weights) == 1:
            self.sum.add_(widened[0], alpha=weights[0])
        else:
            self.sum.addmv_(widened.T, widened.new_tensor(weights))

    def result(self) -> Tensor:
        return self.sum * (self._unit / self.weight)
