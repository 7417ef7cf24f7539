"""A node's round under --epsilon. The method's hooks get noised counts and a noised model only."""

import logging
from dataclasses import replace
from math import ceil, floor, log10, sqrt

import numpy as np
from torch import Tensor

from fedshift.aggregation.budget import Release
from fedshift.learning.private import (
    Privacy,
    check_model,
    input_sum,
    is_linear,
    rehearse,
    train_privately,
)
from fedshift.learning.training import Job, Recipe
from fedshift.methods.method import NodeRound
from fedshift.protocol import Instruction
from fedshift.shift.weights import shares
from fedshift.support.arrays import Floats
from fedshift.support.randomness import Randomness
from fedshift_client.node import Node
from fedshift_client.private import with_noise

PASSES = 20  # over the rows in a whole run, unless --batch-size asks for more


def trained_privately(
    node: Node, turn: NodeRound, job: Job, recipe: Recipe, told: Instruction
) -> tuple[Tensor, Tensor]:
    """As a stack of one: the trained vector, and its loss."""
    settings, account, rows = node.settings, node.account, float(turn.counts.sum())
    check_model(node.model, str(settings.model))
    steps = (settings.rounds or 1) * recipe.steps
    rate = sampling_rate(rows, settings.batch_size, steps)
    release = Release(account.budget.noise("training", rate, steps), rate, recipe.steps)
    weighted = job.sampling_weights is not None or job.loss_weights is not None
    offset = _logit_adjustment(node, turn) if weighted else np.zeros(node.classes)
    counts, clip = turn.counts.astype(float), settings.clip or 1.0
    centre = _noised_centre(node, job, rows) if is_linear(node.model) else None
    privacy = Privacy(rate, clip, release.noise, rows, counts, offset, Randomness(), centre)
    if not node.peers:
        rehearse(node.model, job, recipe, privacy)
    if (random := account.train(release, told.server_round)) is None:
        logging.getLogger("flwr").warning(
            "Repeated rounds have used up this run's ε, so round %d leaves the model as it is.",
            told.server_round,
        )
        return job.start[None], job.start.new_zeros(1)
    vector, loss = train_privately(node.model, job, recipe, replace(privacy, randomness=random))
    return vector[None], vector.new_tensor([loss])


def sampling_rate(rows: float, batch_size: int, steps: int) -> float:
    """Rounded up to two digits, so that sites share the accountant's work."""
    rate = max(PASSES / steps, batch_size / rows)
    digits = 1 - floor(log10(rate))
    return min(round(ceil(rate * 10.0**digits - 1e-9) / 10.0**digits, digits), 1.0)


def _noised_centre(node: Node, job: Job, rows: float) -> Floats:
    """The mean input. Left in, it fills much of each clipped gradient, and teaches nothing.

    It is shrunk by the share of it that is noise (James and Stein), so a tiny site has little.
    """
    total = np.array(
        node.account.once(
            "centre", lambda *how: with_noise(input_sum(node.model, job.data), *how).tolist()
        )
    )
    noise = len(total) * node.account.budget.noise("centre") ** 2
    kept = 1 - noise / max(float(total @ total), noise)
    return np.asarray(total * sqrt(len(total)) / rows * kept)


def _logit_adjustment(node: Node, turn: NodeRound) -> Floats:
    """Drawing rows by weight would void the accounting, and clipping would undo a weighted loss.

    With log(own mix / target) added to the logits, the model learns the target's mix all the same.
    """
    target = node.method.trained_prior(turn.census)
    own = shares(turn.counts.astype(float) + node.account.budget.noise("counts") / 2)
    return np.log(own / np.where(target > 0, target, 1 / len(target)))
