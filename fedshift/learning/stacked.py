"""Many nodes trained as one model. A small model's time goes to starting its operations."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from fedshift.learning import batches
from fedshift.learning.batches import Draws
from fedshift.learning.fused import fused_step
from fedshift.learning.resident import ResidentRows
from fedshift.learning.training import Job, Recipe, take_steps, train
from fedshift.models.builders import MaskedDropout
from fedshift.models.flat import FlatModel

# The most parameters that are worth stacking, and the nodes in a stack. A larger model fills a GPU
# by itself, and its grouped convolutions are slower than plain ones. On a CPU it leaves the cache.
ON_A_GPU, ON_A_CPU = (2_000_000, 256), (110_000, 10)
MOST_VALUES_IN_JOBS = 8_000_000
DENSE = (nn.Flatten, nn.Linear, nn.ReLU, MaskedDropout)


class Trainer:
    """Trains a worker's nodes in stacks where that pays and works, and otherwise in turn."""

    def __init__(
        self, model: FlatModel, stack: int | None = None, rows: ResidentRows | None = None
    ) -> None:
        self.model = model
        self._dense = model.built_in and all(isinstance(m, DENSE) for m in model.module.children())
        on_cpu = model.device.type == "cpu"
        most, usual = ON_A_CPU if on_cpu else ON_A_GPU
        pays = model.trainable_size <= most and (self._dense or not on_cpu)
        self.stack = stack or (usual if pays else 1)
        self._stacks_own_losses = bool(stack) or not on_cpu  # they need `vmap`
        self.rows = rows or ResidentRows(model.device)

    def jobs_at_once(self, recipe: Recipe, most_rows: int) -> int:
        """How many to hand to `train`. Each has its draws, and may hold a vector of its own."""
        draws = recipe.steps_on(most_rows) * recipe.batch_size * batches.FIRST_MASK
        return max(self.stack, MOST_VALUES_IN_JOBS // (self.model.trainable_size + draws))

    def train(self, jobs: Sequence[Job], recipe: Recipe) -> Iterator[tuple[Tensor, Tensor]]:
        """(nodes, values) weights and their losses, in order. Use each before taking the next."""
        # In one go: between steps, with the caches cold, drawing takes several times as long.
        draws = [job.draw(self.model, recipe) for job in jobs]
        done = 0
        while done < len(jobs):
            size = self.stack if self._stacks_own_losses or not recipe.loss else 1
            group = jobs[done : done + size]
            if recipe.epochs:  # only nodes with as many rows have batches of the same sizes
                group = list(next(groupby(group, lambda job: len(job.data.labels)))[1])
            try:
                if len(group) == 1:
                    vector, loss = train(self.model, group[0], recipe, draws[done])
                    result = vector[None], loss[None]
                else:
                    result = self._train_stack(group, recipe, draws[done : done + len(group)])
            except torch.OutOfMemoryError:
                if len(group) == 1:
                    raise
                self.stack = len(group) // 2
            except RuntimeError:
                # A user's code may draw random numbers or branch on values, which vmap forbids.
                if len(group) == 1 or (self.model.built_in and not recipe.loss):
                    raise
                self.stack = 1
            else:
                done += len(group)
                yield result

    def train_each(self, jobs: Sequence[Job], recipe: Recipe) -> Iterator[tuple[Tensor, float]]:
        """As `train`, job by job, and the weights may be kept."""
        for vectors, losses in self.train(jobs, recipe):
            yield from zip(vectors.clone(), losses.tolist(), strict=True)

    def train_as_one(
        self, jobs: Sequence[Job], weights: list[float], recipe: Recipe
    ) -> tuple[Tensor, Tensor] | None:
        """As `fused_step`, or None if the device lacks the room."""
        try:
            return fused_step(self.model, self.rows, jobs, weights, recipe)
        except torch.OutOfMemoryError:
            return None

    def _train_stack(
        self, jobs: Sequence[Job], recipe: Recipe, each_drawn: list[Draws]
    ) -> tuple[Tensor, Tensor]:
        model = self.model
        draws = batches.stacked(each_drawn, self.rows.first_rows([job.data for job in jobs]))
        start = torch.stack([job.start for job in jobs])
        arrays = [view.clone(memory_format=torch.contiguous_format) for view in model.split(start)]
        if self._dense:  # laid out as their gradients will be
            arrays = [array.mT.contiguous().mT if array.dim() == 3 else array for array in arrays]
        parameters = [array.requires_grad_() for array in arrays[: len(model.parameters)]]
        names = [*model.tensors, *(f"{name}.mask" for name in model.dropouts)]

        def one_node(state: list[Tensor], inputs: Tensor) -> Tensor:
            named = dict(zip(names, state, strict=True))
            logits: Tensor = functional_call(model.module, named, (inputs,))
            return logits

        def forward(inputs: Tensor, masks: list[Tensor]) -> Tensor:
            if self._dense:
                return _dense_forward(model.module, arrays, masks, inputs)
            logits: Tensor = vmap(one_node)(arrays + masks, inputs)
            return logits

        weights = [job.loss_weights for job in jobs if job.loss_weights is not None]
        corrections = [job.correction for job in jobs if job.correction is not None]
        model.train()
        losses = take_steps(
            model,
            forward,
            parameters,
            self.rows.features,
            batches.on_device(draws, model.device),
            recipe,
            start,
            start.new_tensor(np.stack(weights)) if weights else None,
            torch.stack(corrections) if corrections else None,
            start.new_tensor(np.stack([job.data.counts for job in jobs])) if recipe.loss else None,
        )
        return model.join(arrays), losses


def _dense_forward(
    module: nn.Module, arrays: list[Tensor], masks: list[Tensor], inputs: Tensor
) -> Tensor:
    """What `vmap` makes of `DENSE` layers, whose small steps its own cost would outweigh."""
    x, next_array, next_mask = inputs.flatten(2), iter(arrays).__next__, iter(masks).__next__
    for layer in module.children():
        if isinstance(layer, nn.Linear):
            weight, bias = next_array(), next_array()
            x = torch.baddbmm(bias[:, None], x, weight.mT)
        elif isinstance(layer, nn.ReLU):
            x = x.relu_()
        elif isinstance(layer, MaskedDropout):
            x = x * next_mask()
    return x
