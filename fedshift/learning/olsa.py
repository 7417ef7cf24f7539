"""One-step label shift adaptation (Fan, Ouyang, Luo, Zhang and Hou).

The classifier h and the class weights w are learnt together. The lower level has a closed
form in h, so autograd carries the paper's implicit gradient (equation 16) through it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import softmax
from torch import Tensor, nn

from fedshift.errors import DivergedError
from fedshift.learning.batches import TrainingSet
from fedshift.support.arrays import Features, Floats

# For γ < 1 the loss grows as a power of 1/h. It is cut off where that power reaches e⁵.
LARGEST_LOG_POWER = 5.0


@dataclass(frozen=True)
class OlsaSettings:
    steps: int
    lr: float
    gamma: float
    lam: float
    beta: float
    batch_size: int
    # With λ = 0, our reading of ADM-OS (Fan et al., arXiv 2411.02047), from the OLSA paper's
    # account: no debiasing term, and each step holds the weights fixed.
    adm: bool = False


def gamma_loss(log_probs: Tensor, gamma: float) -> Tensor:
    """γ/(γ−1)·(1 − h^(1−1/γ)) for each entry; −log h at γ = 1 (equation 8)."""
    if gamma == 1:
        return -log_probs
    power = 1 - 1 / gamma
    return -torch.expm1((power * log_probs).clamp(max=LARGEST_LOG_POWER)) / power


def class_weights(target_probs: Tensor, source_prior: Tensor, pull: Tensor, lam: float) -> Tensor:
    """w = (mean h + λu) / ((1 + λ)p), which solves the lower level (equation 13)."""
    return (target_probs.mean(0) + lam * pull) / ((1 + lam) * source_prior)


def debiased_risk(
    *,
    source_losses: Tensor,
    source_y: Tensor,
    source_probs: Tensor,
    target_losses: Tensor,
    target_probs: Tensor,
    weights: Tensor,
    beta: float,
) -> Tensor:
    """mean w(y)·L(h, y) + β(H_t − H_s) (equation 4). Losses are L(h, c), a row by a class."""
    weighted = weights * source_losses
    labelled = weighted.gather(1, source_y[:, None]).mean()
    on_target = (target_probs * target_losses).sum(1).mean()
    on_source = (source_probs * weighted).sum(1).mean()
    return labelled + beta * (on_target - on_source)


def objective(
    source_logits: Tensor,
    target_logits: Tensor,
    *,
    source_y: Tensor,
    source_probs: Tensor,
    source_prior: Tensor,
    pull: Tensor,
    settings: OlsaSettings,
) -> Tensor:
    """The upper level with the lower level's solution put in (equation 14)."""
    target_log_probs = target_logits.log_softmax(1)
    target_probs = target_log_probs.exp()
    weights = class_weights(target_probs, source_prior, pull, settings.lam)
    if settings.adm:
        weights, source_probs = weights.detach(), 0 * source_probs
    return debiased_risk(
        source_losses=gamma_loss(source_logits.log_softmax(1), settings.gamma),
        source_y=source_y,
        source_probs=source_probs,
        target_losses=gamma_loss(target_log_probs, settings.gamma),
        target_probs=target_probs,
        weights=weights,
        beta=settings.beta,
    )


def fit_olsa(
    model: nn.Module,
    data: TrainingSet,
    target_rows: Features | Tensor,
    source_probs: Floats,
    pull: Floats,
    settings: OlsaSettings,
    rng: np.random.Generator,
    scale: float = 1.0,
    offset: Floats | None = None,
) -> None:
    """Train `model` in place, with h = softmax(scale·model(x) + offset) over the held classes.

    `source_probs` is the frozen source model on `data`, and `pull` the prior u that the
    weights are drawn toward. Both cover every class. The model is left in evaluation mode.
    """
    # Batch norm keeps its statistics: a skewed or tiny batch would spoil them.
    model.eval()
    source_x, source_y = data.features, torch.from_numpy(data.labels)
    held, labels, counts = torch.unique(source_y, return_inverse=True, return_counts=True)
    if len(held) < 2 or not len(target_rows):
        return
    held, labels = held.to(source_x.device), labels.to(source_x.device)
    target_x = torch.as_tensor(target_rows, device=source_x.device)
    shift = 0 if offset is None else source_x.new_tensor(offset)[held]
    toward = _renormalised(source_x.new_tensor(pull)[held])
    frozen = _renormalised(source_x.new_tensor(source_probs)[:, held])
    source_prior = counts.to(source_x) / len(labels)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(parameters, settings.lr, foreach=True)
    for _ in range(settings.steps):
        source, target = (batch_of(x, settings.batch_size, rng) for x in (source_x, target_x))
        with _differentiable(model):
            outputs = model(torch.cat([source_x[source], target_x[target]]))
        logits = scale * outputs[:, held] + shift
        loss = objective(
            logits[: len(source)],
            logits[len(source) :],
            source_y=labels[source],
            source_probs=frozen[source],
            source_prior=source_prior,
            pull=toward,
            settings=settings,
        )
        if not loss.isfinite():
            raise DivergedError("OLSA's loss is not finite. Lower --olsa-lr.")
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        optimizer.zero_grad()


@contextmanager
def _differentiable(model: nn.Module) -> Iterator[None]:
    """cuDNN's recurrent layers give gradients only in training mode: use that, without dropout."""
    rates = {layer: layer.dropout for layer in model.modules() if isinstance(layer, nn.RNNBase)}
    for layer in rates:
        layer.training, layer.dropout = True, 0.0
    try:
        yield
    finally:
        for layer, rate in rates.items():
            layer.training, layer.dropout = False, rate


def batch_of(rows: Tensor, size: int, rng: np.random.Generator) -> Tensor:
    """Positions of `size` different rows, or of all if there are fewer."""
    picked = rng.choice(len(rows), min(size, len(rows)), replace=False)
    return torch.from_numpy(picked).to(rows.device)


def keep_absent_classes(
    corrected_probs: Floats, olsa_logits: Floats, held: NDArray[np.bool_]
) -> Floats:
    """Classes that a node lacks keep their prior-corrected probability; h shares out the rest."""
    probs = np.array(corrected_probs, dtype=np.float64)
    if held.any():
        probs[:, held] = probs[:, held].sum(1, keepdims=True) * softmax(olsa_logits[:, held], 1)
    return probs


def _renormalised(probs: Tensor) -> Tensor:
    probs = probs.clamp(min=1e-30)
    return probs / probs.sum(-1, keepdim=True)
