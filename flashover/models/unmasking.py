"""Running a model so that its values are its own, and its gradient is mended wherever the model breaks it."""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from flashover.models.bridging import bridged, straight_through
from flashover.models.quantised import Shadows
from flashover.networks.lineage import LAYERS, Watch, tensors_in

_STAIRCASES = frozenset({"round", "floor", "ceil", "trunc", "fix", "sign", "sgn"})
_FAKE_QUANTISERS = ("fake_quantize", "fused_moving_avg")
_RIPPLES = frozenset({"sin", "cos", "remainder", "fmod", "frac", "mod"})
_COMPARISONS = {"gt": 1, "ge": 1, "lt": -1, "le": -1}
_CLAMPS = frozenset({"clamp", "clip", "clamp_min", "clamp_max", "hardtanh"})
_LEAVING = frozenset({"numpy", "array", "tolist", "item", "dlpack", "detach", "requires_grad"})
_UNTOUCHED = frozenset({"get", "set", "len", "size", "dim", "numel", "is_floating_point"})


class ThroughBounds(Watch):
    """Gives a clamp its gradient at the very limit, where an attack's pixels mostly are, and PyTorch gives none."""

    def call(self, name: str, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name.rstrip("_") not in _CLAMPS or not args or not args[0].requires_grad:
            return func(*args, **kwargs)
        clamped = func(args[0].clone(), *args[1:], **kwargs)
        passed = torch.where(clamped == args[0], args[0], clamped)
        return args[0].copy_(passed) if name.endswith("_") else passed


def is_clamp(name: str) -> bool:
    return name.rstrip("_") in _CLAMPS


def is_staircase(name: str) -> bool:
    return name in _STAIRCASES


def _is_own_variable(value: object) -> bool:
    """A leaf that asks for a gradient belongs to a search of the model's own."""
    return isinstance(value, Tensor) and value.is_leaf and value.requires_grad


def _soft_step(lead: Tensor) -> Tensor:
    """Its gradient is largest for the values that are nearest to switching."""
    return torch.sigmoid(3 * lead / lead.detach().std(correction=0).clamp_min(1e-20))


def _masks_as_numbers(factors: tuple[Any, ...]) -> tuple[Any, ...]:
    """A mask that gates values, as in k-winners-take-all, can carry a gradient only as numbers."""
    dtype = next((factor.dtype for factor in tensors_in(factors) if factor.is_floating_point()), torch.bool)
    return tuple(f.to(dtype) if isinstance(f, Tensor) and f.dtype == torch.bool else f for f in factors)


class Unmasking(ThroughBounds):
    """Follows the tensors that are differentiable functions of `inputs`, and bridges each gap that opens behind them.

    Args:
        inputs: What the model is about to be called on.
        smooth: Also ignores periodic terms, and whatever is done to the input before a layer sees its likeness.
    """

    def __init__(self, inputs: Tensor, smooth: bool) -> None:
        super().__init__()
        self.mended: set[str] = set()
        """What was in the way, in words."""
        self._inputs, self._smooth, self._shadows = inputs.clone(), smooth, Shadows()
        self._live = {id(inputs): inputs}
        self._recent: deque[Tensor] = deque(maxlen=12)
        self._unlike: dict[int, Tensor] = {}

    def call(self, name: str, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kind = name.strip("_")
        if kind in ("grad", "backward"):
            # The model runs a search of its own, whose steps are no sources, and which must not free our graph.
            self._recent.clear()
            return func(*args, **kwargs | {"retain_graph": True})
        in_place = name == "__setitem__" or (name.endswith("_") and not name.startswith("_"))
        if kind in _UNTOUCHED or not args or (in_place and _is_own_variable(args[0])):
            return func(*args, **kwargs)
        if kind in _LEAVING:
            return func(args[0].detach() if self._is_live(args[0]) else args[0], *args[1:], **kwargs)
        if kind in ("mul", "rmul") and not in_place:
            args = _masks_as_numbers(args)
        suspended = not torch.is_grad_enabled()
        with torch.inference_mode(False), torch.enable_grad():
            mended = tuple(given if in_place and not n else self.mend(given) for n, given in enumerate(args))
            if any(map(self._is_live, tensors_in((*mended, *kwargs.values())))) or self._shadows.concerns(
                name, func, args
            ):
                result = self._differentiable(name, func, mended, kwargs)
                for tensor in tensors_in((args[0] if result is None else result,)):
                    self._follow(tensor, suspended)
                return result
        return func(*args, **kwargs)

    def mend(self, value: Any) -> Any:
        """`value`, bridged to its source if it has lost its gradient."""
        if type(value) in (list, tuple):
            return type(value)(map(self.mend, value))
        if not isinstance(value, Tensor) or self._is_live(value) or isinstance(value, nn.Parameter):
            return value
        value = value.clone() if value.is_inference() else value
        of_samples = value.is_floating_point() and self._has_samples(value)
        if not of_samples or id(value) in self._unlike or _is_own_variable(value):
            return value
        found = bridged(value, (*reversed(self._recent), self._inputs))
        if found is None:
            self._unlike[id(value)] = value
            return value
        custom = isinstance(value.grad_fn, BackwardCFunction)
        self.mended.add("a backward pass of its own" if custom else "a step that has no gradient")
        self._live[id(found)] = found
        return found

    def _differentiable(
        self, name: str, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        kind, first = name.strip("_"), args[0]
        if self._shadows.concerns(name, func, args):
            self.mended.add("quantised layers")
            return self._shadows.call(name, func, args, kwargs)
        if kind.startswith(_FAKE_QUANTISERS):
            self.mended.add("rounding")  # PyTorch passes the gradient straight through already
        if kind == "register_hook":
            self.mended.add("a backward pass of its own")
            return func(first, lambda gradient: None)
        divides = kind in ("floordiv", "floor_divide") or kwargs.get("rounding_mode")
        if kind in _STAIRCASES or divides or (self._smooth and kind in _RIPPLES):
            self.mended.add("a ripple" if kind in _RIPPLES else "rounding")
            slope = 0 if kind in _RIPPLES else 1 / args[1] if divides else 1
            smooth = 2 * _soft_step(first) if kind in ("sign", "sgn") else first * slope
            passed = straight_through(func(first.detach().clone(), *args[1:], **kwargs), smooth)
            return first.copy_(passed) if name == f"{kind}_" else passed
        if kind in _COMPARISONS and len(args) == 2 and self._has_samples(first):
            self._recent.append(_soft_step(_COMPARISONS[kind] * (first - args[1])))
        enters_layer = self._smooth and kind in LAYERS and self._has_samples(first)
        if enters_layer and (direct := bridged(first, [self._inputs])) is not None:
            self.mended.add("its preprocessing")
            args = direct, *args[1:]
        return super().call(name, func, args, kwargs)

    def _follow(self, tensor: Tensor, suspended: bool) -> None:
        if not tensor.requires_grad:
            return
        self._live[id(tensor)] = tensor
        if suspended:
            self.mended.add("a part that runs without gradients")
        if self._has_samples(tensor):
            # A custom function's forward pass also runs suspended, and its result is about to get another history.
            self._recent.append(tensor.clone() if suspended else tensor)

    def _has_samples(self, tensor: object) -> bool:
        return isinstance(tensor, Tensor) and tensor.ndim > 1 and len(tensor) == len(self._inputs)

    def _is_live(self, tensor: object) -> bool:
        return id(tensor) in self._live and not isinstance(self._live[id(tensor)].grad_fn, BackwardCFunction)
