"""One local step of many nodes as one pass.

All start from the same x, so the mean of their models is x − η(Σ wₖgₖ + λx), and Σ wₖgₖ is the
gradient of one weighted loss. No node's own model or gradient is ever formed.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fedshift.learning import batches
from fedshift.learning.training import Job, Recipe, masks_of, objective
from fedshift.models.flat import FlatModel
from fedshift_sim.batching.stacked import Trainer, loss_weights

# Input values in a pass. On a CPU, a convolution's activations should stay in the cache.
VALUES_ON_A_GPU, VALUES_ON_A_CPU, VALUES_TO_CONVOLVE_ON_A_CPU = 12_000_000, 800_000, 160_000


def can_fuse(model: FlatModel, recipe: Recipe) -> bool:
    """Batch norm mixes a batch's rows, and so may a user's model or loss."""
    one_plain_step = recipe.steps == 1 and not (recipe.epochs or recipe.adam or recipe.loss)
    layered = model.built_in and isinstance(model.module, torch.nn.Sequential)
    return one_plain_step and layered and len(model.tensors) == len(model.parameters)


def fused_step(
    trainer: Trainer, jobs: Sequence[Job], weights: list[float], recipe: Recipe
) -> tuple[Tensor, Tensor]:
    """The weighted mean, in float64, of what `train` gives for each job, and each one's loss.

    The jobs share their `start`, and have no `correction`.
    """
    model, rows = trainer.model, trainer.rows
    start, first_rows = jobs[0].start, rows.first_rows([job.data for job in jobs])
    draws = batches.stacked([job.draw(model, recipe) for job in jobs], first_rows)
    [drawn] = batches.on_device(draws, model.device)
    shares = start.new_tensor(np.divide(weights, sum(weights)))
    by_class = loss_weights(jobs)
    model.load(start)
    model.train()
    gradient, losses = torch.zeros_like(start), []
    totals = model.split(gradient)
    size = max(_values_in_a_pass(model) // (recipe.batch_size * rows.features[0].numel()), 1)
    for first in range(0, len(jobs), size):
        nodes = slice(first, first + size)
        part = drawn[:, nodes].flatten(1)
        inputs = batches.inputs(rows.features, part, recipe.augment)
        labels = drawn[batches.LABEL, nodes]
        logits = model.masked(inputs, masks_of(model, part)).view(*labels.shape, -1)
        loss = objective(recipe, logits, labels, None if by_class is None else by_class[nodes])
        torch._foreach_add_(totals, torch.autograd.grad(loss @ shares[nodes], model.parameters))
        losses.append(loss.detach())
    kept = start.double() * (1 - recipe.lr * recipe.weight_decay)
    return kept.sub_(gradient, alpha=recipe.lr), torch.cat(losses)


def _values_in_a_pass(model: FlatModel) -> int:
    if model.device.type != "cpu":
        return VALUES_ON_A_GPU
    convolves = any(parameter.dim() > 2 for parameter in model.parameters)
    return VALUES_TO_CONVOLVE_ON_A_CPU if convolves else VALUES_ON_A_CPU
