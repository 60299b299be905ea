"""Auto-PGD (Croce and Hein 2020)."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from flashover.attacks.base import BudgetAttack
from flashover.attacks.searches.ascent import goal_loss, goal_margin, rival_margin, start_at_random
from flashover.engine.policies import RowLoss
from flashover.engine.rows import Trajectories, choose
from flashover.engine.search import Search
from flashover.threats import L1, Norm


class _Ascents(Trajectories):
    previous: Tensor
    step_size: Tensor
    loss: Tensor
    highest_loss: Tensor
    highest_x: Tensor
    highest_direction: Tensor
    rises: Tensor
    """How often the loss has risen since the last checkpoint."""
    halved: Tensor
    checked_loss: Tensor
    """Whether the last checkpoint halved the step, and the highest loss then."""


@dataclass(frozen=True)
class APGD(BudgetAttack):
    """Auto-PGD (Croce and Hein 2020): PGD with momentum that halves its step size whenever progress stalls.

    The steps and the checkpoints are the paper's. It differs in that a sample stops at its first success, and that the
    cross-entropy is taken in a form that does not saturate. With under four classes, the margin replaces DLR.
    In L1 it has the projection of Croce and Hein (2021), but not their schedules of sparsity and of budgets.

    Args:
        loss: `ce` is the paper's APGD-CE, `untargeted_dlr` its APGD-DLR and `dlr` its APGD-T, which aims the
            difference-of-logits ratio at one wrong class at a time. `margin` does that with the plain margin.
        steps: The most steps in each run.
        rivals: How many of the likeliest wrong classes the margin and the ratio are aimed at.
        restarts: How many runs to make, each from a new starting point.
    """

    norm: Literal["linf", "l2", "l1"] | Norm = "linf"  # type: ignore[assignment]
    loss: Literal["ce", "margin", "dlr", "untargeted_dlr"] = "ce"
    steps: int = 100
    rivals: int = 9
    restarts: int = 1

    positive = ("steps", "rivals", "restarts")

    @property
    def departures(self) -> tuple[str, ...]:
        always = "stops a sample at its first success, and takes the cross-entropy in a form that does not saturate"
        in_l1 = "keeps the step sizes of the other norms, and lets the projection decide how sparse a step is"
        return (always, in_l1) if isinstance(self.space.norm, L1) else (always,)

    def search(self, search: Search) -> None:
        losses = {"ce": goal_loss, "margin": rival_margin, "dlr": _ratio, "untargeted_dlr": _untargeted_ratio}
        loss = losses[self.loss](search)
        for restart in range(self.restarts):
            if self.loss in ("ce", "untargeted_dlr"):
                self._ascend(search, search.rows(stream=restart), loss)
                continue
            rows = search.rivals(self.rivals, stream=restart)
            # The likeliest rival breaks most of the samples that can be broken, which spares the others' runs.
            for turn in (rows[rows.rank == 0], rows[rows.rank > 0]):
                self._ascend(search, search.unsolved(turn), loss)

    def _ascend(self, search: Search, start: Trajectories, loss: RowLoss) -> None:
        """The constants here and in the checkpoints are the paper's."""
        space = search.space
        periods = _checkpoint_periods(self.steps).to(start.clean.device)

        def step(r: _Ascents) -> None:
            value, gradient = search.gradient(r, r.x, lambda scores: loss(scores, r))
            r.rises, r.loss = r.rises + (value > r.loss), value
            higher, r.highest_loss = value > r.highest_loss, torch.maximum(r.highest_loss, value)
            direction = space.heading(gradient, r.x)
            r.highest_x = choose(higher, r.x, r.highest_x)
            r.highest_direction = choose(higher, direction, r.highest_direction)

            period = periods[r.age]
            due = period > 0
            halve = due & ((r.rises <= 0.75 * period) | (~r.halved & (r.highest_loss <= r.checked_loss)))
            r.halved, r.checked_loss = torch.where(due, halve, r.halved), r.highest_loss.where(due, r.checked_loss)
            r.rises, r.step_size = r.rises * ~due, torch.where(halve, r.step_size / 2, r.step_size)
            x, direction = choose(halve, r.highest_x, r.x), choose(halve, r.highest_direction, direction)

            ahead = space.project(x.addcmul(r.step_size, direction), r.clean)
            r.x = space.project(ahead.lerp_(r.previous.lerp(x, 2), 0.25 * (r.age > 0).to(x.dtype)), r.clean)
            r.previous = x

        rows = _Ascents.of(start_at_random(search, start))
        rows.previous, rows.highest_x, rows.highest_direction = rows.x, rows.x, torch.zeros_like(rows.x)
        rows.loss = rows.highest_loss = rows.checked_loss = rows.full(-torch.inf)
        rows.rises, rows.step_size, rows.halved = rows.full(0), rows.full(2 * self.eps), rows.full(1).bool()
        search.try_last(search.replay(step, rows, self.steps))


def _checkpoint_periods(steps: int) -> Tensor:
    """At each step where progress is checked, the steps since the last check; zero elsewhere."""
    periods, period, age = torch.zeros(steps), max(1, math.ceil(0.22 * steps)), 0
    while age + period < steps:
        age += period
        periods[age] = period
        period = max(period - math.ceil(0.03 * steps), math.ceil(0.06 * steps))
    return periods


def _untargeted_ratio(search: Search) -> RowLoss:
    margin = goal_margin(search)

    def ratio(logits: Tensor, rows: Trajectories) -> Tensor:
        if logits.shape[1] < 3:
            return margin(logits, rows)
        top = logits.topk(3).values
        return margin(logits, rows) / (top[:, :1] - top[:, 2:] + 1e-12)

    return ratio


def _ratio(search: Search) -> RowLoss:
    margin = rival_margin(search)

    def ratio(logits: Tensor, rows: Trajectories) -> Tensor:
        if logits.shape[1] < 4:
            return margin(logits, rows)  # the ratio needs a third and a fourth class
        top = logits.topk(4).values
        return margin(logits, rows) / (top[:, :1] - top[:, 2:].mean(1, keepdim=True) + 1e-12)

    return ratio
