"""Projected gradient ascent inside a fixed budget."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from flashover import randomness
from flashover.engine.policies import RowLoss
from flashover.engine.rows import Trajectories
from flashover.engine.search import Search
from flashover.threats import Linf, Space
from flashover.threats.vectors import direction, dot


class Ascents(Trajectories):
    highest_loss: Tensor
    momentum: Tensor
    loss: Tensor
    explained: Tensor
    promised: Tensor
    """With `forecasts`: the last loss; and by its gradient, the gain up to there and that of the last step."""


class Noise(NamedTuple):
    """Takes each gradient at a random point `size` budgets away or less, which smooths the loss. It dies down.

    Held `inside` the budget, it suits a model that thresholds its input just beyond that. Where a budget can be spent
    on a few values, the threshold may lie anywhere, and `size` is a share `of_range` for each value.
    """

    size: float
    inside: bool = False
    of_range: bool = False

    def added(
        self, space: Space, rows: Trajectories, steps: int, shares: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The noisy points, and a column that marks those outside the budget. `shares` scales each value's noise."""
        norm, unit = (Linf(), space.domain.width) if self.of_range else (space.norm, space.eps or 0)
        size = (1 - rows.age / (0.75 * steps)).clamp_min(0) * self.size
        noise = norm.random_point(randomness.derive(rows.key, rows.age), rows.x.shape[1]).mul_(unit)
        x = rows.x + size * (noise if shares is None else noise * shares)
        return (space.project(x, rows.clean), None) if self.inside else (space.clip(x), size > 0)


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
    noise: Noise | None = None,
    exact: bool = False,
    forecasts: bool = False,
) -> Ascents:
    """Takes steepest steps of `step_size(age)`."""
    space = search.space

    def step(r: Ascents) -> None:
        x, outside = (r.x, None) if noise is None else noise.added(space, r, steps)
        value, gradient = search.gradient(r, x, lambda scores: loss(scores, r), outside)
        r.highest_loss = torch.maximum(r.highest_loss, value)
        if momentum:
            r.momentum = direction(gradient).lerp(r.momentum, momentum)
        heading, size = space.heading(r.momentum if momentum else gradient, r.x), step_size(r.age)
        moved = (
            r.x.addcmul(heading, size.to(heading.dtype)) if isinstance(size, Tensor) else r.x.add(heading, alpha=size)
        )
        r.x = space.project(moved, r.clean)
        if forecasts:
            r.loss, r.explained, r.promised = value, dot(gradient, x - r.clean), dot(gradient, r.x - x)

    rows = Ascents.of(start)
    rows.loss = rows.highest_loss = rows.full(-torch.inf)
    rows.explained = rows.promised = rows.full(0)
    if momentum:
        rows.momentum = torch.zeros_like(rows.clean)
    return search.replay(step, rows, steps, exact=exact)
