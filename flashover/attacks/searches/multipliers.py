"""Meeting many conditions at once, such as one for each pixel of a map.

The margin sees only the last condition that is needed, and a plain sum wastes the budget on those that hold already. So
each has a weight, which rises while it is needed and fails, and falls while it holds. With no budget, the radius grows
until enough of them hold and shrinks while they do.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from flashover.attacks.searches.annealing import Annealing
from flashover.attacks.searches.minimise import conclude, fool_the_rest
from flashover.engine.rows import Trajectories
from flashover.engine.search import Search
from flashover.goals.quorum import Quorum, ranked_lead
from flashover.threats.vectors import TINY, direction, dot


@dataclass(frozen=True)
class MultiplierSchedule:
    steps: int = 200
    # At first and at last: the step as a share of the radius, and the relative changes of the radius and the weights.
    sizes: tuple[float, float] = 0.4, 0.005
    radius_rates: tuple[float, float] = 0.1, 0.002
    weight_rates: tuple[float, float] = 0.3, 0.05
    momentum: float = 0.5
    # Until the first success the radius grows by this share at each step.
    growth: float = 0.15
    # No weight falls further below the largest than this, so that it can come back in time.
    least_weight: float = 1e-3
    # A condition counts as failing in proportion, within this share of the conditions' mean distance from holding.
    softness: float = 0.1


_SCHEDULE = MultiplierSchedule()


class Weighed(Trajectories):
    weights: Tensor
    momentum: Tensor
    radius: Tensor


def meet_conditions(search: Search, effort: float) -> None:
    """The whole of a minimising search. Where the conditions are classes, walks may find a better set of them."""
    rows = weigh_conditions(search, search.rows(), effort)
    if search.goal.has_classes:
        conclude(search, rows, refine=True)
    fool_the_rest(search)


def weigh_conditions(search: Search, start: Trajectories, effort: float = 1.0) -> Weighed:
    """From each row's `x`, within the budget or for the smallest perturbation."""
    space, goal, steps = search.space, search.goal, max(2, round(effort * _SCHEDULE.steps))
    assert isinstance(goal, Quorum)
    sizes, radius_rates, weight_rates = (
        Annealing(steps, *ends) for ends in (_SCHEDULE.sizes, _SCHEDULE.radius_rates, _SCHEDULE.weight_rates)
    )
    widest = space.norm.size(space.domain.width.expand(1, search.shape.numel()))

    def step(r: Weighed) -> None:
        def weighted(scores: Tensor) -> Tensor:
            leads, count = goal.conditions(scores, r.anchor)
            needed, leads = leads.detach() >= ranked_lead(leads.detach(), count), leads.nan_to_num(neginf=0) - r.needed
            width = _SCHEDULE.softness * (leads.detach().abs() * needed).sum(1, keepdim=True) / count
            failing = (-leads.detach() / width.clamp_min(TINY)).clamp(-1, 1)
            weights = r.weights * torch.exp(weight_rates.geometric(r.age) * torch.where(needed, failing, -1))
            r.weights = (weights / weights.amax(1, keepdim=True)).clamp_min(_SCHEDULE.least_weight)
            weights = r.weights * needed * (1 + failing).clamp_min(0.05)
            return dot(weights / weights.sum(1, keepdim=True), leads)

        lead, gradient = search.gradient(r, r.x, weighted)
        if space.eps is None:
            rate = radius_rates.geometric(r.age)
            rate = torch.where(r.margin > r.needed, -rate, torch.where(r.cost.isinf(), _SCHEDULE.growth, rate))
            linearised = lead.abs() / space.norm.dual_size(gradient).clamp_min(TINY)
            first = linearised.clamp(1e-6 * widest, 0.05 * widest)
            r.radius = torch.where(r.radius > 0, r.radius * (1 + rate), first).minimum(widest).minimum(r.cost)
        r.momentum = direction(gradient).lerp(r.momentum, _SCHEDULE.momentum)
        heading = space.norm.heading(r.momentum, r.x, space.domain, r.radius)
        r.x = space.norm.project_in_box(
            r.x + heading * r.radius * sizes.geometric(r.age), r.clean, space.domain, r.radius
        )

    rows = Weighed.of(start)
    if len(rows):
        rows.weights = torch.ones_like(goal.conditions(rows.clean_logits, rows.anchor)[0])
        rows.momentum, rows.radius = torch.zeros_like(rows.clean), rows.full(space.eps or 0)
    return search.replay(step, rows, steps, on_grid=True)
