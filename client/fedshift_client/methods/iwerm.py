"""IW-ERM (Wu et al., 2025): the server's class weights either draw the rows or scale their loss."""

from dataclasses import replace

import numpy as np

from fedshift.learning.training import Job
from fedshift.protocol import Instruction
from fedshift_client.methods.fedavg import FedAvg
from fedshift_client.node import Node


class IWERM(FedAvg):
    def job(self, node: Node, instruction: Instruction) -> Job:
        job, weights = super().job(node, instruction), np.array(instruction.class_weights)
        if instruction.weighting == "loss":
            return replace(job, loss_weights=weights)
        return replace(job, sampling_weights=weights)
