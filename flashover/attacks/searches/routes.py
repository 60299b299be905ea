"""Sending a sample down the routes that the model did not take: other experts, exits or branches.

The gradient knows only the route that was taken, and another may be far easier to fool. So each row raises the margin
plus a multiple of one route's lead at its router. The multiplier grows while that route is not taken.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from flashover.attacks.searches.ascent import goal_margin
from flashover.attacks.searches.cascade import climb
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


_SCHEDULE = RouteSchedule()


class _Routed(Trajectories):
    leads: Tensor
    route: Tensor
    lacking: Tensor
    highest_lead: Tensor
    multiplier: Tensor


def search_routes(search: Search) -> None:
    if not search.model.diagnosis.routers or search.solved.all():
        return
    routing, margin = Routing(search.model.diagnosis.routers), goal_margin(search)

    def loss(scores: Tensor, r: _Routed) -> Tensor:
        fooling, lead = margin(scores, r), routing.leads(scores).gather(1, r.route) / r.lacking
        r.highest_lead, taken = r.highest_lead.maximum(lead.detach()), lead.detach() > _SCHEDULE.clearance
        r.multiplier = r.multiplier * torch.where(taken, 1 / _SCHEDULE.growth, _SCHEDULE.growth)
        return fooling + r.multiplier * lead

    with routing:
        rows = _other_routes(search, routing)
        for plan, multiplier in zip((_SCHEDULE.approach, _SCHEDULE.ascent), _SCHEDULE.multipliers, strict=True):
            rows.multiplier = multiplier * search.clean_gap[rows.slot, None]
            # In half precision, gradients are taken through the scores alone.
            rows = _Routed.of(climb(search, rows, loss, plan, exact=True))  # type: ignore[arg-type]
            rows = rows[rows.highest_lead[:, 0] > -_SCHEDULE.within]


def _other_routes(search: Search, routing: Routing) -> _Routed:
    """A row at the clean input for each standing sample and each of its nearest routes that are not taken."""

    def look(r: _Routed) -> None:
        r.leads, _ = search.gradient(r, r.x, routing.leads)

    rows = search.replay(look, _Routed.of(search.rows()), 1, exact=True)
    count = min(_SCHEDULE.nearest, rows.leads.shape[1])
    leads, routes = rows.leads.masked_fill(rows.leads >= 0, -torch.inf).topk(count)
    rows = rows[torch.arange(len(rows) * count, device=routes.device) // count]
    rows.route, rows.lacking, rows.highest_lead = routes.view(-1, 1), -leads.view(-1, 1), rows.full(-1)
    return rows[rows.lacking[:, 0].isfinite()]
