"""Auto-PGD (Croce and Hein 2020)."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from flashover.attacks.base import BudgetAttack
from flashover.attacks.searches.ascent import RowLoss, cross_entropy, rival_margin, start_at_random
from flashover.engine.rows import Rows, choose
from flashover.engine.search import Search
from flashover.threats import norms


@dataclass(frozen=True)
class APGD(BudgetAttack):
    """PGD with momentum, which halves its step and returns to its best point whenever progress stalls.

    Args:
        loss: The cross-entropy; or the margin or the difference-of-logits ratio, aimed at one rival class at a time.
        steps: The most steps in each run.
        rivals: How many of the likeliest wrong classes the margin and the ratio are aimed at.
        restarts: How many times to start.
    """

    loss: Literal["ce", "margin", "dlr"] = "ce"
    steps: int = 100
    rivals: int = 9
    restarts: int = 1

    positive = ("steps", "rivals", "restarts")

    def search(self, search: Search) -> None:
        loss = {"ce": cross_entropy, "margin": rival_margin, "dlr": _ratio}[self.loss](search)
        for restart in range(self.restarts):
            if self.loss == "ce":
                self._climb(search, search.rows(stream=restart), loss)
                continue
            rows = search.rivals(self.rivals, stream=restart)
            # The likeliest rival breaks most of the samples that can be broken, which spares the others' runs.
            for turn in (rows[rows.rank == 0], rows[rows.rank > 0]):
                self._climb(search, turn[~search.solved[turn.slot]], loss)

    def _climb(self, search: Search, rows: Rows, loss: RowLoss) -> None:
        space = search.space
        periods = _checkpoint_periods(self.steps).to(rows.clean.device)

        def step(r: Rows) -> None:
            value, gradient = search.gradient(r, r.x, lambda logits: loss(logits, r))
            r.rises, r.value = r.rises + (value > r.value), value
            higher = value > r.peak
            r.peak = torch.maximum(r.peak, value)
            direction = norms.steepest(gradient, space.norm)
            r.peak_x, r.peak_direction = choose(higher, r.x, r.peak_x), choose(higher, direction, r.peak_direction)

            period = periods[r.age]
            due = period > 0
            halve = due & ((r.rises <= 0.75 * period) | (~r.halved & (r.peak <= r.checked_peak)))
            r.halved, r.checked_peak = torch.where(due, halve, r.halved), torch.where(due, r.peak, r.checked_peak)
            r.rises, r.stride = r.rises * ~due, torch.where(halve, r.stride / 2, r.stride)
            x, direction = choose(halve, r.peak_x, r.x), choose(halve, r.peak_direction, direction)

            ahead = space.project(x.addcmul(r.stride, direction), r.clean)
            r.x = space.project(ahead.lerp_(r.previous.lerp(x, 2), 0.25 * (r.age > 0).to(x.dtype)), r.clean)
            r.previous = x

        rows = start_at_random(search, rows)
        rows.previous, rows.peak_x, rows.peak_direction = rows.x, rows.x, torch.zeros_like(rows.x)
        rows.value = rows.peak = rows.checked_peak = rows.full(-torch.inf)
        rows.rises, rows.stride, rows.halved = rows.full(0), rows.full(2 * self.eps), rows.full(1).bool()
        search.run(step, rows, self.steps)


def _checkpoint_periods(steps: int) -> Tensor:
    """At each step where progress is checked, the steps since the last check; zero elsewhere."""
    periods, period, age = torch.zeros(steps), max(1, math.ceil(0.22 * steps)), 0
    while age + period < steps:
        age += period
        periods[age] = period
        period = max(period - math.ceil(0.03 * steps), math.ceil(0.06 * steps))
    return periods


def _ratio(search: Search) -> RowLoss:
    margin = rival_margin(search)

    def ratio(logits: Tensor, rows: Rows) -> Tensor:
        if logits.shape[1] < 4:
            return margin(logits, rows)  # the ratio needs a third and a fourth class
        top = logits.topk(4).values
        return margin(logits, rows) / (top[:, :1] - top[:, 2:].mean(1, keepdim=True) + 1e-12)

    return ratio
