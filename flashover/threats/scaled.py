"""A budget for each feature."""

import math
from dataclasses import dataclass
from typing import Literal, Self

import torch
from torch import Tensor

from flashover.digests import digest
from flashover.errors import require
from flashover.threats.domain import Domain
from flashover.threats.features import PerFeature, for_each_feature, frozen
from flashover.threats.lp import L2, Linf, snap_each
from flashover.threats.norm import Norm


@dataclass(frozen=True)
class Scaled(Norm):
    """A norm of the changes, each divided by its feature's budget. An attack that is given a list as `eps` has one.

    Args:
        budgets: What counts as a change of one in each feature. A budget of zero fixes its feature.
        norm: How the shares of the budgets are combined.
    """

    budgets: PerFeature
    norm: Literal["linf", "l2"] = "linf"

    def __post_init__(self) -> None:
        require(self.norm in ("linf", "l2"), f"A budget for each feature needs the norm linf or l2, not {self.norm}.")
        object.__setattr__(self, "budgets", frozen(self.budgets, "eps"))
        budgets = torch.tensor(self.budgets, device="cpu")
        require(budgets.numel() and ((budgets >= 0) & (budgets < math.inf)).all(), "Each budget must be zero or more.")

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"scaled-{self.norm}-{digest(self.budgets)[:6]}"

    @property
    def plain(self) -> Norm:
        return Linf() if self.norm == "linf" else L2()

    def like(self, inputs: Tensor) -> Self:
        scales = for_each_feature(self.budgets, inputs, "eps")
        return self._bound(_scales=scales, _inverse=torch.where(scales > 0, 1 / scales, 0))

    def stretched(self, shares: Tensor) -> Tensor:
        return shares * vars(self)["_scales"]

    def shares(self, delta: Tensor) -> Tensor:
        return delta * vars(self)["_inverse"]

    def size(self, delta: Tensor) -> Tensor:
        return self.plain.size(self.shares(delta))

    def steepest(self, gradient: Tensor) -> Tensor:
        return self.stretched(self.plain.steepest(self.stretched(gradient)))

    def project(self, delta: Tensor, radius: Tensor | float) -> Tensor:
        return self.stretched(self.plain.project(self.shares(delta), radius))

    def random_point(self, key: Tensor, features: int) -> Tensor:
        return self.stretched(self.plain.random_point(key, features))

    def snap(self, x: Tensor, clean: Tensor, domain: Domain, radius: float) -> Tensor:
        if self.norm == "linf":
            return snap_each(x, clean, domain, radius * vars(self)["_scales"])
        return super().snap(x, clean, domain, radius)
