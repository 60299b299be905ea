"""Sending a sample down the routes that the model did not take: other experts, exits or branches.

The gradient knows only the route that was taken, and another may be far easier to fool. So each row has one other
route, and needs both a lead for it at its router and the goal's margin. The steps are in full precision, since in half
precision gradients are taken through the scores alone.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from flashover.attacks.searches.annealing import Annealing
from flashover.attacks.searches.ascent import goal_margin
from flashover.attacks.searches.boundary import walk
from flashover.attacks.searches.cascade import climb
from flashover.attacks.searches.minimise import best_of, settle
from flashover.attacks.searches.sweeps import Ascent
from flashover.engine.rows import Trajectories
from flashover.engine.search import Search
from flashover.models.routers import Routing


@dataclass(frozen=True)
class RouteSchedule:
    """Leads are in shares of what a route lacks at the clean input, and multipliers in shares of the clean gap."""

    # The nearest routes get a few steps, and those that then lack less than `within` get more.
    nearest: int = 8
    approach: Ascent = Ascent(4, 2, last_share=0.5)
    within: float = 0.1
    ascent: Ascent = Ascent(30, momentum=0.3)
    multipliers: tuple[float, float] = 4, 0.3
    growth: float = 1.3
    # Any nearer to the switch, a steep gate's gradient would throw a row back.
    clearance: float = 0.03
    # With no budget, one step shows which routes are nearer than the best example.
    linearise: Annealing = Annealing(1, 1, 1)
    walk: Annealing = Annealing(40, 0.2, 0.005)


_SCHEDULE = RouteSchedule()


class _Routed(Trajectories):
    leads: Tensor
    route: Tensor
    lacking: Tensor
    highest_lead: Tensor
    multiplier: Tensor


def search_routes(search: Search) -> None:
    """Within a budget: raises the margin plus a multiple of the lead, which grows while the route is not taken."""
    if not search.model.diagnosis.routers or not search.policy.is_judged or search.solved.all():
        return
    routing, margin = Routing(search.model.diagnosis.routers), goal_margin(search)

    def loss(scores: Tensor, r: _Routed) -> Tensor:
        fooling, lead = margin(scores, r), routing.leads(scores).gather(1, r.route) / r.lacking
        r.highest_lead, taken = r.highest_lead.maximum(lead.detach()), lead.detach() > _SCHEDULE.clearance
        r.multiplier = r.multiplier * torch.where(taken, 1 / _SCHEDULE.growth, _SCHEDULE.growth)
        return fooling + r.multiplier * lead

    with routing:
        rows = _other_routes(search, routing, ~search.solved)
        for plan, multiplier in zip((_SCHEDULE.approach, _SCHEDULE.ascent), _SCHEDULE.multipliers, strict=True):
            rows.multiplier = multiplier * search.clean_gap[rows.slot, None]
            rows = _Routed.of(climb(search, rows, loss, plan, exact=True))  # type: ignore[arg-type]
            rows = rows[rows.highest_lead[:, 0] > -_SCHEDULE.within]


def walk_routes(search: Search, effort: float) -> None:
    """With no budget: walks along the boundary of the region where both the margin and the lead suffice."""
    if not search.model.diagnosis.routers:
        return
    routing, margin = Routing(search.model.diagnosis.routers), goal_margin(search)

    def lead(scores: Tensor, r: _Routed) -> Tensor:
        return r.needed + r.multiplier * (routing.leads(scores).gather(1, r.route) / r.lacking - _SCHEDULE.clearance)

    def lesser(scores: Tensor, r: _Routed) -> Tensor:
        return margin(scores, r).minimum(lead(scores, r))

    with routing:
        rows = _other_routes(search, routing, search.everyone)
        rows.multiplier = _SCHEDULE.multipliers[0] * search.clean_gap[rows.slot, None]
        walks = walk(search, rows, _SCHEDULE.linearise, exact=True, lead=lead)  # type: ignore[arg-type]
        walks = walks[(walks.estimate < search.cost[walks.slot])[:, 0]]
        walks = walk(search, walks, _SCHEDULE.walk.times(effort), exact=True, lead=lesser)  # type: ignore[arg-type]
    best = best_of(search, walks)
    settle(search, best[(best.cost < search.cost[best.slot])[:, 0]], effort)


def _other_routes(search: Search, routing: Routing, which: Tensor) -> _Routed:
    """A row at the clean input for each of those samples and each of its nearest routes that are not taken."""

    def look(r: _Routed) -> None:
        r.leads, _ = search.gradient(r, r.x, routing.leads)

    rows = search.replay(look, _Routed.of(search.rows(which)), 1, exact=True)
    count = min(_SCHEDULE.nearest, rows.leads.shape[1])
    leads, routes = rows.leads.masked_fill(rows.leads >= 0, -torch.inf).topk(count)
    rows = rows[torch.arange(len(rows) * count, device=routes.device) // count]
    rows.route, rows.lacking, rows.highest_lead = routes.view(-1, 1), -leads.view(-1, 1), rows.full(-1)
    return rows[rows.lacking[:, 0].isfinite()]
