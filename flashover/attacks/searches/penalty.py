"""What Carlini-Wagner and Szegedy share: a weight on the model's loss for each sample, found by bisection."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from flashover.attacks.searches.adam import AdamRows
from flashover.engine.rows import Trajectories
from flashover.threats import Domain

_LARGEST_WEIGHT = 1e10


class Penalised(Trajectories, AdamRows):
    w: Tensor
    """The variable that is optimised, of which `x` is a function."""
    weight: Tensor
    highest_margin: Tensor
    must_converge: Tensor
    last_loss: Tensor
    last_margin: Tensor
    last_cost: Tensor
    """These three are from the last check for progress."""


R = TypeVar("R", bound=Penalised)


def bisect_weight(rows: R, minimise: Callable[[R], R], first: float, rounds: int, *, refined: bool) -> R:
    """Runs `minimise` with each row's `weight`: ten times larger until it fools the model, then by bisection.

    If the outcome is not going to be `refined`, the last round has to converge by itself.
    """
    rows.weight, low, high = rows.full(first), rows.full(0), rows.full(_LARGEST_WEIGHT)
    for number in range(rounds):
        if rounds >= 10 and number == rounds - 1:
            rows.weight = high
        rows.highest_margin, rows.last_loss = rows.full(-torch.inf), rows.full(torch.inf)
        rows.last_margin, rows.last_cost = rows.highest_margin, rows.cost
        rows.must_converge = rows.full(number == rounds - 1 and not refined).bool()
        rows = minimise(rows)
        fooled = rows.highest_margin > rows.needed
        low, high = torch.where(fooled, low, rows.weight), torch.where(fooled, rows.weight, high)
        rows.weight = torch.where(high < _LARGEST_WEIGHT, (low + high) / 2, (10 * rows.weight).clamp_max(high))
    return rows


def abort_if_stalled(rows: Penalised, loss: Tensor, steps: int, checks: int = 10) -> None:
    """At each of the `checks`, ends the rows whose loss fell by less than 1e-4 of itself.

    Unless they `must_converge`, it also ends those that have shown what their weight can do: too small, if at their
    pace they would not reach the boundary in the steps that are left; or large enough, if they have fooled the model
    and come less than 1% closer.
    """
    period = max(1, steps // checks)
    due = rows.age % period == 0
    stalled = rows.last_loss - loss < 1e-4 * loss.abs()
    projected = rows.margin + (rows.margin - rows.last_margin) * ((steps - rows.age) / period)
    fooled = rows.highest_margin > rows.needed
    shown = torch.where(fooled, rows.cost > 0.99 * rows.last_cost, projected < rows.needed) & (rows.age > 0)
    rows.done = rows.done | (due & (stalled | (shown & ~rows.must_converge)))
    rows.last_loss = torch.where(due, loss, rows.last_loss)
    rows.last_margin = torch.where(due, rows.margin, rows.last_margin)
    rows.last_cost = torch.where(due, rows.cost, rows.last_cost)


def unsquash(domain: Domain, x: Tensor, inset: float) -> Tensor:
    """The inverse of `squash`, with `x` held that share of the range inside the box."""
    return torch.logit(domain.share(x), inset)


def squash(domain: Domain, w: Tensor) -> tuple[Tensor, Tensor]:
    """A sigmoid from the real line onto the box, and its derivative."""
    share = torch.sigmoid(w)
    return domain.at(share), share.addcmul(share, share, value=-1).mul_(domain.width)
