"""Walking along the decision boundary toward the clean input.

Each step shrinks the perturbation in its norm's own way, then moves along the gradient just far enough to meet the
linearised boundary inside the box. The share that is shrunk away, the `rate`, anneals from 1 toward 0.
"""

import torch
from torch import Tensor

from flashover.attacks.searches.annealing import Annealing
from flashover.attacks.searches.ascent import goal_margin, rival_margin
from flashover.attacks.searches.boundary_steps import STEPS, Plane, Walks, movable
from flashover.engine.policies import RowLoss
from flashover.engine.rows import Trajectories
from flashover.engine.search import Search
from flashover.threats import Domain
from flashover.threats.vectors import TINY, dot, largest, length

# Steps aim this share of their distance past the plane. It doubles with each miss, or a curved boundary is never met.
_OVERSHOOT = (5e-4, 0.03)
# A walk that is within this share of its distance from the plane expects to cross it, for this much more.
_NEAR, _CROSSING = 0.2, 1.005


def walk(
    search: Search,
    start: Trajectories,
    rates: Annealing,
    *,
    to_rival: bool = False,
    exact: bool = False,
    on_grid: bool = False,
    lead: RowLoss | None = None,
) -> Walks:
    """Walks each row from its `x`, and leaves in `estimate` the distance at which it expects the boundary.

    The `best` and `cost` of the rows returned may be such an expectation, which only a later walk can confirm. A
    `lead` takes the place of the margin whose boundary is followed.
    """
    space, lead = search.space, lead or (rival_margin if to_rival else goal_margin)(search)
    shrink, move = space.norm.look_up(STEPS, "A walk along the boundary")

    def step(r: Walks) -> None:
        margin, gradient = search.gradient(r, r.x, lambda scores: lead(scores, r))
        # Unit gradients make every quantity below a distance, whatever the scale of the logits.
        slope = length(gradient).clamp_min(TINY)
        gradient, shortfall = gradient / slope, ((r.needed - margin) / slope).nan_to_num(0).clamp(-1e9, 1e9)
        rate = rates.cosine(r.age).to(gradient.dtype)
        r.overshoot = torch.where(shortfall < 0, r.overshoot / 4, r.overshoot * 2).clamp(*_OVERSHOOT)
        shrunk = r.x.lerp(r.clean, shrink * rate) if shrink else r.x
        free = movable(space.domain, shrunk, gradient)
        plane = Plane.at(space, r, gradient, free, torch.zeros_like(shortfall) if on_grid else shortfall)
        r.estimate, r.near = plane.distance + plane.reach, plane.reach.abs() < _NEAR * plane.distance
        moved = move(plane, r, shrunk, rate, rates.steps)
        r.x = _stretch_on_grid(space.domain, r, moved, gradient, shortfall) if on_grid else moved

    rows = Walks.of(start)
    rows.best, rows.cost = rows.x, rows.full(torch.inf)
    rows.momentum, rows.estimate, rows.overshoot = torch.zeros_like(rows.clean), rows.full(torch.inf), rows.full(0)
    rows.near = rows.full(0).bool()
    rows = search.replay(step, rows, rates.steps, exact=exact, on_grid=on_grid)
    # A walk can hug the boundary without crossing it. Where it stands is then worth more than an earlier success.
    expected = _CROSSING * rows.estimate
    better = rows.near & (expected < rows.cost)
    rows.best, rows.cost = torch.where(better, rows.x, rows.best), torch.where(better, expected, rows.cost)
    kept = start.cost < rows.cost
    rows.best, rows.cost = torch.where(kept, start.best, rows.best), torch.where(kept, start.cost, rows.cost)
    return rows


def _stretch_on_grid(domain: Domain, r: Walks, moved: Tensor, gradient: Tensor, shortfall: Tensor) -> Tensor:
    """The least multiple of the new perturbation that, once rounded, meets the plane through the last rounded point."""
    delta = moved - r.clean
    seen = dot(gradient, domain.round(r.x) - r.clean)
    level = seen + shortfall + r.overshoot * seen.abs()
    # Stretching must be able to reach the first level from a perturbation far below it.
    most = (domain.level / largest(delta).clamp_min(1e-12)).clamp_min(1) * 2
    scale = most
    for halving in range(1, 10):
        trial = scale - most * 0.5**halving
        scale = torch.where(dot(gradient, domain.round(r.clean.addcmul(trial, delta)) - r.clean) >= level, trial, scale)
    return domain.clip(r.clean.addcmul(scale, delta))
