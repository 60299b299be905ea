"""What Carlini-Wagner and Szegedy share: a weight on the model's loss for each sample, found by bisection."""

from collections.abc import Callable

import torch
from torch import Tensor

from flashover.engine.rows import Rows
from flashover.threats.space import Space

_LARGEST_WEIGHT = 1e10


def bisect_weight(rows: Rows, minimise: Callable[[Rows], Rows], first: float, rounds: int, *, refined: bool) -> Rows:
    """Runs `minimise` with each row's `weight`: ten times larger until it fools the model, then by bisection.

    If the outcome is not going to be `refined`, the last round has to converge by itself.
    """
    rows.weight, low, high = rows.full(first), rows.full(0), rows.full(_LARGEST_WEIGHT)
    for number in range(rounds):
        if rounds >= 10 and number == rounds - 1:
            rows.weight = high
        rows.peak_margin, rows.last_loss = rows.full(-torch.inf), rows.full(torch.inf)
        rows.last_margin, rows.last_score = rows.peak_margin, rows.score
        rows.must_converge = rows.full(number == rounds - 1 and not refined).bool()
        rows = minimise(rows)
        fooled = rows.peak_margin > rows.needed
        low, high = torch.where(fooled, low, rows.weight), torch.where(fooled, rows.weight, high)
        rows.weight = torch.where(high < _LARGEST_WEIGHT, (low + high) / 2, (10 * rows.weight).clamp_max(high))
    return rows


def abort_if_stalled(rows: Rows, loss: Tensor, steps: int, checks: int = 10) -> None:
    """At each of the `checks`, ends the rows whose loss fell by less than 1e-4 of itself.

    Unless they `must_converge`, it also ends those that have shown what their weight can do: too small, if at their
    pace they would not reach the boundary in the steps that are left; or large enough, if they have fooled the model
    and come less than 1% closer.
    """
    period = max(1, steps // checks)
    due = rows.age % period == 0
    stalled = rows.last_loss - loss < 1e-4 * loss.abs()
    projected = rows.margin + (rows.margin - rows.last_margin) * ((steps - rows.age) / period)
    too_slow = (projected < rows.needed) & (rows.age > 0)
    shown = torch.where(
        rows.peak_margin > rows.needed, (rows.score > 0.99 * rows.last_score) & (rows.age > 0), too_slow
    )
    rows.done = rows.done | (due & (stalled | (shown & ~rows.must_converge)))
    for name, now in (("last_loss", loss), ("last_margin", rows.margin), ("last_score", rows.score)):
        setattr(rows, name, torch.where(due, now, getattr(rows, name)))


def unsquash(space: Space, x: Tensor, inset: float) -> Tensor:
    """The inverse of `squash`, with `x` held that share of the range inside the box."""
    return torch.logit((x - space.bounds[0]) / space.width, inset)


def squash(space: Space, w: Tensor) -> tuple[Tensor, Tensor]:
    """A sigmoid from the real line onto the box, and its derivative."""
    share = torch.sigmoid(w)
    slope = share.addcmul(share, share, value=-1)
    if space.bounds == (0, 1):
        return share, slope
    return space.clip(space.bounds[0] + space.width * share), space.width * slope
