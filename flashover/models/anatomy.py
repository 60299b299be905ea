"""A network's layers and their cost."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

_LAYERS = (nn.Conv1d, nn.Conv2d, nn.Linear)
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d)


@dataclass
class Anatomy:
    """What one forward pass shows of a network. Modules go by name; costs are for one sample."""

    layers: list[str] = field(default_factory=list)
    foldable: dict[str, str] = field(default_factory=dict)
    multiplications: int = 0
    activations: int = 0

    @property
    def is_cheap(self) -> bool:
        """Whether a pass costs less than the host's work round a step, so that half precision cannot pay."""
        return 0 < self.multiplications < 3e6

    @property
    def is_large(self) -> bool:
        """Whether a few passes cost more than copying the network."""
        return self.multiplications > 5e6


def is_plain_module(model: object) -> TypeGuard[nn.Module]:
    """A module whose layers can be hooked and copied, as TorchScript's cannot."""
    return isinstance(model, nn.Module) and not any(isinstance(m, torch.jit.ScriptModule) for m in model.modules())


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
