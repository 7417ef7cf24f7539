"""Many nodes' part in a round as one update, by the quickest way that gives the same."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from fedshift.methods.method import overrides
from fedshift.node.training import Round, Sent
from fedshift.support.devices import if_room
from fedshift_sim.batching.fused import can_fuse, fused_step
from fedshift_sim.batching.stacked import Trainer

if TYPE_CHECKING:
    from fedshift.node.node import Node
    from fedshift.runs.store import Kept

MOST_ROWS_TO_FUSE = 1_000_000  # their draws are held at once


def merged(this: Round, trainer: Trainer, kept: "Mapping[Node, Kept]") -> Sent:
    """The nodes' weighted mean, and the total of what they contribute."""
    nodes = list(kept)
    mean, losses = _WeightedMean(this.shared), list[Tensor]()
    size = trainer.jobs_at_once(this.recipe, max(len(node.site.train) for node in nodes))
    hooks = "correction", "further_loss", "untrained"
    apart = this.keeps_state or overrides(this.method, *hooks)
    if fuses := not apart and this.settings.stack != 1 and can_fuse(this.model, this.recipe):
        size = max(size, MOST_ROWS_TO_FUSE // this.recipe.batch_size)
    for group in groups(nodes, size):
        turns = [this.begin(node, kept[node]) for node in group]
        jobs, weights = [turn.job for turn in turns], [turn.weight for turn in turns]
        if fuses and (fused := if_room(partial(fused_step, trainer, jobs, weights, this.recipe))):
            mean.add(fused[0][None], [sum(weights)])
            losses.append(fused[1])
            continue
        for vectors, loss in trainer.train(jobs, this.recipe):
            stack, turns = turns[: len(vectors)], turns[len(vectors) :]
            mean.add(vectors, [turn.weight for turn in stack])
            losses.append(loss)
            if this.keeps_state:
                for turn, vector in zip(stack, vectors, strict=True):
                    this.end(turn, vector)
    node_losses = torch.cat(losses).tolist()
    for node, node_loss in zip(nodes, node_losses, strict=True):
        node.check_loss(node_loss, this.when)
    if not mean.sum.sum().isfinite():  # training again, one by one, finds the culprit
        for node in nodes:
            this.answer(node, kept[node])
        nodes[0].check_loss(math.nan, this.when)
    return this.update(mean.result(), mean.weight, sum(node_losses))


def groups(nodes: "Sequence[Node]", size: int) -> "Iterator[Sequence[Node]]":
    return (nodes[first : first + size] for first in range(0, len(nodes), size))


class _WeightedMean:
    """Sums in float64: in float32, the order of summation alone changes the trained model."""

    def __init__(self, like: Tensor) -> None:
        self.sum = torch.zeros_like(like, dtype=torch.float64)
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
