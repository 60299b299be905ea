"""Gradients for a quantised network, from its dequantised weights."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from flashover.networks.lineage import tensors_in


class Shadows:
    """Keeps beside each quantised tensor a float one of the same values, which has a gradient."""

    def __init__(self) -> None:
        self._shadows: dict[int, tuple[Tensor, Tensor]] = {}

    def concerns(self, name: str, func: Callable[..., Any], args: tuple[Any, ...]) -> bool:
        return name == "quantize_per_tensor" or _is_quantised(func) or any(t.is_quantized for t in tensors_in(args))

    def call(self, name: str, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """What `func` gives. A float result has the gradient that its shadow would."""
        result = func(*tree_map_only(Tensor, Tensor.detach, args), **kwargs)
        if not isinstance(result, Tensor) or not (result.is_quantized or result.is_floating_point()):
            return result
        floats = tree_map_only(Tensor, self._shadow, args)
        if name in ("quantize_per_tensor", "dequantize"):
            smooth = floats[0]
        else:
            smooth = _in_floats(name, floats) if _is_quantised(func) else func(*floats, **kwargs)
        shadow = result.dequantize() + (smooth - smooth.detach())
        self._shadows[id(result)] = result, shadow
        return result if result.is_quantized else shadow

    def _shadow(self, tensor: Tensor) -> Tensor:
        return self._shadows.get(id(tensor), (tensor, tensor.dequantize()))[1] if tensor.is_quantized else tensor


def _is_quantised(func: Callable[..., Any]) -> bool:
    return getattr(func, "_qualified_op_name", "").startswith("quantized::")


def _in_floats(name: str, args: tuple[Any, ...]) -> Tensor:
    kind, (x, *more) = name.split("_")[0], args
    if kind == "linear" or kind.startswith("conv"):
        packed = more[0]
        weight, bias = torch.ops.quantized.linear_unpack(packed) if kind == "linear" else packed.unpack()
        geometry = () if kind == "linear" else (packed.stride(), packed.padding(), packed.dilation(), packed.groups())
        found = getattr(F, kind)(x, weight.dequantize(), None if bias is None else bias.detach(), *geometry)
    elif kind in ("add", "mul", "cat"):
        found = getattr(torch, kind)(x, *more[:1])
    else:
        found = getattr(F, name)(x)  # an activation
    return found.relu() if "_relu" in name and kind != "leaky" else found
