"""Getting logits with usable gradients out of a model, whatever it returns and however it rounds."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from flashover.models.isolation import Model
from flashover.networks.outputs import logits_in

_STAIRCASES = frozenset({"round", "floor", "ceil", "trunc", "sign", "round_", "floor_", "ceil_", "trunc_", "sign_"})


class Unmasking(TorchFunctionMode):
    """Passes gradients straight through rounding, and remembers what went into the last softmax."""

    def __init__(self) -> None:
        super().__init__()
        self.rounded = False
        self.softmax: tuple[Tensor, Tensor] | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _STAIRCASES and args and isinstance(args[0], Tensor) and args[0].requires_grad:
            self.rounded = True
            exact = getattr(torch, name.rstrip("_"))(args[0].detach(), *args[1:], **kwargs)
            passed = exact + (args[0] - args[0].detach())
            return args[0].copy_(passed) if name.endswith("_") else passed
        result = func(*args, **kwargs)
        if name == "softmax" and args:
            self.softmax = (args[0], result)
        return result


def are_probabilities(scores: Tensor) -> bool:
    return bool((scores >= 0).all() and ((scores.sum(1) - 1).abs() < 1e-3).all())


@dataclass(frozen=True)
class Readout:
    """How to call one model: the remedies that its faults need."""

    probabilities: bool = False
    rounds: bool = False

    def __call__(self, model: Model, inputs: Tensor) -> Tensor:
        if not (self.probabilities or self.rounds):
            return logits_in(model(inputs), len(inputs))
        with Unmasking() as seen:
            scores = logits_in(model(inputs), len(inputs))
        return self.logits(scores, seen)

    def logits(self, scores: Tensor, seen: Unmasking) -> Tensor:
        if not self.probabilities:
            return scores
        if seen.softmax is not None and seen.softmax[1] is scores:
            # Unlike the logarithm, this still has a gradient where a probability has underflowed.
            return seen.softmax[0]
        return scores.clamp_min(torch.finfo(scores.dtype).tiny).log()
