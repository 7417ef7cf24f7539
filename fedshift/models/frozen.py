"""The part of a model that does not train. Every party builds it, so it is never sent."""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from fedshift.errors import InputError
from fedshift.support.seeds import generator

PATTERN = 4093  # a prime, so that it lines up with no layer's rows
TOLERANCE = 1e-4  # far above the rounding by which two machines' random numbers differ


def frozen_names(module: nn.Module, prefix: str = "", within_frozen: bool = False) -> Iterator[str]:
    """Parameters without `requires_grad`, and the buffers of layers in which nothing trains.

    A layer without parameters goes with the one that holds it.
    """
    trains = [parameter.requires_grad for parameter in module.parameters()]
    frozen = not any(trains) if trains else within_frozen
    for name, parameter in module.named_parameters(recurse=False):
        if not parameter.requires_grad:
            yield prefix + name
    if frozen:
        yield from (prefix + name for name, _ in module.named_buffers(recurse=False))
    for name, child in module.named_children():
        yield from frozen_names(child, f"{prefix}{name}.", frozen)


def fingerprint(arrays: Mapping[str, Tensor]) -> float | None:
    """One number that moves with any array's size or direction. A hash would move with rounding."""
    if not arrays:
        return None
    total = 0.0
    for name, array in arrays.items():
        values = array.detach().cpu().flatten().float()
        folded = nn.functional.pad(values, (0, -len(values) % PATTERN)).view(-1, PATTERN)
        folded = folded.sum(0, dtype=torch.float64)
        pattern = torch.from_numpy(generator(0, name).standard_normal(PATTERN))
        if norm := float(folded.norm()):
            total += float(folded @ pattern) / norm + math.log1p(norm)
    return total


def check_same(found: float | None, expected: float, model: str, cure: str) -> None:
    if found is None or abs(found - expected) > TOLERANCE:
        raise InputError(f"{model} builds other frozen weights here than the run has. {cure}")
