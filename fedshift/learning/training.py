"""A node's local steps. `take_steps` defines them for one node and for a stack alike."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from fedshift.learning import batches
from fedshift.learning.adam import Adam
from fedshift.learning.batches import Draws, TrainingSet
from fedshift.learning.schedule import cosine
from fedshift.models.flat import FlatModel
from fedshift.settings import Augment
from fedshift.support.arrays import Floats

Forward = Callable[[Tensor, list[Tensor]], Tensor]
Loss = Callable[[Tensor, Tensor, Tensor], Tensor]  # as `Method.loss`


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
    adam: bool = False
    decay: bool = False  # of Adam's rate over the steps, along a cosine
    augment: Augment = "none"
    loss: Loss | None = None  # in place of cross-entropy
    epochs: int | None = None  # in place of `steps`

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
    logits: Tensor,
    labels: Tensor,
    class_weights: Tensor | None,
    zeta: float,
    losses: Tensor | None = None,
) -> Tensor:
    """Mean over the batch of w(y)·(loss + ζ·Σ f log f). The usual `losses` are cross-entropies."""
    if logits.dim() == 2 and class_weights is None and not zeta and losses is None:
        return cross_entropy(logits, labels)  # the same, in fewer operations
    log_probs = logits.log_softmax(-1)
    if losses is None:
        losses = -log_probs.gather(-1, labels.unsqueeze(-1)).squeeze(-1)
    if zeta:
        losses = losses + zeta * (log_probs.exp() * log_probs).sum(-1)
    if class_weights is not None:
        losses = losses * class_weights.gather(-1, labels)
    return losses.mean(-1)


class Gradients(Protocol):
    parameters: list[Tensor]

    def __call__(
        self, inputs: Tensor, masks: list[Tensor], labels: Tensor
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """A batch's `objective` at each node, and its gradient in each of the `parameters`."""


@dataclass(eq=False)
class Autograd:
    forward: Forward
    parameters: list[Tensor]
    recipe: Recipe
    loss_weights: Tensor | None
    counts: Tensor | None  # of each class, for a method's own loss

    def __call__(
        self, inputs: Tensor, masks: list[Tensor], labels: Tensor
    ) -> tuple[Tensor, Sequence[Tensor]]:
        logits, recipe = self.forward(inputs, masks), self.recipe
        own = _own_losses(recipe.loss, logits, labels, self.counts) if recipe.loss else None
        loss = objective(logits, labels, self.loss_weights, recipe.zeta, own)
        total = loss.sum() if loss.dim() else loss
        return loss.detach(), torch.autograd.grad(total, self.parameters, materialize_grads=True)


def train(
    model: FlatModel, job: Job, recipe: Recipe, draws: Draws | None = None
) -> tuple[Tensor, Tensor]:
    """One node's trained vector, which is the model's live one, and its mean loss."""
    draws = job.draw(model, recipe) if draws is None else draws

    def forward(inputs: Tensor, masks: list[Tensor]) -> Tensor:
        for layer, mask in zip(model.dropouts.values(), masks, strict=True):
            layer.hand(mask)
        logits: Tensor = model.module(model.arrange(inputs))
        return logits

    model.load(job.start)
    model.train()
    if not model.built_in:
        torch.manual_seed(job.seed)  # for a user's own dropout
    try:
        weights = None if job.loss_weights is None else job.start.new_tensor(job.loss_weights)
        counts = job.start.new_tensor(job.data.counts) if recipe.loss else None
        loss = take_steps(
            model,
            Autograd(forward, model.parameters, recipe, weights, counts),
            job.data.features,
            batches.on_device(draws, model.device),
            recipe,
            job.start,
            job.correction,
        )
    finally:
        for layer in model.dropouts.values():
            layer.hand(None)
    return model.read(), loss


def take_steps(
    model: FlatModel,
    gradients: Gradients,
    features: Tensor,
    draws: Iterable[Tensor],
    recipe: Recipe,
    start: Tensor,
    correction: Tensor | None,
) -> Tensor:
    """Train `gradients.parameters` in place. Nothing here waits for the device."""
    parameters = gradients.parameters
    anchor = model.split(start)[: len(parameters)] if recipe.mu else []
    corrections = [] if correction is None else model.split(correction)
    optimiser = ScheduledAdam(parameters, recipe) if recipe.adam else Sgd(parameters, recipe)
    losses = []
    for drawn in draws:
        masks = [
            batches.dropout_mask(drawn[field], layer.width, layer.rate)
            for field, layer in enumerate(model.dropouts.values(), batches.FIRST_MASK)
        ]
        inputs = batches.inputs(features, drawn, recipe.augment)
        loss, grads = gradients(inputs, masks, drawn[batches.LABEL])
        losses.append(loss)
        with torch.no_grad():
            if recipe.weight_decay:
                grads = torch._foreach_add(list(grads), parameters, alpha=recipe.weight_decay)
            if anchor:
                drift = torch._foreach_sub(parameters, anchor)
                grads = torch._foreach_add(list(grads), drift, alpha=recipe.mu)
            if corrections:
                grads = torch._foreach_add(list(grads), corrections)
            optimiser.step(grads)
    return torch.stack(losses).mean(0) if len(losses) > 1 else losses[0]


def _own_losses(loss: Loss, logits: Tensor, labels: Tensor, counts: Tensor | None) -> Tensor:
    """A method's loss is written for one node, and may be the batch's mean."""
    assert counts is not None
    if logits.dim() == 2:
        return loss(logits, labels, counts).expand(len(labels))
    losses: Tensor = torch.vmap(partial(_own_losses, loss))(logits, labels, counts)
    return losses


class ScheduledAdam:
    """Adam at the recipe's rate for each step."""

    def __init__(self, parameters: list[Tensor], recipe: Recipe) -> None:
        self.adam = Adam(parameters, recipe.lr)
        self.rates = (
            cosine(recipe.lr, recipe.decay * step / recipe.steps) for step in range(recipe.steps)
        )

    def step(self, grads: Sequence[Tensor]) -> None:
        self.adam.lr = next(self.rates)
        self.adam.step(grads)


class Sgd:
    """SGD with heavy-ball momentum, which starts from rest."""

    def __init__(self, parameters: list[Tensor], recipe: Recipe) -> None:
        self.parameters, self.recipe = parameters, recipe
        self.velocity: list[Tensor] = []

    def step(self, grads: Sequence[Tensor]) -> None:
        direction = list(grads)
        if self.velocity:
            direction = list(
                torch._foreach_add(direction, self.velocity, alpha=self.recipe.momentum)
            )
        if self.recipe.momentum:
            self.velocity = direction
        torch._foreach_add_(self.parameters, direction, alpha=-self.recipe.lr)
