"""Faster copies of a network: frozen, BatchNorm folded, channels-last, and in reduced precision."""

import copy
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from flashover.models.kernels import Dense, PackedConv, WaveformConv
from flashover.models.precision import mixed, native_bfloat16
from flashover.models.subpixel import SubpixelConv

_LAYERS = (nn.Conv1d, nn.Conv2d, nn.Linear)
_KERNELS: tuple[Any, ...] = (Dense, SubpixelConv, PackedConv, WaveformConv)
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d)


@dataclass
class Anatomy:
    """What one forward pass shows of a network. Modules go by name; costs are for one sample."""

    layers: list[str] = field(default_factory=list)
    foldable: dict[str, str] = field(default_factory=dict)
    multiplications: int = 0
    activations: int = 0


@contextmanager
def dissecting(network: nn.Module, samples: int) -> Iterator[Anatomy]:
    """Watches one forward pass of `network` on that many samples."""
    anatomy, calls = Anatomy(), Counter[str]()
    latest: dict[str, Tensor] = {}

    def after_layer(name: str, layer: Any, _: object, output: Tensor) -> None:
        calls[name] += 1
        anatomy.activations += output.numel() // samples
        anatomy.multiplications += output.numel() * layer.weight[0].numel() // samples
        if type(layer) in _LAYERS and "weight" in layer._parameters:
            anatomy.layers.append(name)
            latest.clear()
            if not isinstance(layer, nn.Linear) or output.ndim == 2:
                latest[name] = output

    def before_norm(name: str, norm: Any, inputs: tuple[Tensor, ...]) -> None:
        calls[name] += 1
        for layer, output in latest.items():
            if inputs and inputs[0] is output and norm.running_mean is not None:
                anatomy.foldable[layer] = name

    with ExitStack() as hooks:
        for name, module in network.named_modules():
            if isinstance(module, _LAYERS):
                hooks.enter_context(module.register_forward_hook(partial(after_layer, name)))
            elif type(module) in _NORMS:
                hooks.enter_context(module.register_forward_pre_hook(partial(before_norm, name)))
        yield anatomy
    anatomy.foldable = {layer: norm for layer, norm in anatomy.foldable.items() if calls[layer] == calls[norm] == 1}
    anatomy.layers = list(dict.fromkeys(anatomy.layers))


def reduced_precision(device: torch.device, anatomy: Anatomy) -> torch.dtype | None:
    """The half type worth using here. It rests on hardware and network alone, so that runs repeat."""
    if len(anatomy.layers) < 3:
        return None
    if device.type == "cuda":
        return torch.float16 if torch.cuda.get_device_capability(device)[0] >= 7 else None
    return torch.bfloat16 if native_bfloat16(device) and anatomy.multiplications > 3e6 else None


def tune(
    network: nn.Module, anatomy: Anatomy, *, fold: bool, channels_last: bool, half: torch.dtype | None
) -> Callable[[Tensor], Any]:
    """A copy that shares every weight it does not change. The caller checks that it agrees with the original."""
    tuned = _frozen_twin(network, {})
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
    if convs:
        # What follows the last convolution often calls view(), which channels-last would break.
        _wrap(convs[-1], lambda forward, x: forward(x).contiguous())
    if half is None:
        return tuned
    _wrap(ordered[0], lambda forward, x: _in_float32(forward, x).to(half))
    _wrap(ordered[-1], _in_float32)
    return mixed(ordered[0].weight.device.type, half, cache=False)(tuned.__call__)


def _frozen_twin(module: nn.Module, twins: dict[nn.Module, nn.Module]) -> nn.Module:
    if module not in twins:
        twin = twins[module] = object.__new__(type(module))
        state = {name: copy.copy(part) if isinstance(part, dict) else part for name, part in vars(module).items()}
        state.pop("_compiled_call_impl", None)
        state["_parameters"] = {name: p if p is None else p.detach() for name, p in module._parameters.items()}
        state["_modules"] = {name: m if m is None else _frozen_twin(m, twins) for name, m in module._modules.items()}
        vars(twin).update(state)
    return twins[module]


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
