"""Wrappers that each make up for one thing that a diagnosis found."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from flashover.networks.lineage import Watch
from flashover.networks.outputs import Model

Network = Callable[[Tensor], Tensor]
_STAIRCASES = frozenset({"round", "floor", "ceil", "trunc", "sign", "round_", "floor_", "ceil_", "trunc_", "sign_"})


@dataclass(frozen=True)
class Calling:
    """How a model takes its input: under a keyword, in its weights' type, or only without a gradient."""

    keyword: str | None = None
    dtype: torch.dtype | None = None
    detached: bool = False

    def __call__(self, model: Model, inputs: Tensor) -> Any:
        inputs = inputs if self.dtype is None else inputs.to(self.dtype)
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self.detached):
            inputs = inputs.detach() if self.detached else inputs
            return model(inputs) if self.keyword is None else model(**{self.keyword: inputs})


class StraightThrough(Watch):
    """Passes gradients straight through rounding."""

    rounded = False

    def call(self, name: str, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name in _STAIRCASES and args and isinstance(args[0], Tensor) and args[0].requires_grad:
            self.rounded = True
            exact = getattr(torch, name.rstrip("_"))(args[0].detach(), *args[1:], **kwargs)
            passed = exact + (args[0] - args[0].detach())
            return args[0].copy_(passed) if name.endswith("_") else passed
        return func(*args, **kwargs)


def straight_through(model: Model, inputs: Tensor) -> Any:
    with StraightThrough():
        return model(inputs)


@dataclass(frozen=True)
class Averaged:
    """Expectation over transformation: the mean of a random network's scores."""

    network: Network
    draws: int

    def __call__(self, inputs: Tensor) -> Tensor:
        return torch.stack([self.network(inputs.clone()) for _ in range(self.draws)]).mean(0)
