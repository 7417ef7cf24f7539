"""A linear model on fixed features of an image.

Under differential privacy each weight costs noise, and features that need no training beat those
that do (Tramèr and Boneh, 2021). These are histograms of edge directions, as in HOG.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

CELLS, DIRECTIONS = 7, 4


class Edges(nn.Module):
    """For each of 7×7 cells: how strong its edges are in four directions, and its colour."""

    def forward(self, images: Tensor) -> Tensor:
        if images.dim() == 2:  # features that were worked out beforehand
            return images
        grey = functional.pad(images.mean(1, keepdim=True), (1, 1, 1, 1), mode="replicate")
        across = grey[..., 1:-1, 2:] - grey[..., 1:-1, :-2]
        down = grey[..., 2:, 1:-1] - grey[..., :-2, 1:-1]
        slopes = [across, (across + down) * 0.5**0.5, down, (down - across) * 0.5**0.5]
        strength = torch.cat(slopes, 1).abs_()
        standing_out = (strength - strength.mean(1, keepdim=True)).relu_()
        cells = torch.cat([_cell_means(standing_out).sqrt(), _cell_means(images)], 1)
        return functional.layer_norm(cells, (CELLS, CELLS)).flatten(1)


def feature_count(channels: int) -> int:
    return (channels + DIRECTIONS) * CELLS**2


def _cell_means(images: Tensor) -> Tensor:
    """As adaptive average pooling, which is several times slower on a CPU."""
    down, across = (
        functional.adaptive_avg_pool1d(torch.eye(side, device=images.device), CELLS)
        for side in images.shape[-2:]
    )
    return down.T @ (images @ across)
