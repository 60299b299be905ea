"""The remedy for a walk that hovers on a ridge just short of the boundary, far nearer than any success."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from flashover import randomness
from flashover.attacks.searches.annealing import Annealing
from flashover.engine.ranking import lowest_of_each
from flashover.engine.rows import Trajectories
from flashover.engine.search import Search
from flashover.threats import L1, Linf, Norm


@dataclass(frozen=True)
class SweepSchedule:
    # A walk that ended at this share of the best success, or nearer, has hovered.
    hovering_below: float = 0.7
    # Many short ascents, since one of the radii is likely to lie just past the ridge.
    radii: int = 6
    ascent: Annealing = Annealing(12, 1, 0.1)


_SCHEDULE = SweepSchedule()
# Cubing keeps an L1 step on the few pixels that matter most, where the steepest step would move only one.
_DIRECTIONS: dict[type[Norm], Callable[[Tensor], Tensor]] = {L1: lambda g: L1().unit(Linf().unit(g) ** 3)}


class Sweeps(Trajectories):
    radius: Tensor


def hovering(search: Search, *walks: Trajectories) -> Sweeps:
    """Each sample's nearest walk, with its distance as `radius`, where that ended well inside the best success."""
    ends, domain = Sweeps.join([Sweeps.of(search.restarted(w)) for w in walks]), search.space.domain
    ends.radius, best = search.space.distance(ends.x, ends.clean), search.cost[ends.slot]
    if domain.has_grid:
        best = best - domain.level  # a success on the grid moves a whole level
    ends = ends[((ends.radius > 0) & (ends.radius < _SCHEDULE.hovering_below * best) & best.isfinite())[:, 0]]
    return ends[lowest_of_each(ends.slot, ends.radius)]


def sweep_radii(search: Search, ends: Sweeps, stream: int) -> Sweeps:
    """Raises the margin from a random start, at each of several radii between the hovering and the best distance."""
    space, number = search.space, torch.arange(len(ends) * _SCHEDULE.radii, device=ends.slot.device)
    ends, number = ends[number // _SCHEDULE.radii], number[:, None] % _SCHEDULE.radii + 1
    toward = _DIRECTIONS.get(type(space.norm), space.norm.steepest)

    def move(r: Sweeps, gradient: Tensor, share: Tensor | float) -> None:
        r.x = space.clip(
            r.clean + space.norm.project(r.x - r.clean + share * r.radius * toward(r.masked(gradient)), r.radius)
        )

    def step(r: Sweeps) -> None:
        _, gradient = search.gradient(r, r.x, lambda scores: search.goal.margin(scores, r.anchor))
        move(r, gradient, _SCHEDULE.ascent.cosine(r.age))

    rows = Sweeps.of(search.rows(ends.slot, stream))
    rows.radius = ends.radius * (search.cost[ends.slot] / ends.radius) ** (number / (_SCHEDULE.radii + 1))
    move(rows, randomness.normal(randomness.derive(rows.key, number), rows.clean.shape[1]), 1)
    return search.replay(step, rows, _SCHEDULE.ascent.steps)
