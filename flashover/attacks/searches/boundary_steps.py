"""One step of a walk along the boundary, in each norm."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from flashover.engine.rows import Trajectories
from flashover.threats import L1, L2, Domain, Linf, Norm, Space
from flashover.threats.vectors import TINY, capped, dot, largest, length, soft_threshold


@dataclass(frozen=True)
class StepSchedule:
    # In L2 the motion along the boundary carries over from step to step; in the other norms, the gradient does.
    inertia: float = 0.6
    linf_momentum: float = 0.3
    l1_momentum: float = 0.75
    # At rate 1, the share of the perturbation that L2 shrinks away, and of its largest value that L1 does.
    l2_shrink: float = 0.6
    l1_shrink: float = 0.8
    # A nearly flat gradient puts the plane far away, where it means little; so steps keep to these shares of the range.
    l2_reach: float = 0.5
    linf_reach: float = 0.3


_SCHEDULE = StepSchedule()


class Walks(Trajectories):
    momentum: Tensor
    overshoot: Tensor
    """The share of its distance by which a step aims past the plane."""
    estimate: Tensor
    near: Tensor
    """The distance at which the last step saw the boundary, and whether it stood close to that."""


@dataclass(frozen=True)
class Plane:
    """The boundary as seen from one point: it is met where `gradient · delta` reaches `level`."""

    domain: Domain
    clean: Tensor
    delta: Tensor
    gradient: Tensor
    free: Tensor
    """The gradient, less the pixels that it would push out of the box."""
    level: Tensor
    shortfall: Tensor
    distance: Tensor
    reach: Tensor
    """The signed distance to the plane, along the free pixels."""

    @classmethod
    def at(cls, space: Space, r: Walks, gradient: Tensor, free: Tensor, shortfall: Tensor) -> "Plane":
        delta, reach = r.x - r.clean, shortfall / space.norm.dual_size(free).clamp_min(1e-6)
        level = dot(gradient, delta) + shortfall
        return cls(space.domain, r.clean, delta, gradient, free, level, shortfall, space.norm.size(delta), reach)

    def lacking(self, x: Tensor) -> Tensor:
        return self.level - dot(self.gradient, x - self.clean)


def movable(domain: Domain, x: Tensor, direction: Tensor) -> Tensor:
    """`direction`, less the pixels that it would push out of the box."""
    nudge = (1e-3 * domain.width).clamp_min(1e-20) if domain.width.ndim else 1e-3 * domain.span
    return domain.clip_(direction.sign().mul_(nudge).add_(x)).sub_(x).abs_().mul_(direction).mul_(1 / nudge)


def _step_l2(plane: Plane, r: Walks, shrunk: Tensor, rate: Tensor, steps: int) -> Tensor:
    domain, free, slope = plane.domain, plane.free, length(plane.free).clamp_min(TINY)
    overshoot = r.overshoot * (plane.distance + plane.reach).abs()
    lacking = plane.shortfall + _SCHEDULE.l2_shrink * rate * (plane.level - plane.shortfall) + overshoot
    limit = plane.distance.clamp_min(_SCHEDULE.l2_reach * domain.span) * rate.sqrt() / slope
    first = capped((lacking / slope**2).nan_to_num(0), limit)
    # The box cuts some of that step; the secant makes up for it.
    gained = dot(plane.gradient, domain.clip_(shrunk.addcmul(first, free)).sub_(shrunk))
    moved = domain.clip_(shrunk.addcmul_(capped((first * lacking / gained).nan_to_num(0), limit), free))
    sideways = moved - r.x
    sideways.addcmul_(dot(sideways, plane.gradient), plane.gradient, value=-1)
    r.momentum = sideways.mul_((r.age > 0).to(rate.dtype)).add_(r.momentum, alpha=_SCHEDULE.inertia)
    return domain.clip_(moved.addcmul_(_SCHEDULE.inertia * (r.age < steps - 1).to(rate.dtype), r.momentum))


def _step_linf(plane: Plane, r: Walks, x: Tensor, rate: Tensor, steps: int) -> Tensor:
    domain, r.momentum = plane.domain, plane.gradient.lerp(r.momentum, _SCHEDULE.linf_momentum)
    radius = torch.where(plane.distance > 0, plane.distance, plane.reach.clamp(0, _SCHEDULE.linf_reach * domain.span))
    pushed = capped(plane.delta.addcmul(rate * radius, r.momentum.sign()), radius)
    moved = domain.clip(plane.clean + pushed)
    pull = plane.gradient * movable(domain, moved, pushed)
    slope = torch.maximum(pull.sum(1, keepdim=True), 0.3 * L1().size(pull)).clamp_min(TINY)
    # Sign steps gain less than the plane promises, except for the first.
    lacking = plane.lacking(moved).lerp(plane.shortfall, 0.5 * (plane.distance > 0) * rate.sqrt().clamp_max(1))
    growth = (lacking / slope + r.overshoot).clamp(-0.1 * rate.sqrt() - 0.01, rate.sqrt())
    return domain.clip(plane.clean.addcmul(1 + growth, pushed))


def _step_l1(plane: Plane, r: Walks, x: Tensor, rate: Tensor, steps: int) -> Tensor:
    domain, r.momentum = plane.domain, plane.gradient.lerp(r.momentum, _SCHEDULE.l1_momentum)
    threshold = _SCHEDULE.l1_shrink * rate * torch.maximum(largest(plane.delta), plane.reach.clamp(0, domain.span))
    heading = r.momentum * (threshold / largest(movable(domain, x, r.momentum)).clamp_min(TINY))
    steepness = plane.level.abs() / (plane.distance + plane.reach).abs().clamp_min(TINY)
    overshoot = (r.overshoot + 0.02 * rate) * plane.distance * steepness

    def after(push: Tensor) -> Tensor:
        return domain.clip(soft_threshold(plane.delta.addcmul(push, heading), threshold).add_(plane.clean))

    # Bisection, then a secant, for the push that meets the plane.
    low, high = torch.zeros_like(rate), torch.full_like(rate, 3)
    lack_low, lack_high = (plane.lacking(after(end)) + overshoot for end in (low, high))
    for _ in range(4):
        middle = (low + high) / 2
        lack = plane.lacking(after(middle)) + overshoot
        short = lack > 0
        low, lack_low = torch.where(short, middle, low), torch.where(short, lack, lack_low)
        high, lack_high = torch.where(short, high, middle), torch.where(short, lack_high, lack)
    return after(low.lerp(high, (lack_low / (lack_low - lack_high).clamp_min(TINY)).clamp(0, 1)))


STEPS: dict[type[Norm], tuple[float, Callable[[Plane, Walks, Tensor, Tensor, int], Tensor]]] = {
    L2: (_SCHEDULE.l2_shrink, _step_l2),
    Linf: (0, _step_linf),
    L1: (0, _step_l1),
}
"""For each norm: the share of the perturbation to shrink away before the plane is drawn, and the step."""
