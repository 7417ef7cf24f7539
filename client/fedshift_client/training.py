"""Answering `train`: for one node at a site, or for all of a worker's nodes with one reply."""

from collections.abc import Sequence
from functools import lru_cache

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
        # Jobs may hold a vector each, so make only as many as train together.
        group = range(done, min(done + trainer.stack, len(nodes)))
        jobs = [method.job(nodes[i], instructions[i]) for i in group]
        for trained, loss in trainer.train(jobs, recipe):
            mean.add("arrays", trained, done)
            # The sum is finite only if every weight is.
            losses.append(loss + 0 * trained.sum(1))
            for vector in trained:
                extras = method.finish(nodes[done], instructions[done], recipe, vector)
                for key, extra in extras.items():
                    mean.add(key, extra[None], done)
                done += 1
    node_losses = torch.cat(losses).tolist()
    for node, node_loss in zip(nodes, node_losses, strict=True):
        check_loss(node, node_loss, f"in round {instructions[0].server_round}")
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
        self.total = sum(weights)
        self.shares = torch.tensor(weights, dtype=torch.float64, device=device) / self.total
        self.sums: dict[str, Tensor] = {}
        self._scratch = self.shares.new_empty(0)

    def add(self, key: str, vectors: Tensor, first_node: int) -> None:
        if key not in self.sums:
            self.sums[key] = self.shares.new_zeros(vectors.shape[1])
        widened = self._scratch.resize_(vectors.shape).copy_(vectors)
        self.sums[key].addmv_(widened.T, self.shares[first_node : first_node + len(vectors)])

    def result(self, key: str) -> Tensor:
        return self.sums[key] if len(self.shares) > 1 else self.sums[key].float()
