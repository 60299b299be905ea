"""Wide 3×3 convolutions with a quarter of the multiplications (Lavin and Gray 2016), for CPUs that have only float32.

Each 6×6 tile of the input and each filter is taken as a polynomial and evaluated at 36 points. There the convolution is
one matrix product over channels, and interpolating gives a 4×4 tile of the output.
"""

from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flashover.models.kernels import Kernel, is_plain_conv
from flashover.models.precision import native_bfloat16

_SIDE, _TILE = 4, 6
# With infinity as the sixth, these round least.
_POINTS = (0.0, 1.0, -1.0, 2.0, -0.5)
# Narrower layers spend the gain on moving tiles, and wider ones take too much memory: four times their weights.
_CHANNELS = range(96, 641)
# Fewer tiles leave the product waiting for its weights. So do small parts, while large ones leave a thread's cache.
_FEW_TILES, _TILES_IN_A_PART = 24, 128
# How far whole tiles may exceed the image's area.
_MOST_PADDING = 1.4


def _evaluation(terms: int) -> Tensor:
    """From a polynomial's coefficients to its values at the points."""
    finite = torch.linalg.vander(torch.tensor(_POINTS, dtype=torch.float64, device="cpu"), N=terms)
    return torch.cat([finite, torch.eye(terms).to(finite)[-1:]])


class WinogradConv(Kernel):
    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__(conv)
        along_one_axis = _evaluation(3), _evaluation(_TILE).inverse().T, _evaluation(_SIDE).T
        self._of_filter, self._of_input, self._to_output = (
            torch.kron(matrix.contiguous(), matrix.contiguous()).to(conv.weight) for matrix in along_one_axis
        )

    @staticmethod
    def suits(layer: nn.Module) -> bool:
        if not is_plain_conv(layer) or (layer.kernel_size[0], layer.stride[0], layer.padding[0]) != (3, 1, 1):
            return False
        wide = layer.in_channels in _CHANNELS and layer.out_channels in _CHANNELS
        # PyTorch's matrix product is slower than its convolution on AMD's processors with bfloat16.
        x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX") and not native_bfloat16(layer.weight.device)
        return wide and x86 and layer.weight.dtype == torch.float32

    def pays_for(self, x: Tensor) -> bool:
        tiles = _tiles(x.shape[-2]) * _tiles(x.shape[-1])
        return x.ndim == 4 and len(x) * tiles >= _FEW_TILES and tiles * _SIDE**2 <= _MOST_PADDING * x[0, 0].numel()

    @cached_property
    def _filters(self) -> Tensor:
        """Shape (points, input channels, output channels)."""
        weight = self.weight.permute(2, 3, 1, 0)
        return (self._of_filter @ weight.reshape(9, -1)).view(-1, *weight.shape[2:])

    def forward(self, x: Tensor) -> Tensor:
        return _convolved(x, self._of_input, self._filters, self._to_output, self.bias)

    def input_gradient(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        # That is a convolution with each filter turned round; turning each tile round instead needs no second copy.
        return _convolved(gradient, self._of_input.flip(1), self._filters.mT, self._to_output.flip(0), None)


def _tiles(pixels: int) -> int:
    return -(-pixels // _SIDE)


def _convolved(x: Tensor, of_input: Tensor, filters: Tensor, to_output: Tensor, bias: Tensor | None) -> Tensor:
    (images, channels, height, width), outputs = x.shape, filters.shape[2]
    down, across = _tiles(height), _tiles(width)
    result = x.new_empty(images, down, _SIDE, across, _SIDE, outputs)
    parts = max(1, images * down * across // (_TILES_IN_A_PART * torch.get_num_threads()))
    for part, into in zip(x.permute(0, 2, 3, 1).chunk(parts), result.chunk(parts), strict=True):
        padded = F.pad(part, (0, 0, 1, _SIDE * across + 1 - width, 1, _SIDE * down + 1 - height))
        tiles = padded.unfold(1, _TILE, _SIDE).unfold(2, _TILE, _SIDE).permute(4, 5, 0, 1, 2, 3).reshape(_TILE**2, -1)
        products = (of_input @ tiles).view(_TILE**2, -1, channels) @ filters
        pixels = (to_output @ products.flatten(1)).view(_SIDE, _SIDE, -1, down, across, outputs)
        torch.add(pixels.permute(2, 3, 0, 4, 1, 5), 0 if bias is None else bias, out=into)
    return (
        result.view(images, _SIDE * down, _SIDE * across, outputs)[:, :height, :width].contiguous().permute(0, 3, 1, 2)
    )
