"""A node's local steps. `take_steps` defines them for one node and for a stack alike."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from fedshift.learning import batches
from fedshift.learning.batches import Draws, TrainingSet
from fedshift.learning.outputs import Batch
from fedshift.learning.schedule import cosine
from fedshift.models.flat import FlatModel
from fedshift.settings import Augment
from fedshift.support.arrays import Floats
from fedshift.support.process_state import seeded

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]  # as `Method.loss`
FurtherLoss = Callable[[Batch], Tensor | float]


@dataclass(frozen=True)
class Recipe:
    """What all nodes of a round share."""

    steps: int
    batch_size: int
    lr: float
    momentum: float = 0.0
    weight_decay: float = 0.0
    zeta: float = 0.0  # VRLS's entropy term
    mu: float = 0.0  # of the proximal term
    offset: Tensor | None = None  # added to the logits
    adam: bool = False
    decay: bool = False  # of the rate over the steps, along a cosine
    augment: Augment = "none"
    loss: Loss | None = None  # in place of cross-entropy
    epochs: int | None = None  # in place of `steps`
    untrained: frozenset[int] = frozenset()  # places among the model's parameters

    def moving(self, arrays: Sequence[Tensor]) -> list[Tensor]:
        """Of an array for each parameter, those that are trained."""
        return [array for place, array in enumerate(arrays) if place not in self.untrained]

    def adjusted(self, logits: Tensor) -> Tensor:
        return logits if self.offset is None else logits + self.offset

    def steps_on(self, rows: int) -> int:
        if self.epochs is None:
            return self.steps
        return self.epochs * len(batches.batch_sizes(rows, self.batch_size))


@dataclass(frozen=True, eq=False)
class Job:
    """What is particular to one node. Weights are by class."""

    data: TrainingSet
    seed: int
    start: Tensor
    sampling_weights: Floats | None = None
    loss_weights: Floats | None = None
    correction: Tensor | None = None  # added to each gradient
    anchor: Tensor | None = None  # of the proximal term, if that is not `start`
    further_loss: FurtherLoss | None = None  # no stack can work it out

    def draw(self, model: FlatModel, recipe: Recipe) -> Draws:
        return (batches.draw_epochs if recipe.epochs else batches.draw)(
            self.data,
            self.sampling_weights,
            recipe.epochs or recipe.steps,
            recipe.batch_size,
            len(model.dropouts),
            self.seed,
        )


def objective(
    recipe: Recipe,
    logits: Tensor,
    labels: Tensor,
    class_weights: Tensor | None,
    counts: Tensor | None = None,
) -> Tensor:
    """Mean over the batch of w(y)·(loss + ζ·Σ f log f). A method's own loss takes the `counts`."""
    logits = recipe.adjusted(logits)
    if logits.dim() == 2 and class_weights is None and not (recipe.zeta or recipe.loss):
        return cross_entropy(logits, labels)  # the same, in fewer operations
    losses = _own_losses(recipe.loss, logits, labels, counts) if recipe.loss else None
    log_probs = logits.log_softmax(-1)
    if losses is None:
        losses = -log_probs.gather(-1, labels.unsqueeze(-1)).squeeze(-1)
    if recipe.zeta:
        losses = losses + recipe.zeta * (log_probs.exp() * log_probs).sum(-1)
    if class_weights is not None:
        losses = losses * class_weights.gather(-1, labels)
    return losses.mean(-1)


class Gradients(Protocol):
    parameters: list[Tensor]

    def __call__(
        self, inputs: Tensor, masks: list[Tensor], labels: Tensor
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """A batch's `objective` at each node, and its gradient in the moving `parameters`."""


@dataclass(eq=False)
class Autograd:
    loss: Callable[[Tensor, list[Tensor], Tensor], Tensor]  # of inputs, masks and labels
    parameters: list[Tensor]
    recipe: Recipe

    def __call__(
        self, inputs: Tensor, masks: list[Tensor], labels: Tensor
    ) -> tuple[Tensor, Sequence[Tensor]]:
        loss, moving = self.loss(inputs, masks, labels), self.recipe.moving(self.parameters)
        total = loss.sum() if loss.dim() else loss
        return loss.detach(), torch.autograd.grad(total, moving, materialize_grads=True)


def train(
    model: FlatModel, job: Job, recipe: Recipe, draws: Draws | None = None
) -> tuple[Tensor, Tensor]:
    """One node's trained vector, which is the model's live one, and its mean loss."""
    draws = job.draw(model, recipe) if draws is None else draws
    weights = None if job.loss_weights is None else job.start.new_tensor(job.loss_weights)
    counts = job.start.new_tensor(job.data.counts) if recipe.loss else None

    def loss_of(inputs: Tensor, masks: list[Tensor], labels: Tensor) -> Tensor:
        if not job.further_loss:
            return objective(recipe, model.masked(inputs, masks), labels, weights, counts)
        with model.watching_head() as seen:
            logits = model.masked(inputs, masks)
        usual = objective(recipe, logits, labels, weights, counts)
        batch = Batch(logits, seen, inputs.contiguous(), labels, model, job.start)
        return usual + torch.as_tensor(job.further_loss(batch)).float().mean()

    gradients = Autograd(loss_of, model.parameters, recipe)
    anchor = job.start if job.anchor is None else job.anchor
    model.load(job.start)
    with (
        nullcontext() if model.built_in and not job.further_loss else seeded(job.seed, model.device)
    ):
        loss = take_steps(
            model, gradients, job.data.features, draws, recipe, anchor, job.correction
        )
    return model.read(), loss


def take_steps(
    model: FlatModel,
    gradients: Gradients,
    features: Tensor,
    draws: Draws,
    recipe: Recipe,
    start: Tensor,
    correction: Tensor | None,
) -> Tensor:
    """Train `gradients.parameters` in place. Nothing here waits for the device."""
    model.train()
    descent, losses = Descent(model, gradients.parameters, recipe, start, correction), []
    for drawn in batches.on_device(draws, model.device):
        inputs = batches.inputs(features, drawn, recipe.augment)
        loss, grads = gradients(inputs, masks_of(model, drawn), drawn[batches.LABEL])
        losses.append(loss)
        descent.step(list(grads))
    return torch.stack(losses).mean(0) if len(losses) > 1 else losses[0]


def masks_of(model: FlatModel, drawn: Tensor) -> list[Tensor]:
    return [
        batches.dropout_mask(drawn[field], layer.width, layer.rate)
        for field, layer in enumerate(model.dropouts.values(), batches.FIRST_MASK)
    ]


def _own_losses(loss: Loss, logits: Tensor, labels: Tensor, counts: Tensor | None) -> Tensor:
    """A method's loss is written for one node, and may be the batch's mean."""
    assert counts is not None
    if logits.dim() == 2:
        return loss(logits, labels, counts).expand(len(labels))
    losses: Tensor = torch.vmap(partial(_own_losses, loss))(logits, labels, counts)
    return losses


class Descent:
    """Adam, or SGD with momentum from rest, with the recipe's penalties and a correction.

    The first use of a class of `torch.optim` imports the compiler, which would add half to a
    default run. So SGD is written out.
    """

    def __init__(
        self,
        model: FlatModel,
        parameters: list[Tensor],
        recipe: Recipe,
        start: Tensor,
        correction: Tensor | None,
    ) -> None:
        self.parameters, self.recipe, self.steps = recipe.moving(parameters), recipe, 0
        self.anchor = recipe.moving(model.split(start)[: len(parameters)]) if recipe.mu else []
        self.corrections = [] if correction is None else recipe.moving(model.split(correction))
        self.adam = torch.optim.Adam(self.parameters, foreach=True) if recipe.adam else None
        self.velocity: list[Tensor] = []

    @torch.no_grad()
    def step(self, grads: list[Tensor]) -> None:
        parameters, recipe = self.parameters, self.recipe
        if recipe.weight_decay:
            grads = _plus(grads, parameters, recipe.weight_decay)
        if self.anchor:
            grads = _plus(grads, _plus(parameters, self.anchor, -1), recipe.mu)
        if self.corrections:
            grads = _plus(grads, self.corrections, 1)
        rate = cosine(recipe.lr, recipe.decay * self.steps / recipe.steps)
        self.steps += 1
        if self.adam:
            for parameter, grad in zip(parameters, grads, strict=True):
                parameter.grad = grad
            self.adam.param_groups[0]["lr"] = rate
            self.adam.step()
            self.adam.zero_grad()
            return
        if self.velocity:
            grads = _plus(grads, self.velocity, recipe.momentum)
        if recipe.momentum:
            self.velocity = grads
        torch._foreach_add_(parameters, grads, alpha=-rate)


def _plus(arrays: list[Tensor], others: list[Tensor], factor: float) -> list[Tensor]:
    return list(torch._foreach_add(arrays, others, alpha=factor))
