"""Changes to a frozen copy of a Hugging Face recogniser that make its gradient cheaper, and a better guide."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flashover.models.kernels import Kernel

_WIDE = 256
# AVX2 adds pairs of 8-bit products in 16 bits, which weights of seven bits cannot overflow.
_WEIGHT_LEVELS, _INPUT_LEVELS = 63, 127


@dataclass
class Shortcuts:
    """What the copy's layers should do in the next pass."""

    exact: bool = True
    """Whether to compute everything, and keep it. Other passes, on the same clip, build on what was kept."""
    damping: float = 1.0


def damp(network: nn.Module, shortcuts: Shortcuts) -> None:
    """Sends less gradient through feed-forward blocks than round them (Wu et al. 2020), and none through attention's
    weights. The true gradient of a deep transformer holds only for tiny steps; this one holds for longer ones."""

    def scaled(passes: bool, _: nn.Module, __: object, output: Tensor) -> Tensor:
        if shortcuts.damping == 1 or not output.requires_grad:
            return output
        return output.detach().lerp(output, shortcuts.damping) if passes else output.detach()

    for name, module in network.named_modules():
        if name.endswith((".feed_forward", ".q_proj", ".k_proj")):
            module.register_forward_hook(partial(scaled, name.endswith(".feed_forward")))


class _EightBit:
    """`x @ weight.T` in integers, with a scale for each row of each."""

    def __init__(self, weight: Tensor) -> None:
        self.scales = weight.abs().amax(1).clamp_min(1e-12) / _WEIGHT_LEVELS
        levels = (weight / self.scales[:, None]).round().to(torch.int8).contiguous()
        self.packed, self.zeros = torch.ops.onednn.qlinear_prepack(levels, None), torch.zeros(len(weight)).long()

    def __call__(self, x: Tensor) -> Tensor:
        scale = torch.maximum(x.amax(-1, keepdim=True), -x.amin(-1, keepdim=True)).clamp_min(1e-30) / _INPUT_LEVELS
        levels = (x / scale).add_(128.5).to(torch.uint8).contiguous()
        return torch.ops.onednn.qlinear_pointwise(
            levels, 1.0, 128, self.packed, self.scales, self.zeros, None, 1.0, 0, torch.float32, "none", [], ""
        ).mul_(scale)


class _Incremental(Kernel):
    """A linear layer that puts only the change since its last exact pass through 8 bits, and so only rounds that."""

    def __init__(self, layer: Any, weight: Tensor, shortcuts: Shortcuts) -> None:
        super().__init__(layer)
        self.weight, self.shortcuts = weight, shortcuts
        self.onward, self.back = _EightBit(weight), _EightBit(weight.T)

    def pays_for(self, x: Tensor) -> bool:
        return True

    def forward(self, x: Tensor) -> Tensor:
        if self.shortcuts.exact:
            self.kept = x.detach(), F.linear(x, self.weight, self.bias)
            return self.kept[1]
        return self.onward(x - self.kept[0]).add_(self.kept[1])

    def input_gradient(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        return self.back(gradient)


class _IncrementalConv(_Incremental):
    """The same for an unpadded convolution of one clip. It leaves the channels last in memory."""

    def __init__(self, conv: nn.Conv1d, shortcuts: Shortcuts) -> None:
        super().__init__(conv, conv.weight.mT.flatten(1), shortcuts)
        self.size, self.stride = conv.kernel_size[0], conv.stride[0]

    def forward(self, x: Tensor) -> Tensor:
        windows = x[0].T.contiguous().unfold(0, self.size, self.stride).mT.flatten(1)
        return super().forward(windows).T[None]

    def input_gradient(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        windows = self.back(gradient[0].T).unflatten(1, (self.size, -1))
        summed = gradient.new_zeros(shape[2], shape[1])
        for offset in range(self.size):
            summed[offset :: self.stride][: len(windows)] += windows[:, offset]
        return summed.T[None]


class _PositionConv(Kernel):
    """A long grouped convolution, whose input gradient is four times quicker as another convolution."""

    def __init__(self, conv: Any) -> None:
        super().__init__(conv)
        self.groups, self.padding = conv.groups, conv.padding[0]
        self.mirrored = self.weight.unflatten(0, (self.groups, -1)).transpose(1, 2).flip(3).flatten(0, 1)

    def pays_for(self, x: Tensor) -> bool:
        return True

    def forward(self, x: Tensor) -> Tensor:
        return F.conv1d(x, self.weight, self.bias, padding=self.padding, groups=self.groups)

    def input_gradient(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        return F.conv1d(gradient, self.mirrored, padding=self.weight.shape[2] - 1 - self.padding, groups=self.groups)


def _first_layer(layer: Any, x: Tensor) -> Tensor:
    """wav2vec2 normalises each of 512 filters over time. Their variances follow from that of the ten inputs."""
    conv, norm = layer.conv, layer.layer_norm
    windows, filters = x[0, 0].unfold(0, conv.kernel_size[0], conv.stride[0]), conv.weight[:, 0]
    variances = (filters.double() @ windows.T.double().cov(correction=0) * filters).sum(1).float()
    scaled = filters * (norm.weight * (variances + norm.eps).rsqrt())[:, None]
    return layer.activation(F.linear(windows - windows.mean(0), scaled, norm.bias)).T[None]


def quicken(network: nn.Module, shortcuts: Shortcuts) -> None:
    """For one clip at a time on an x86 CPU. The caller checks that the copy still agrees with the model."""
    for module in network.modules():
        if isinstance(module, nn.Linear) and min(module.weight.shape) >= _WIDE:
            module.forward = _Incremental(module, module.weight, shortcuts)  # type: ignore[assignment]
        elif isinstance(module, nn.Conv1d) and module.in_channels >= _WIDE and module.dilation == (1,):
            if (module.groups, module.padding) == (1, (0,)):
                module.forward = _IncrementalConv(module, shortcuts)  # type: ignore[assignment]
            elif module.stride == (1,) and not isinstance(module.padding, str):
                module.forward = _PositionConv(module)  # type: ignore[assignment]
        elif type(module).__name__.endswith("GroupNormConvLayer"):
            module.forward = partial(_first_layer, module)
