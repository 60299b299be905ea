"""Wrappers that each make up for one thing that a diagnosis found."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from flashover.networks.outputs import Model

Network = Callable[[Tensor], Tensor]
Remedy = Literal["surrogates", "gradient_free"]


@dataclass(frozen=True)
class Remedies:
    """What the user has said: a `surrogate` to steer by, and the remedies to do `without`."""

    surrogate: Model | None
    without: frozenset[Remedy]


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


@dataclass(frozen=True)
class Averaged:
    """Expectation over transformation: the mean of a random network's scores."""

    network: Network
    draws: int

    def __call__(self, inputs: Tensor) -> Tensor:
        return torch.stack([self.network(inputs.clone()) for _ in range(self.draws)]).mean(0)
