"""Any PyTorch classifier. From this folder: fedshift simulate --model own_model:build"""

from math import prod

from torch import nn


def build(shape: tuple[int, ...], classes: int) -> nn.Module:
    """`shape` is one row's: (features,) for a table, (channels, height, width) for images."""
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(prod(shape), 64),
        nn.GELU(),
        nn.Dropout(0.1),
        nn.Linear(64, classes),
    )
