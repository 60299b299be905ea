"""Stand-ins for the `forward` of frozen layers, which a CPU runs faster than PyTorch's own."""

from abc import ABC, abstractmethod
from itertools import product
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flashover.models.precision import has_amx, native_bfloat16

# Below this many multiplications in a call, calling into Python costs more than it saves.
_LARGE_PRODUCT = 1_500_000
# Likewise for the values of a convolution's input.
_FEW_VALUES = 10_000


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
    """A float32 linear layer through oneDNN. PyTorch would use MKL, which leaves AMD's AVX-512 idle."""

    @staticmethod
    def suits(layer: nn.Module) -> bool:
        if not isinstance(layer, nn.Linear) or layer.weight.dtype != torch.float32:
            return False
        # AMD's are the processors with AVX-512 bfloat16 and no AMX. On AVX2, MKL is the quicker by a tenth.
        amd = native_bfloat16(layer.weight.device) and not has_amx()
        return amd and hasattr(torch.ops.mkldnn, "_linear_pointwise")

    def pays_for(self, x: Tensor) -> bool:
        return len(self.weight) >= 32 and x.numel() * len(self.weight) > _LARGE_PRODUCT

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "none", [], "")

    def input_gradient(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(gradient, self.weight.T, None, "none", [], "")


class ConvKernel(Kernel):
    """A convolution of which only the backward pass is replaced."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__(conv)
        self.stride, self.padding = conv.stride[0], int(conv.padding[0])

    def pays_for(self, x: Tensor) -> bool:
        return x.ndim == 4 and x.numel() > _FEW_VALUES

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, self.weight, self.bias, self.stride, self.padding)


class ThinConv(ConvKernel):
    """For a first layer with no stride: one matrix product gives each tap's share, and those are added up."""

    @staticmethod
    def suits(layer: nn.Module) -> bool:
        return is_plain_conv(layer) and layer.in_channels <= 4 and layer.stride[0] == 1 and layer.kernel_size[0] <= 5

    def input_gradient(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        (images, outputs, height, width), side = gradient.shape, self.weight.shape[2]
        shares = self.weight.permute(2, 3, 1, 0).reshape(-1, outputs) @ gradient.movedim(1, 3).reshape(-1, outputs).T
        total = gradient.new_zeros(shape[1], images, height + side - 1, width + side - 1)
        taps = product(range(side), repeat=2)
        for share, (down, across) in zip(shares.view(side**2, -1, images, height, width), taps, strict=True):
            total.narrow(2, down, height).narrow(3, across, width).add_(share)
        return F.pad(total.transpose(0, 1), [-self.padding] * 4).contiguous()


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
