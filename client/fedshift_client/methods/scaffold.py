"""SCAFFOLD, option II (Karimireddy et al., 2020).

S steps of y ← y − η(∇ − cᵢ + c) from x, and then cᵢ⁺ = cᵢ − c + (x − y)/(Sη).
"""

from dataclasses import replace

import torch
from torch import Tensor

from fedshift.learning.training import Job, Recipe
from fedshift.protocol import Instruction
from fedshift_client.methods.fedavg import FedAvg
from fedshift_client.node import Node


class Scaffold(FedAvg):
    def job(self, node: Node, instruction: Instruction) -> Job:
        correction = self.received["control"] - self._own_control(node, instruction)
        return replace(super().job(node, instruction), correction=correction)

    def finish(
        self, node: Node, instruction: Instruction, recipe: Recipe, trained: Tensor
    ) -> dict[str, Tensor]:
        moved = (self.received["arrays"] - trained)[: self.model.trainable_size]
        change = moved / (recipe.steps * recipe.lr) - self.received["control"]
        control = self._own_control(node, instruction) + change
        node.remember(instruction.server_round, self.model.unpack(control))
        return {"control": change}

    def _own_control(self, node: Node, instruction: Instruction) -> Tensor:
        state = node.recall(instruction.kept)
        return self.model.pack(state) if state else torch.zeros_like(self.received["control"])
