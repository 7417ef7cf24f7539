"""Drawing batches. All of a round's random numbers are drawn at once and sent to the device."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from fedshift.settings import Augment
from fedshift.support.arrays import Features, Floats, Ints
from fedshift.support.seeds import generator

MASK_PATTERNS = 2**16
ROW, LABEL, DOWN, RIGHT, FLIP, FIRST_MASK = range(6)

Draws = Ints | list[Ints]  # (fields, batch) for each step; a list where batches differ in size


@dataclass(eq=False)
class TrainingSet:
    """Labelled rows, resident on the device."""

    features: Tensor
    labels: Ints
    counts: Ints
    rows_by_class: Ints

    @classmethod
    def of(
        cls, features: Features, labels: Ints, classes: int, device: torch.device
    ) -> "TrainingSet":
        counts = np.bincount(labels, minlength=classes)
        order = np.argsort(labels, kind="stable")
        return cls(torch.from_numpy(features).to(device), labels, counts, order)


def draw(
    data: TrainingSet,
    class_weights: Floats | None,
    steps: int,
    batch_size: int,
    dropouts: int,
    seed: int,
) -> Ints:
    """(steps, fields, batch): rows drawn with replacement by weight, and each one's noise."""
    rng = np.random.default_rng(seed)
    draws = rng.integers(MASK_PATTERNS, size=(steps, FIRST_MASK + dropouts, batch_size))
    which_class, which_row = rng.random((2, steps, batch_size))
    mass = np.cumsum(data.counts if class_weights is None else data.counts * class_weights)
    labels = np.searchsorted(mass, which_class * mass[-1], side="right")
    first_rows = np.cumsum(data.counts) - data.counts
    offsets = (which_row * data.counts[labels]).astype(np.int64)
    draws[:, ROW], draws[:, LABEL] = data.rows_by_class[first_rows[labels] + offsets], labels
    return draws


def draw_epochs(
    data: TrainingSet,
    class_weights: Floats | None,
    epochs: int,
    batch_size: int,
    dropouts: int,
    seed: int,
) -> list[Ints]:
    """As `draw`, but each epoch shuffles the rows and cuts them into batches."""
    rng, sizes = np.random.default_rng(seed), batch_sizes(len(data.labels), batch_size)
    rows = np.concatenate(
        [np.resize(_epoch(data.labels, class_weights, rng), sum(sizes)) for _ in range(epochs)]
    )
    draws = rng.integers(MASK_PATTERNS, size=(FIRST_MASK + dropouts, len(rows)))
    draws[ROW], draws[LABEL] = rows, data.labels[rows]
    return np.split(draws, np.cumsum(sizes * epochs)[:-1], axis=1)


def batch_sizes(rows: int, batch_size: int) -> list[int]:
    """Of one epoch. Batch norm fails on one row, which so joins the batch before, or is doubled."""
    full, rest = divmod(rows, batch_size)
    if rest == 1:
        return [batch_size] * (full - 1) + [batch_size + 1 if full else 2]
    return [batch_size] * full + [rest] * (rest > 0)


def _epoch(labels: Ints, class_weights: Floats | None, rng: np.random.Generator) -> Ints:
    """Weighted, by systematic sampling: a row comes as often as it is due, rounded up or down."""
    order = rng.permutation(len(labels))
    if class_weights is None:
        return order
    mass = np.cumsum(class_weights[labels[order]])
    marks = (np.arange(len(order)) + rng.random()) / len(order) * mass[-1]
    return rng.permutation(order[np.searchsorted(mass, marks, side="right")])


def on_device(draws: Draws, device: torch.device) -> Iterable[Tensor]:
    """Each step's draws, sent in one piece."""
    if isinstance(draws, np.ndarray):
        return torch.from_numpy(draws).to(device)
    joined = torch.from_numpy(np.concatenate(draws, axis=-1)).to(device)
    return torch.split(joined, [drawn.shape[-1] for drawn in draws], dim=-1)


def stacked(each_drawn: Sequence[Draws], first_rows: Sequence[int]) -> Draws:
    """(fields, nodes, batch) for each step, for nodes whose rows lie in one tensor."""
    if isinstance(each_drawn[0], list):
        steps = zip(*each_drawn, strict=True)
        return [np.asarray(stacked(step, first_rows)) for step in steps]
    draws: Ints = np.stack(each_drawn, axis=-2)
    draws[..., ROW, :, :] += np.array(first_rows)[:, None]
    return draws


def inputs(features: Tensor, drawn: Tensor, augment: Augment) -> Tensor:
    """One step's rows, for one node or a stack. Shifts repeat the image's edge."""
    if augment == "none":
        rows = features.index_select(0, drawn[ROW].flatten())
        return rows.view(*drawn[ROW].shape, *features.shape[1:])
    height, width = features.shape[2:]
    down, right = (_shifts(side, features.device) for side in (height, width))
    choices = len(right) // 2
    mirrored = drawn[FLIP] % 2 * choices if augment == "shift-flip" else 0
    ys, xs = down[drawn[DOWN] % (len(down) // 2)], right[drawn[RIGHT] % choices + mirrored]
    return features[drawn[ROW, ..., None, None], :, ys[..., None], xs[..., None, :]].movedim(-1, -3)


def dropout_mask(patterns: Tensor, width: int, rate: float) -> Tensor:
    """Each row's mask is a window on one fixed random sequence: a copy, not a fresh draw."""
    windows = _mask_windows(width, rate, patterns.device)
    return windows.index_select(0, patterns.flatten()).view(*patterns.shape, width)


@cache
def _mask_windows(width: int, rate: float, device: torch.device) -> Tensor:
    kept = generator(0, "dropout").random(MASK_PATTERNS + width) >= rate
    return torch.tensor(kept / (1 - rate), dtype=torch.float32, device=device).unfold(0, width, 1)


@cache
def _shifts(side: int, device: torch.device) -> Tensor:
    """Pixel positions for each shift (±2 at 28 or 32 pixels), then the same mirrored."""
    reach = max(side // 14, 1)
    shifted = (torch.arange(side) + torch.arange(-reach, reach + 1)[:, None]).clamp(0, side - 1)
    return torch.cat([shifted, shifted.flip(1)]).to(device)
