"""Projected gradient ascent inside a fixed budget."""

from collections.abc import Callable

import torch
from torch import Tensor

from flashover.engine.rows import Rows
from flashover.engine.search import Search
from flashover.threats import norms

RowLoss = Callable[[Tensor, Rows], Tensor]


def cross_entropy(search: Search) -> RowLoss:
    return lambda logits, rows: search.goal.log_odds(logits, rows.anchor)


def rival_margin(search: Search) -> RowLoss:
    return lambda logits, rows: search.goal.toward(logits, rows.anchor, rows.rival)


def start_at_random(search: Search, rows: Rows) -> Rows:
    space = search.space
    assert space.eps is not None
    rows.x = space.clip(rows.clean + space.eps * norms.random_in_ball(rows.key, rows.clean.shape[1], space.norm))
    return rows


def ascend(
    search: Search,
    rows: Rows,
    loss: RowLoss,
    steps: int,
    step_size: Callable[[Tensor], Tensor | float],
    *,
    momentum: float = 0.0,
    exact: bool = False,
) -> Rows:
    """Takes steepest steps of `step_size(age)`, and leaves in `peak` the highest loss that each row saw."""
    space = search.space

    def step(r: Rows) -> None:
        value, gradient = search.gradient(r, r.x, lambda logits: loss(logits, r))
        r.peak = torch.maximum(r.peak, value)
        if momentum:
            r.heading = gradient = norms.unit(gradient, "l2").lerp(r.heading, momentum)
        r.x = space.project(norms.steepest(gradient, space.norm).mul_(step_size(r.age)).add_(r.x), r.clean)

    rows = rows[:]
    rows.peak = rows.full(-torch.inf)
    if momentum:
        rows.heading = torch.zeros_like(rows.clean)
    return search.run(step, rows, steps, exact=exact)
