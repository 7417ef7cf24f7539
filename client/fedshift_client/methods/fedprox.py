"""FedProx (Li et al., 2020): each step also descends (μ/2)·‖w − w_shared‖²."""

from dataclasses import replace

from fedshift.learning.training import Recipe
from fedshift.protocol import Instruction
from fedshift.settings import Settings
from fedshift_client.methods.fedavg import FedAvg


class FedProx(FedAvg):
    def recipe(self, settings: Settings, instruction: Instruction) -> Recipe:
        return replace(super().recipe(settings, instruction), mu=instruction.proximal_mu)
