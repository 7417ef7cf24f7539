"""The learning rate over time."""

import math


def cosine(rate: float, progress: float) -> float:
    """From `rate` at progress 0 down to nothing at 1."""
    return rate * (1 + math.cos(math.pi * progress)) / 2
