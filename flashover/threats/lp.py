"""The L∞, L2 and L1 norms."""

from dataclasses import dataclass

import torch
from torch import Tensor

from flashover import randomness
from flashover.errors import require
from flashover.threats.domain import Domain
from flashover.threats.norm import Norm
from flashover.threats.vectors import capped, direction, largest, length, soft_threshold


@dataclass(frozen=True)
class Linf(Norm):
    """The largest change to any value."""

    name = "linf"

    def size(self, delta: Tensor) -> Tensor:
        return largest(delta)

    def steepest(self, gradient: Tensor) -> Tensor:
        return gradient.sign()

    def dual_size(self, gradient: Tensor) -> Tensor:
        return L1().size(gradient)

    def project(self, delta: Tensor, radius: Tensor | float) -> Tensor:
        return capped(delta, radius)

    def random_point(self, key: Tensor, features: int) -> Tensor:
        return 2 * randomness.uniform(key, features) - 1

    def snap(self, x: Tensor, clean: Tensor, domain: Domain, radius: float) -> Tensor:
        rounded = domain.round(x)
        delta = rounded - clean
        return domain.round(rounded - (delta.abs() > radius) * delta.sign() * domain.spacing)

    def check_budget(self, eps: float, domain: Domain) -> None:
        require(
            eps <= domain.span,
            f"eps is {eps}, more than the whole range of the inputs. For pixel levels, write {eps:g}/255.",
        )


@dataclass(frozen=True)
class L2(Norm):
    """The Euclidean length of the change."""

    name = "l2"

    def size(self, delta: Tensor) -> Tensor:
        return length(delta)

    def steepest(self, gradient: Tensor) -> Tensor:
        return direction(gradient)

    def dual_size(self, gradient: Tensor) -> Tensor:
        return length(gradient)


@dataclass(frozen=True)
class L1(Norm):
    """The sum of the changes."""

    name = "l1"

    def size(self, delta: Tensor) -> Tensor:
        return delta.abs().sum(1, keepdim=True)

    def steepest(self, gradient: Tensor) -> Tensor:
        return self.unit(gradient.sign() * (gradient.abs() == largest(gradient)))

    def dual_size(self, gradient: Tensor) -> Tensor:
        return largest(gradient)

    def project(self, delta: Tensor, radius: Tensor | float) -> Tensor:
        """Michelot's iteration, from below, on the threshold that leaves `radius`; scaling takes off the rest."""
        sizes, threshold = delta.abs(), torch.zeros_like(delta[:, :1])
        for _ in range(10):
            above = (sizes - threshold).clamp_min(0)
            excess = above.sum(1, keepdim=True) - radius
            threshold = (threshold + excess / above.sign().sum(1, keepdim=True).clamp_min(1)).clamp_min(0)
        return super().project(soft_threshold(delta, threshold), radius)


def as_norm(norm: str | Norm) -> Norm:
    named: dict[object, Norm] = {known.name: known for known in (Linf(), L2(), L1())}
    require(isinstance(norm, Norm) or norm in named, f"norm must be one of linf, l2, l1, or a Norm, not {norm!r}.")
    return norm if isinstance(norm, Norm) else named[norm]
