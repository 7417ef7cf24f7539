"""Many nodes trained as one model. A small model's time goes to starting its operations."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np
import torch
from torch import Tensor
from torch.func import functional_call, vmap

from fedshift.learning import batches
from fedshift.learning.batches import Draws
from fedshift.learning.training import Autograd, Job, Recipe, objective, take_steps, train
from fedshift.models.flat import FlatModel
from fedshift.support.devices import if_room, recurrent_layers
from fedshift_sim.batching.dense import DenseStack, is_dense
from fedshift_sim.batching.resident import ResidentRows

# The most parameters that are worth stacking, and the nodes in a stack. A larger model fills a GPU
# by itself, and its grouped convolutions are slower than plain ones. On a CPU it leaves the cache.
ON_A_GPU, ON_A_CPU = (2_000_000, 256), (110_000, 10)
MOST_VALUES_IN_JOBS = 8_000_000


class Trainer:
    """Trains a worker's nodes in stacks where that pays and works, and otherwise in turn."""

    def __init__(
        self, model: FlatModel, stack: int | None = None, rows: ResidentRows | None = None
    ) -> None:
        self.model = model
        self._dense = is_dense(model)
        on_cpu = model.device.type == "cpu"
        most, usual = ON_A_CPU if on_cpu else ON_A_GPU
        pays = model.trainable_size <= most and (self._dense or not on_cpu)
        self.stack = 1 if recurrent_layers(model.module) else stack or (usual if pays else 1)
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
            alone = jobs[done].further_loss or (recipe.loss and not self._stacks_own_losses)
            size = 1 if alone else self.stack
            group = jobs[done : done + size]
            if recipe.epochs:  # only nodes with as many rows have batches of the same sizes
                group = list(next(groupby(group, lambda job: len(job.data.labels)))[1])
            if len(group) == 1:
                vector, loss = train(self.model, group[0], recipe, draws[done])
                yield vector[None], loss[None]
            elif result := self._try_stack(group, recipe, draws[done : done + len(group)]):
                yield result
            else:
                continue
            done += len(group)

    def train_each(self, jobs: Sequence[Job], recipe: Recipe) -> Iterator[tuple[Tensor, float]]:
        """As `train`, job by job, and the weights may be kept."""
        for vectors, losses in self.train(jobs, recipe):
            yield from zip(vectors.clone(), losses.tolist(), strict=True)

    def _try_stack(
        self, jobs: Sequence[Job], recipe: Recipe, each_drawn: list[Draws]
    ) -> tuple[Tensor, Tensor] | None:
        """None if they cannot be trained together. Stacks are smaller from then on."""
        try:
            if result := if_room(lambda: self._train_stack(jobs, recipe, each_drawn)):
                return result
            self.stack = len(jobs) // 2
        except RuntimeError:
            # A user's code may draw random numbers or branch on values, which vmap forbids.
            if self.model.built_in and not recipe.loss:
                raise
            self.stack = 1
        return None

    def _train_stack(
        self, jobs: Sequence[Job], recipe: Recipe, each_drawn: list[Draws]
    ) -> tuple[Tensor, Tensor]:
        model = self.model
        draws = batches.stacked(each_drawn, self.rows.first_rows([job.data for job in jobs]))
        start = torch.stack([job.start for job in jobs])
        arrays = [view.clone(memory_format=torch.contiguous_format) for view in model.split(start)]
        weights = loss_weights(jobs)
        corrections = [job.correction for job in jobs if job.correction is not None]
        gradients: DenseStack | Autograd
        if self._dense and not (recipe.loss or recipe.untrained):
            gradients = DenseStack(model, arrays, weights, recipe)
            arrays = gradients.parameters
        else:
            counts = start.new_tensor(np.stack([job.data.counts for job in jobs]))
            gradients = _mapped(model, arrays, recipe, weights, counts)
        correction = torch.stack(corrections) if corrections else None
        losses = take_steps(model, gradients, self.rows.features, draws, recipe, start, correction)
        return model.join(arrays), losses


def loss_weights(jobs: Sequence[Job]) -> Tensor | None:
    """By node and class, if any node has them."""
    each = [job.loss_weights for job in jobs]
    if all(weights is None for weights in each):
        return None
    plain = np.ones(len(jobs[0].data.counts))
    return jobs[0].start.new_tensor(np.stack([plain if own is None else own for own in each]))


def _mapped(
    model: FlatModel, arrays: list[Tensor], recipe: Recipe, weights: Tensor | None, counts: Tensor
) -> Autograd:
    names = [*model.tensors, *(f"{name}.mask" for name in model.dropouts)]

    def one_node(state: list[Tensor], inputs: Tensor) -> Tensor:
        named = dict(zip(names, state, strict=True))
        logits: Tensor = functional_call(model.module, named, (inputs,))
        return logits

    def loss(inputs: Tensor, masks: list[Tensor], labels: Tensor) -> Tensor:
        return objective(recipe, vmap(one_node)(arrays + masks, inputs), labels, weights, counts)

    return Autograd(loss, [a.requires_grad_() for a in arrays[: len(model.parameters)]], recipe)
