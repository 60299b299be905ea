"""Projected gradient ascent inside a fixed budget."""

from collections.abc import Callable

import torch
from torch import Tensor

from flashover.engine.policies import RowLoss
from flashover.engine.rows import Trajectories
from flashover.engine.search import Search
from flashover.threats.vectors import direction


class Ascents(Trajectories):
    highest_loss: Tensor
    momentum: Tensor


def goal_loss(search: Search) -> RowLoss:
    """For a classifier, the cross-entropy."""
    return lambda scores, rows: search.goal.loss(scores, rows.anchor)


def goal_margin(search: Search) -> RowLoss:
    return lambda scores, rows: search.goal.margin(scores, rows.anchor)


def rival_margin(search: Search) -> RowLoss:
    return lambda scores, rows: search.goal.toward(scores, rows.anchor, rows.rival)


def start_at_random(search: Search, rows: Trajectories, radius: Tensor | float | None = None) -> Trajectories:
    """Within `radius`, by default the budget."""
    space = search.space
    radius = (space.eps or 0) if radius is None else radius
    rows.x = space.clip(rows.clean + space.norm.random_point(rows.key, rows.clean.shape[1]) * radius)
    return rows


def ascend(
    search: Search,
    start: Trajectories,
    loss: RowLoss,
    steps: int,
    step_size: Callable[[Tensor], Tensor | float],
    *,
    momentum: float = 0.0,
    exact: bool = False,
) -> Ascents:
    """Takes steepest steps of `step_size(age)`."""
    space = search.space

    def step(r: Ascents) -> None:
        value, gradient = search.gradient(r, r.x, lambda scores: loss(scores, r))
        r.highest_loss = torch.maximum(r.highest_loss, value)
        if momentum:
            r.momentum = gradient = direction(gradient).lerp(r.momentum, momentum)
        r.x = space.project((space.heading(gradient, r.x) * step_size(r.age)).add_(r.x), r.clean)

    rows = Ascents.of(start)
    rows.highest_loss = rows.full(-torch.inf)
    if momentum:
        rows.momentum = torch.zeros_like(rows.clean)
    return search.replay(step, rows, steps, exact=exact)
