"""Answering `train`: for one node at a site, or for all of a worker's nodes with one reply."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from flwr.app import RecordDict
from torch import Tensor

from fedshift import protocol
from fedshift.errors import DivergedError
from fedshift.learning.stacked import Trainer
from fedshift.protocol import Config, Instruction, Update
from fedshift_client.methods import METHODS
from fedshift_client.methods.fedavg import FedAvg
from fedshift_client.node import Node

trainer_for = lru_cache(maxsize=1)(Trainer)


def method_for(node: Node, content: RecordDict) -> FedAvg:
    records = {key: protocol.to_weights(record) for key, record in content.array_records.items()}
    return METHODS[node.settings.method](node.model, records)


def train_node(node: Node, content: RecordDict) -> RecordDict:
    return train_nodes([node], [protocol.config_of(content)], content).content()


def train_nodes(nodes: Sequence[Node], configs: Sequence[Config], arrays: RecordDict) -> Update:
    """The nodes' weighted mean. Their instructions must be of one round."""
    settings, model = nodes[0].settings, nodes[0].model
    instructions = [Instruction.read(config) for config in configs]
    method = method_for(nodes[0], arrays)
    recipe = method.recipe(settings, instructions[0])
    trainer = trainer_for(model, settings.stack)
    mean = _WeightedMean([instruction.weight for instruction in instructions], model.device)
    losses = []
    done = 0
    while done < len(nodes):
        group = range(done, min(done + trainer.jobs_at_once(recipe), len(nodes)))
        jobs = [method.job(nodes[i], instructions[i]) for i in group]
        for trained, loss in trainer.train(jobs, recipe):
            mean.add("arrays", trained, done)
            losses.append(loss)
            for vector in trained.unbind():
                extras = method.finish(nodes[done], instructions[done], recipe, vector)
                for key, extra in extras.items():
                    mean.add(key, extra[None], done)
                done += 1
    node_losses = torch.cat(losses).tolist()
    when = f"in round {instructions[0].server_round}"
    for node, node_loss in zip(nodes, node_losses, strict=True):
        check_loss(node, node_loss, when)
    if not mean.sums["arrays"].sum().isfinite():
        # The mean is finite only if every reply is. Training again, one by one, finds the culprit.
        if len(nodes) > 1:
            for node, config in zip(nodes, configs, strict=True):
                train_nodes([node], [config], arrays)
        check_loss(nodes[0], math.nan, when)
    shared = model.tensors.keys() - method.private
    records = {key: model.unpack(mean.result(key), shared) for key in mean.sums}
    return Update(records, mean.total, sum(node_losses) / len(nodes))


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

    def __init__(self, weights: list[float], device: torch.device) -> None:
        self.total, self._unit = sum(weights), max(weights)
        self._weights = [weight / self._unit for weight in weights]
        self.sums: dict[str, Tensor] = {}
        self._scratch = torch.empty(0, dtype=torch.float64, device=device)

    def add(self, key: str, vectors: Tensor, first_node: int) -> None:
        if key not in self.sums:
            self.sums[key] = self._scratch.new_zeros(vectors.shape[1])
        total, weights = self.sums[key], self._weights[first_node : first_node + len(vectors)]
        if weights == [1] and total.is_cpu:
            # NumPy widens as it adds, which saves a pass over the model for nodes of equal size.
            with np.errstate(invalid="ignore"):
                np.add(total.numpy(), vectors.numpy()[0], out=total.numpy())
            return
        widened = self._scratch.resize_(vectors.shape).copy_(vectors)
        if len(weights) == 1:
            total.add_(widened[0], alpha=weights[0])
        else:
            total.addmv_(widened.T, widened.new_tensor(weights))

    def result(self, key: str) -> Tensor:
        mean = self.sums[key] * (self._unit / self.total)
        return mean if len(self._weights) > 1 else mean.float()
