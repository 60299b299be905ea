"""How the size of a perturbation is measured."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Self, TypeVar

import torch
from torch import Tensor

from flashover import randomness
from flashover.errors import require
from flashover.settings import Settings
from flashover.threats.domain import Domain
from flashover.threats.vectors import TINY, dot

T = TypeVar("T")


@dataclass(frozen=True)
class Norm(Settings, ABC):
    """The geometry of perturbations, which are flat: (rows, features). Sizes are columns: (rows, 1).

    A norm of your own needs a `name`, `size` and `steepest`.
    """

    name: ClassVar[str]
    """What records call it. Results are combined only if their norms have one name."""

    @abstractmethod
    def size(self, delta: Tensor) -> Tensor:
        """The norm of each row."""

    @abstractmethod
    def steepest(self, gradient: Tensor) -> Tensor:
        """The step of size one that gains most along `gradient`; zero where that is."""

    def dual_size(self, gradient: Tensor) -> Tensor:
        """What the steepest step gains."""
        return dot(self.steepest(gradient), gradient)

    def unit(self, delta: Tensor) -> Tensor:
        return delta / self.size(delta).clamp_min(TINY)

    def project(self, delta: Tensor, radius: Tensor | float) -> Tensor:
        """Into the ball, by scaling. A norm that knows the ball's nearest point should give that."""
        return delta * (radius / self.size(delta).clamp_min(TINY)).clamp_max(1)

    def random_point(self, key: Tensor, features: int) -> Tensor:
        """A draw from the unit ball for each row of the column `key`."""
        radius = randomness.uniform(randomness.derive(key, -2), 1) ** (1 / features)
        return radius * self.unit(randomness.normal(key, features))

    def project_in_box(self, x: Tensor, clean: Tensor, domain: Domain, radius: Tensor | float) -> Tensor:
        return domain.clip_(clean + self.project(x - clean, radius))

    def heading(self, gradient: Tensor, x: Tensor, domain: Domain, radius: Tensor | float) -> Tensor:
        """The step that an ascent within `radius` takes from `x`, for a step size of one, before it is projected."""
        return self.steepest(gradient)

    def like(self, inputs: Tensor) -> Self:
        """Ready for flat perturbations of inputs of this shape, type and device."""
        return self

    @property
    def plain(self) -> "Norm":
        """The norm without a scale for each feature. It measures `shares(delta)`, which `stretched` undoes."""
        return self

    def shares(self, delta: Tensor) -> Tensor:
        return delta

    def stretched(self, shares: Tensor) -> Tensor:
        return shares

    def snap(self, x: Tensor, clean: Tensor, domain: Domain, radius: float) -> Tensor:
        """A point of the domain's grid near `x`, within `radius` of `clean`."""
        delta, scale = x - clean, torch.zeros_like(clean[:, :1])
        for halving in range(9):
            trial = scale + 0.5**halving
            scale = torch.where(self.size(domain.round(clean + trial * delta) - clean) <= radius, trial, scale)
        return domain.round(clean + scale * delta)

    def check_budget(self, eps: float, domain: Domain) -> None:
        """Refuses a budget that must be a mistake."""

    def check_inputs(self, inputs: Tensor, domain: Domain) -> None:
        """Refuses inputs whose perturbations it could not measure."""

    def _bound(self, **state: object) -> Self:
        """A copy that also holds what `like` has learnt, which is no setting."""
        vars(bound := copy.copy(self)).update(state)
        return bound

    def look_up(self, table: Mapping[type["Norm"], T], user: str) -> T:
        """This norm's entry in the table of a search that needs a step of its own for each."""
        known = ", ".join(kind.name for kind in table)
        require(type(self) in table, f"{user} has no step for the norm {self.name}; it takes {known}.")
        return table[type(self)]
