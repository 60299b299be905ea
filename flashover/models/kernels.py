"""Stand-ins for the `forward` of frozen layers, which a CPU runs faster than PyTorch's own."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

# Below this many multiplications in a call, or weights in a layer, calling into Python costs more than it saves.
_LARGE_PRODUCT, _MANY_WEIGHTS = 1_500_000, 100_000


def has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


class Kernel(ABC):
    """A layer with a gradient for its input alone."""

    def __init__(self, layer: Any) -> None:
        self.weight, self.bias, self.stock = layer.weight, layer.bias, layer.forward

    @abstractmethod
    def pays_for(self, x: Tensor) -> bool: ...

    @abstractmethod
    def forward(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def input_gradient(self, gradient: Tensor, shape: torch.Size) -> Tensor: ...

    def __call__(self, x: Tensor) -> Tensor:
        if not self.pays_for(x):
            return self.stock(x)
        x = x.to(self.weight.dtype)
        return _Apply.apply(x, self) if x.requires_grad else self.forward(x)


class _Apply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kernel: Kernel) -> Tensor:
        ctx.kernel, ctx.shape = kernel, x.shape
        # Autograd would refuse an in-place ReLU on a view that was made here.
        return kernel.forward(x).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.kernel.input_gradient(gradient, ctx.shape), None


class Dense(Kernel):
    """A float32 linear layer through oneDNN. PyTorch would use MKL, which leaves half of an AMD core idle."""

    @staticmethod
    def suits(layer: nn.Module) -> bool:
        return isinstance(layer, nn.Linear) and layer.weight.dtype == torch.float32 and has_onednn()

    def pays_for(self, x: Tensor) -> bool:
        return len(self.weight) >= 32 and x.numel() * len(self.weight) > _LARGE_PRODUCT

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "none", [], "")

    def input_gradient(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(gradient, self.weight.T, None, "none", [], "")


class PackedConv(Kernel):
    """A convolution whose weights are laid out for oneDNN once, and not at every call: for wide layers on few rows."""

    @staticmethod
    def suits(layer: nn.Module) -> bool:
        if not is_plain_conv(layer) or layer.weight.dtype == torch.float64:
            return False
        keeps_size = layer.stride == (1, 1) and 2 * int(layer.padding[0]) + 1 == layer.kernel_size[0]
        return keeps_size and layer.weight.numel() > _MANY_WEIGHTS and has_onednn()

    def pays_for(self, x: Tensor) -> bool:
        return x.ndim == 4 and x.numel() < 2 * self.weight.numel()

    def forward(self, x: Tensor) -> Tensor:
        return self._convolve(x, self._packed, self.bias)

    def input_gradient(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        return self._convolve(gradient, self._packed_reverse, None)

    @cached_property
    def _geometry(self) -> tuple[list[int], list[int], list[int], int]:
        """Padding, stride, dilation and groups."""
        return [self.weight.shape[2] // 2] * 2, [1, 1], [1, 1], 1

    @cached_property
    def _packed(self) -> Tensor:
        return self._pack(self.weight)

    @cached_property
    def _packed_reverse(self) -> Tensor:
        return self._pack(self.weight.transpose(0, 1).flip(2, 3))

    def _pack(self, weight: Tensor) -> Tensor:
        return torch.ops.mkldnn._reorder_convolution_weight(weight, *self._geometry, [1, weight.shape[1], 14, 14])

    def _convolve(self, x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        return torch.ops.mkldnn._convolution_pointwise(x, packed, bias, *self._geometry, "none", [], "")


class WaveformConv:
    """A convolution of one channel as a matrix product, which is many times faster."""

    def __init__(self, conv: nn.Conv1d) -> None:
        self.weight, self.stride = conv.weight[:, 0], conv.stride[0]

    @staticmethod
    def suits(layer: nn.Module) -> bool:
        if not isinstance(layer, nn.Conv1d):
            return False
        return (layer.in_channels, layer.padding, layer.dilation) == (1, (0,), (1,)) and layer.bias is None

    def __call__(self, x: Tensor) -> Tensor:
        return self.weight @ x[:, 0].unfold(1, self.weight.shape[1], self.stride).mT.to(self.weight.dtype)


def is_plain_conv(layer: nn.Module) -> TypeGuard[nn.Conv2d]:
    """Two-dimensional, the same along both axes, and with no groups, dilation or special padding."""
    if not isinstance(layer, nn.Conv2d) or isinstance(layer.padding, str):
        return False
    square = all(len(set(pair)) == 1 for pair in (layer.kernel_size, layer.stride, layer.padding))
    return square and layer.groups == 1 and layer.dilation == (1, 1) and layer.padding_mode == "zeros"
