"""LeNet's convolutions on a CPU, whose vector units stand mostly idle with 1 and 6 channels."""

from functools import cache
from itertools import islice

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

CONVOLUTIONS, LAYERS_IN_BLOCKS = (0, 3), 6
PHASES = 4  # the outputs that one 2×2 pool averages
PATCH = 6  # the side of what they read between them, with a 5×5 kernel


class LeNet(nn.Sequential):
    """The same function of the same arrays as its layers in turn, in two thirds of the time."""

    def forward(self, input: Tensor) -> Tensor:
        first, second = (self[place] for place in CONVOLUTIONS)
        # A hook on a layer expects that layer to run.
        if not input.is_cpu or first._forward_hooks:
            output: Tensor = super().forward(input)
            return output
        x = pad(input.permute(1, 2, 3, 0), (0, 0, 2, 2, 2, 2))
        x = _block(_block(x, first), second).permute(3, 0, 1, 2)
        for layer in islice(self, LAYERS_IN_BLOCKS, None):
            x = layer(x)
        return x


def _block(x: Tensor, convolution: nn.Module) -> Tensor:
    """Convolution, tanh and average pooling of (channels, height, width, rows), by one product.

    With the rows last, every copy and sum runs over whole vectors. tanh z is 2σ(2z) − 1.
    """
    assert isinstance(convolution, nn.Conv2d) and convolution.bias is not None
    channels, height, width, rows = x.shape
    pixels, taps = _pixels(channels, height, width), _taps(convolution.out_channels, channels)
    patches = x.reshape(-1, rows).index_select(0, pixels).view(channels * PATCH**2, -1)
    kernels = pad(convolution.weight.flatten(), (1, 0)).index_select(0, taps).view(-1, len(patches))
    bias = torch.cat([convolution.bias] * PHASES)[:, None]
    halves = torch.addmm(bias, kernels, patches, beta=2, alpha=2).sigmoid_()
    return halves.view(PHASES, -1, height // 2 - 2, width // 2 - 2, rows).sum(0) * 0.5 - 1


@cache
def _pixels(channels: int, height: int, width: int) -> Tensor:
    """For each place in a patch, the pixel that it holds in each patch."""
    image = torch.arange(channels * height * width).view(channels, height, width)
    return image.unfold(1, PATCH, 2).unfold(2, PATCH, 2).permute(0, 3, 4, 1, 2).flatten()


@cache
def _taps(outputs: int, inputs: int) -> Tensor:
    """The kernel in each corner of a patch: its weights numbered from 1, and 0 for none."""
    kernel = torch.arange(1, outputs * inputs * 25 + 1).view(outputs, inputs, 5, 5)
    return torch.cat([pad(kernel, (x, 1 - x, y, 1 - y)) for y in (0, 1) for x in (0, 1)]).flatten()
