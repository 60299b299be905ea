"""A quicker input gradient for thin or strided convolutions on the CPU.

Vector units work across channels, so the stock backward pass onto one or three channels leaves most lanes idle.
The same gradient is a forward convolution that writes a block of pixels as channels, which are then laid out again.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flashover.models.kernels import ConvKernel, is_plain_conv

_WANTED_CHANNELS = 12


class SubpixelConv(ConvKernel):
    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__(conv)
        outputs, channels, kernel, _ = conv.weight.shape
        self.hop = 1
        while channels * (self.hop * self.stride) ** 2 < _WANTED_CHANNELS:
            self.hop += 1
        self.block = self.hop * self.stride
        reach = -(-kernel // self.stride)
        self.taps = reach + self.hop - 1
        # Which weight joins each pixel of a block to each tap; index `kernel` is an added zero.
        source = torch.arange(self.block)[:, None] - self.stride * (torch.arange(self.taps) - reach + 1)
        source = source.masked_fill((source < 0) | (source >= kernel), kernel)
        spread = F.pad(conv.weight, (0, 1, 0, 1))[:, :, source][..., source]
        spread = spread.permute(2, 4, 1, 0, 3, 5).reshape(-1, outputs, self.taps, self.taps)
        self.reverse = spread.contiguous(memory_format=torch.channels_last)

    @staticmethod
    def suits(layer: nn.Module) -> bool:
        if not is_plain_conv(layer):
            return False
        return layer.in_channels <= 4 or (layer.stride[0] == 2 and layer.kernel_size[0] % 2 == 0)

    def input_gradient(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        height, width = shape[2:]
        blocks = F.conv2d(gradient, self.reverse, None, self.hop, self.taps - 1)
        rows, _, down, across = blocks.shape
        pixels = blocks.view(rows, self.block, self.block, -1, down, across)
        if pixels.shape[3] <= 4:
            pixels = pixels.permute(0, 3, 4, 1, 5, 2).reshape(rows, -1, down * self.block, across * self.block)
        else:
            pixels = pixels.permute(0, 4, 1, 5, 2, 3).reshape(rows, down * self.block, across * self.block, -1)
            pixels = pixels.permute(0, 3, 1, 2)
        skip = self.padding + self.block - self.stride
        return F.pad(pixels, (-skip, width + skip - pixels.shape[3], -skip, height + skip - pixels.shape[2]))
