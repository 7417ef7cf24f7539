"""LeNet's convolutions on a CPU, whose vector units stand mostly idle with 1 and 6 channels."""

from functools import cache
from itertools import islice

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

CONVOLUTIONS, LAYERS_IN_BLOCKS = (0, 3), 6
PHASES = 4  # the outputs that one 2×2 pool averages
PATCH = 6  # the side of what they read between them, with a 5×5 kernel
ONE, ZERO, FIRST_PIXEL = range(3)  # the values that patches are gathered from


class LeNet(nn.Sequential):
    """The same function of the same arrays as its layers in turn, in fewer operations."""

    def forward(self, input: Tensor) -> Tensor:
        first, second = (self[place] for place in CONVOLUTIONS)
        # A hook on a layer expects that layer to run.
        if not input.is_cpu or first._forward_hooks:
            output: Tensor = super().forward(input)  # type: ignore[no-untyped-call]
            return output
        x = _block(_block(input.permute(1, 2, 3, 0), first, gain=2), second, gain=1)
        x = (x.flatten(0, 2) / 2).T
        for layer in islice(self, LAYERS_IN_BLOCKS, None):
            x = layer(x)
        return x


def _block(x: Tensor, convolution: nn.Module, gain: int) -> Tensor:
    """Convolution, tanh and average pooling of (channels, height, width, rows), by one product.

    With the rows last, every copy and sum runs over whole vectors. As tanh z is 2σ(2z) − 1, the
    result is doubled, and the kernels' `gain` is 2, or 1 if `x` is such a result.
    """
    assert isinstance(convolution, nn.Conv2d) and convolution.bias is not None
    channels, height, width, rows = x.shape
    pixels = _pixels(channels, height, width, int(convolution.padding[0]))
    taps = _taps(convolution.out_channels, channels)
    values = torch.cat([torch.eye(2, 1).expand(2, rows), x.reshape(-1, rows)])
    patches = values.index_select(0, pixels.flatten()).view(len(pixels), -1)
    weights = torch.cat([torch.zeros(1), 2 * convolution.bias, gain * convolution.weight.flatten()])
    kernels = weights.index_select(0, taps.flatten()).view(taps.shape)
    doubled = (kernels @ patches).sigmoid_().sum(0).sub_(PHASES / 2)
    return doubled.view(-1, *pixels.shape[1:], rows)


@cache
def _pixels(channels: int, height: int, width: int, padding: int) -> Tensor:
    """For each place in a patch, what it holds in each patch. The first place is for the bias."""
    image = torch.arange(channels * height * width).view(channels, height, width) + FIRST_PIXEL
    patches = pad(image, [padding] * 4, value=ZERO).unfold(1, PATCH, 2).unfold(2, PATCH, 2)
    return pad(patches.permute(0, 3, 4, 1, 2).flatten(0, 2), (0, 0, 0, 0, 1, 0), value=ONE)


@cache
def _taps(outputs: int, inputs: int) -> Tensor:
    """The bias and the kernel in each corner of a patch, numbered from 1, with 0 for no weight."""
    biases = torch.arange(1, outputs + 1)[:, None]
    kernel = torch.arange(outputs * inputs * 25).view(outputs, inputs, 5, 5) + outputs + 1
    corners = (pad(kernel, (x, 1 - x, y, 1 - y)).flatten(1) for y in (0, 1) for x in (0, 1))
    return torch.stack([torch.cat([biases, corner], 1) for corner in corners])
