"""Walking along the decision boundary toward the clean input.

Each step shrinks the perturbation in its norm's own way, then moves along the gradient just far enough to meet the
linearised boundary inside the box. The share that is shrunk away, the `rate`, anneals from 1 toward 0.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from flashover.attacks.searches.annealing import cosine
from flashover.engine.rows import Rows
from flashover.engine.search import Search
from flashover.threats.norms import TINY, Norm, dot, project, size, soft_threshold
from flashover.threats.space import Space

# In L2 the motion along the boundary carries over from step to step; in the other norms, the gradient does.
_INERTIA, _MOMENTUM = 0.6, 0.3
# Steps aim this share of their distance past the plane. It doubles with each miss, or a curved boundary is never met.
_OVERSHOOT = (5e-4, 0.03)
_SHRINK = 0.6
_DUAL: dict[Norm, Norm] = {"l2": "l2", "linf": "l1", "l1": "linf"}


@dataclass(frozen=True)
class Plane:
    """The boundary as seen from one point: it is met where `gradient · delta` reaches `level`."""

    space: Space
    clean: Tensor
    delta: Tensor
    gradient: Tensor
    level: Tensor
    shortfall: Tensor
    overshoot: Tensor
    distance: Tensor
    reach: Tensor
    """The signed distance to the plane, along the pixels that the box leaves free."""

    def lacking(self, x: Tensor) -> Tensor:
        return self.level - dot(self.gradient, x - self.clean)


def walk(
    search: Search,
    rows: Rows,
    steps: int,
    rates: tuple[float, float],
    *,
    to_rival: bool = False,
    exact: bool = False,
    on_grid: bool = False,
) -> Rows:
    """Walks each row from its `x`, and leaves in `estimate` the distance at which it expects the boundary.

    The `best` and `score` of the rows returned may be such an expectation, which only a later walk can confirm.
    """
    space, goal = search.space, search.goal

    def step(r: Rows) -> None:
        def lead(logits: Tensor) -> Tensor:
            return goal.toward(logits, r.anchor, r.rival) if to_rival else goal.margin(logits, r.anchor)

        margin, gradient = search.gradient(r, r.x, lead)
        # Unit gradients make every quantity below a distance, whatever the scale of the logits.
        length = size(gradient, "l2").clamp_min(TINY)
        gradient, shortfall = gradient / length, ((r.needed - margin) / length).nan_to_num(0).clamp(-1e9, 1e9)
        rate = cosine(r.age, steps, *rates).to(gradient.dtype)
        r.overshoot = torch.where(shortfall < 0, r.overshoot / 4, r.overshoot * 2).clamp(*_OVERSHOOT)
        shrunk = r.x.lerp(r.clean, _SHRINK * rate) if space.norm == "l2" else r.x
        free = _free(space, shrunk, gradient)
        plane = _plane(space, r, gradient, free, torch.zeros_like(shortfall) if on_grid else shortfall)
        r.estimate, r.near = plane.distance + plane.reach, plane.reach.abs() < 0.2 * plane.distance
        if space.norm == "l2":
            moved = _move_l2(plane, shrunk, free, rate)
            sideways = moved - r.x
            sideways.addcmul_(dot(sideways, gradient), gradient, value=-1)
            r.heading = sideways.mul_((r.age > 0).to(rate.dtype)).add_(r.heading, alpha=_INERTIA)
            moved = moved.addcmul_(_INERTIA * (r.age < steps - 1).to(rate.dtype), r.heading).clamp_(*space.bounds)
        else:
            r.heading = gradient.lerp(r.heading, _MOMENTUM)
            moved = (_move_linf if space.norm == "linf" else _move_l1)(plane, r.x, r.heading, rate)
        r.x = _stretch_on_grid(space, r, moved, gradient, shortfall) if on_grid else moved

    earlier, rows = rows, rows[:]
    rows.best, rows.score = rows.x, rows.full(torch.inf)
    rows.heading, rows.estimate, rows.overshoot = torch.zeros_like(rows.clean), rows.full(torch.inf), rows.full(0)
    rows.near = rows.full(0).bool()
    rows = search.run(step, rows, steps, exact=exact, on_grid=on_grid)
    # A walk can hug the boundary without crossing it. Where it stands is then worth more than an earlier success.
    expected = 1.005 * rows.estimate
    better = rows.near & (expected < rows.score)
    rows.best, rows.score = torch.where(better, rows.x, rows.best), torch.where(better, expected, rows.score)
    kept = earlier.score < rows.score
    rows.best, rows.score = torch.where(kept, earlier.best, rows.best), torch.where(kept, earlier.score, rows.score)
    return rows


def _free(space: Space, x: Tensor, direction: Tensor) -> Tensor:
    """`direction`, less the pixels that it would push out of the box."""
    nudge = 1e-3 * space.width
    return direction.sign().mul_(nudge).add_(x).clamp_(*space.bounds).sub_(x).abs_().mul_(direction).mul_(1 / nudge)


def _plane(space: Space, r: Rows, gradient: Tensor, free: Tensor, shortfall: Tensor) -> Plane:
    delta = r.x - r.clean
    slope = size(free, _DUAL[space.norm]).clamp_min(1e-6)
    level = dot(gradient, delta) + shortfall
    return Plane(
        space, r.clean, delta, gradient, level, shortfall, r.overshoot, size(delta, space.norm), shortfall / slope
    )


def _move_l2(plane: Plane, shrunk: Tensor, free: Tensor, rate: Tensor) -> Tensor:
    space, length = plane.space, size(free, "l2").clamp_min(TINY)
    overshoot = plane.overshoot * (plane.distance + plane.reach).abs()
    lacking = plane.shortfall + _SHRINK * rate * (plane.level - plane.shortfall) + overshoot
    # A nearly flat gradient puts the plane far away, where it means little.
    limit = plane.distance.clamp_min(0.5 * space.width) * rate.sqrt() / length
    first = project((lacking / length**2).nan_to_num(0), limit, "linf")
    # The box cuts some of that step; the secant makes up for it.
    gained = dot(plane.gradient, shrunk.addcmul(first, free).clamp_(*space.bounds).sub_(shrunk))
    second = project((first * lacking / gained).nan_to_num(0), limit, "linf")
    return shrunk.addcmul_(second, free).clamp_(*space.bounds)


def _move_linf(plane: Plane, x: Tensor, heading: Tensor, rate: Tensor) -> Tensor:
    space = plane.space
    radius = torch.where(plane.distance > 0, plane.distance, plane.reach.clamp(0, 0.3 * space.width))
    pushed = project(plane.delta.addcmul(rate * radius, heading.sign()), radius, "linf")
    moved = space.clip(plane.clean + pushed)
    pull = plane.gradient * _free(space, moved, pushed)
    slope = torch.maximum(pull.sum(1, keepdim=True), 0.3 * size(pull, "l1")).clamp_min(TINY)
    # Sign steps gain less than the plane promises, except for the first.
    lacking = plane.lacking(moved).lerp(plane.shortfall, 0.5 * (plane.distance > 0) * rate.sqrt().clamp_max(1))
    growth = (lacking / slope + plane.overshoot).clamp(-0.1 * rate.sqrt() - 0.01, rate.sqrt())
    return space.clip(plane.clean.addcmul(1 + growth, pushed))


def _move_l1(plane: Plane, x: Tensor, heading: Tensor, rate: Tensor) -> Tensor:
    space = plane.space
    threshold = 0.8 * rate * torch.maximum(size(plane.delta, "linf"), plane.reach.clamp(0, space.width))
    heading = heading * (threshold / size(_free(space, x, heading), "linf").clamp_min(TINY))
    steepness = plane.level.abs() / (plane.distance + plane.reach).abs().clamp_min(TINY)
    overshoot = (plane.overshoot + 0.02 * rate) * plane.distance * steepness

    def after(push: Tensor) -> Tensor:
        pushed = plane.delta.addcmul(push, heading)
        return space.clip(soft_threshold(pushed, threshold).add_(plane.clean))

    low, high = torch.zeros_like(rate), torch.full_like(rate, 3)
    lack_low, lack_high = (plane.lacking(after(end)) + overshoot for end in (low, high))
    for _ in range(4):
        middle = (low + high) / 2
        lack = plane.lacking(after(middle)) + overshoot
        short = lack > 0
        low, lack_low = torch.where(short, middle, low), torch.where(short, lack, lack_low)
        high, lack_high = torch.where(short, high, middle), torch.where(short, lack_high, lack)
    return after(low.lerp(high, (lack_low / (lack_low - lack_high).clamp_min(TINY)).clamp(0, 1)))


def _stretch_on_grid(space: Space, r: Rows, moved: Tensor, gradient: Tensor, shortfall: Tensor) -> Tensor:
    """The least multiple of the new perturbation that, once rounded, meets the plane through the last rounded point."""
    delta = moved - r.clean
    seen = dot(gradient, space.round(r.x) - r.clean)
    level = seen + shortfall + r.overshoot * seen.abs()
    # Stretching must be able to reach the first level from a perturbation far below it.
    most = (space.width / (space.levels or 2) / size(delta, "linf").clamp_min(1e-12)).clamp_min(1) * 2
    scale = most
    for halving in range(1, 10):
        trial = scale - most * 0.5**halving
        scale = torch.where(dot(gradient, space.round(r.clean.addcmul(trial, delta)) - r.clean) >= level, trial, scale)
    return space.clip(r.clean.addcmul(scale, delta))
