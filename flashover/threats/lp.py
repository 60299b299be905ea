"""The L∞, L2 and L1 norms."""

from dataclasses import dataclass

import torch
from torch import Tensor

from flashover import randomness
from flashover.errors import require
from flashover.threats.counts import L0, L0Values
from flashover.threats.domain import Domain
from flashover.threats.norm import Norm
from flashover.threats.vectors import TINY, capped, direction, largest, length, soft_threshold

# A step as large as an L1 budget moves the steepest value by this many times that budget, or its range if less.
_L1_STRIDE = 4


def snap_each(x: Tensor, clean: Tensor, domain: Domain, radius: Tensor | float) -> Tensor:
    """Rounds each value, and takes those that this has put beyond `radius` one level back."""
    rounded = domain.round(x)
    delta = rounded - clean
    return domain.round(rounded - (delta.abs() > radius) * delta.sign() * domain.spacing)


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

    def project_in_box(self, x: Tensor, clean: Tensor, domain: Domain, radius: Tensor | float) -> Tensor:
        # In place, since on a small network these passes over the pixels take as long as the model's.
        return domain.clip_((x - clean).clamp_(-radius, radius).add_(clean))  # type: ignore[arg-type]

    def random_point(self, key: Tensor, features: int) -> Tensor:
        return randomness.rough_uniform(key, features).mul_(2).sub_(1)

    def snap(self, x: Tensor, clean: Tensor, domain: Domain, radius: float) -> Tensor:
        return snap_each(x, clean, domain, radius)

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

    def project_in_box(self, x: Tensor, clean: Tensor, domain: Domain, radius: Tensor | float) -> Tensor:
        """Both at once (Croce and Hein 2021): clipping afterwards would waste what the box cuts off."""
        delta = x - clean
        sizes, room = delta.abs(), (domain.clip(x) - clean).abs_()

        def left(threshold: Tensor) -> Tensor:
            return (sizes - threshold).clamp_min_(0).minimum(room)

        low, width = torch.zeros_like(sizes[:, :1]), largest(delta)
        for _ in range(10):
            width = width / 2
            low = low + width * (left(low + width).sum(1, keepdim=True) > radius)
        more, less = left(low), left(low + width)
        most, least = more.sum(1, keepdim=True), less.sum(1, keepdim=True)
        kept = less.lerp_(more, ((radius - least) / (most - least).clamp_min(TINY)).clamp(0, 1))
        return domain.clip_(clean + super().project(kept.mul_(delta.sign()), radius))

    def heading(self, gradient: Tensor, x: Tensor, domain: Domain, radius: Tensor | float) -> Tensor:
        """The steepest step would move one value. This is a long step on all, which the projection makes sparse."""
        movable = gradient * (torch.where(gradient > 0, domain.high, domain.low) != x)
        share = (domain.span / (torch.zeros_like(x[:, :1]) + radius)).clamp_max(1)
        return gradient * (_L1_STRIDE * share / largest(movable).clamp_min(1e-12))

    def random_point(self, key: Tensor, features: int) -> Tensor:
        """Near a corner of the ball, since evenly spread noise would be too faint to matter."""
        return self.unit(randomness.normal(key, features) ** 7)


def as_norm(norm: str | Norm) -> Norm:
    named: dict[object, Norm] = {known.name: known for known in (Linf(), L2(), L1(), L0(), L0Values())}
    known = ", ".join(map(str, named))
    require(isinstance(norm, Norm) or norm in named, f"norm must be one of {known}, or a Norm, not {norm!r}.")
    return norm if isinstance(norm, Norm) else named[norm]
