"""Faster copies of a network: frozen, BatchNorm folded, channels-last, and in reduced precision."""

import copy
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from flashover.models.anatomy import Anatomy
from flashover.models.kernels import Dense, ThinConv, WaveformConv
from flashover.models.precision import mixed, native_bfloat16
from flashover.models.subpixel import SubpixelConv
from flashover.models.winograd import WinogradConv

_KERNELS: tuple[Any, ...] = (Dense, ThinConv, SubpixelConv, WinogradConv, WaveformConv)


def reduced_precision(device: torch.device, anatomy: Anatomy) -> torch.dtype | None:
    """The half type worth using here. It rests on hardware and network alone, so that runs repeat."""
    if len(anatomy.layers) < 3:
        return None
    if device.type == "cuda":
        return torch.float16 if torch.cuda.get_device_capability(device)[0] >= 7 else None
    return torch.bfloat16 if native_bfloat16(device) and not anatomy.is_cheap else None


def tune(
    network: nn.Module,
    anatomy: Anatomy,
    *,
    fold: bool,
    channels_last: bool,
    half: torch.dtype | None,
    views: bool = True,
) -> Callable[[Tensor], Any]:
    """A copy that shares every weight it does not change. The caller checks that it agrees with the original.

    `views` says that the network may call `view` after its last convolution, which channels-last would break.
    """
    tuned = frozen_twin(network)
    layers: dict[str, Any] = {name: tuned.get_submodule(name) for name in anatomy.layers}
    if fold:
        for name, norm in anatomy.foldable.items():
            _fold(layers[name], tuned.get_submodule(norm))
    ordered = list(layers.values())
    if half is not None:
        # Perturbations and margins are smaller than a half-precision step of the pixels and logits that carry them.
        for layer in ordered[1:-1]:
            _replace(layer, layer.weight.to(half), None if layer.bias is None else layer.bias.to(half))
    convs = [layer for layer in ordered if isinstance(layer, nn.Conv2d)] if channels_last else []
    for conv in convs:
        _replace(conv, torch.empty_like(conv.weight, memory_format=torch.channels_last).copy_(conv.weight), conv.bias)
    for layer in ordered:
        for kernel in _KERNELS if layer.weight.is_cpu else ():
            if kernel.suits(layer) and (channels_last or not isinstance(layer, nn.Conv2d)):
                layer.forward = kernel(layer)
                break
    _pool_before_relu(tuned)
    if convs and views:
        _wrap(convs[-1], lambda forward, x: forward(x).contiguous())
    if half is None:
        return tuned
    _wrap(ordered[0], lambda forward, x: _in_float32(forward, x).to(half))
    _wrap(ordered[-1], _in_float32)
    return mixed(ordered[0].weight.device.type, half, cache=False)(tuned.__call__)


def frozen_twin(module: nn.Module, twins: dict[nn.Module, nn.Module] | None = None) -> nn.Module:
    """A copy of the modules round the same weights, which take no gradient."""
    twins = {} if twins is None else twins
    if module not in twins:
        twin = twins[module] = object.__new__(type(module))
        state = {name: copy.copy(part) if isinstance(part, dict) else part for name, part in vars(module).items()}
        state.pop("_compiled_call_impl", None)
        state["_parameters"] = {name: p if p is None else p.detach() for name, p in module._parameters.items()}
        state["_modules"] = {name: m if m is None else frozen_twin(m, twins) for name, m in module._modules.items()}
        vars(twin).update(state)
    return twins[module]


def _pool_before_relu(network: nn.Module) -> None:
    """The two commute, and the ReLU then has a quarter of the values."""
    for stack in (module for module in network.modules() if type(module) is nn.Sequential):
        for (first, relu), (second, pool) in pairwise(list(stack._modules.items())):
            if type(relu) is nn.ReLU and type(pool) is nn.MaxPool2d:
                stack._modules[first], stack._modules[second] = pool, relu


def _fold(layer: Any, norm: Any) -> None:
    weight, bias = fuse_conv_bn_weights(
        layer.weight, layer.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
    )
    _replace(layer, weight.detach(), bias.detach())
    norm.forward = lambda x: x


def _replace(layer: Any, weight: Tensor, bias: Tensor | None) -> None:
    layer._parameters.update(weight=weight, bias=bias)


def _wrap(layer: Any, around: Callable[[Callable[[Tensor], Tensor], Tensor], Tensor]) -> None:
    layer.forward = partial(around, layer.forward)


def _in_float32(forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        return forward(x.float())
