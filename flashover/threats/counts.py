"""Measures of where an input has changed, whatever the size of the change."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from flashover.errors import require
from flashover.threats.domain import Domain
from flashover.threats.norm import Norm


@dataclass(frozen=True)
class Counting(Norm):
    """A site is a pixel with all of its channels, or a single value of an input that is no image."""

    def like(self, inputs: Tensor) -> Self:
        return self._bound(_shape=tuple(inputs.shape[1:]))

    @property
    def channels(self) -> int:
        shape = vars(self)["_shape"]
        return shape[0] if len(shape) == 3 else 1

    def by_site(self, values: Tensor) -> Tensor:
        """A view of shape (rows, channels, sites)."""
        return values.unflatten(1, (self.channels, -1))

    def steepest(self, gradient: Tensor) -> Tensor:
        power = self.by_site(gradient).abs().sum(1, keepdim=True)
        return (self.by_site(gradient).sign() * (power == power.amax(2, keepdim=True))).flatten(1)

    def snap(self, x: Tensor, clean: Tensor, domain: Domain, radius: float) -> Tensor:
        return torch.where(x == clean, clean, domain.round(x))

    def check_budget(self, eps: float, domain: Domain) -> None:
        require(eps % 1 == 0, f"A budget in {self.name} is a whole number, not {eps}.")

    def check_inputs(self, inputs: Tensor, domain: Domain) -> None:
        require(domain.holds(inputs.flatten(1)).all(), f"{self.name} with `levels` needs inputs that lie on that grid.")


@dataclass(frozen=True)
class L0(Counting):
    """The number of changed pixels of an image of shape (channels, height, width), and else of changed values."""

    name = "l0"

    def size(self, delta: Tensor) -> Tensor:
        return self.by_site(delta).abs().amax(1).sign().sum(1, keepdim=True)

    def project(self, delta: Tensor, radius: Tensor | float) -> Tensor:
        places = self.by_site(delta).square().sum(1).argsort(dim=1, descending=True).argsort(1)
        return (self.by_site(delta) * (places + 1 <= radius)[:, None]).flatten(1)


@dataclass(frozen=True)
class L0Values(L0):
    """The number of changed values, with each channel of a pixel counted apart."""

    name = "l0-values"

    @property
    def channels(self) -> int:
        return 1


@dataclass(frozen=True)
class Extent(Counting):
    """The side of the smallest square that covers every changed pixel."""

    name = "patch"

    @property
    def sides(self) -> tuple[int, int]:
        return vars(self)["_shape"][-2:]

    def size(self, delta: Tensor) -> Tensor:
        changed = self.by_site(delta).abs().amax(1).sign().unflatten(1, self.sides)

        def span(hit: Tensor) -> Tensor:
            since = hit.cumsum(1)
            return ((since > 0) & (since - hit < since[:, -1:])).sum(1, keepdim=True).to(delta.dtype)

        return torch.maximum(span(changed.amax(1)), span(changed.amax(2)))

    def project(self, delta: Tensor, radius: Tensor | float) -> Tensor:
        return delta * (self.size(delta) <= radius)

    def check_inputs(self, inputs: Tensor, domain: Domain) -> None:
        shape = tuple(inputs.shape[1:])
        require(len(shape) in (2, 3), f"Patch needs images of shape (channels, height, width), not {shape}.")
        super().check_inputs(inputs, domain)
