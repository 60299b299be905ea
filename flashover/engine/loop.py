"""Stepping rows until each one finishes, with waiting rows taking the places of those that leave."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from flashover.engine.graphs import GraphedStep
from flashover.engine.rows import Stepped

R = TypeVar("R", bound=Stepped)

# A capture costs about three eager steps, and empties the allocator's cache.
_GRAPH_FROM_STEPS = 12


def iterate(
    step: Callable[[R], None],
    rows: R,
    steps: int,
    capacity: int,
    *,
    check_every: int = 1,
    review: Callable[[R, Tensor], Tensor] = lambda _, real: ~real,
    capture: bool = False,
    pad: bool = True,
) -> R:
    """Gives each row up to `steps` steps, and returns the rows as they ended, in their order.

    The host looks at the rows only between runs of steps. A row is reviewed at the same ages whatever its batch
    mates do, so its outcome does not depend on them.

    Args:
        step: Advances rows by one step. `age` counts their steps, and it may set `done`.
        rows: Where the trajectories start.
        steps: The most steps that a row takes.
        capacity: The most rows in one step.
        check_every: The most steps between reviews.
        review: Takes the rows and a mask of those that are not padding; says which have no need to go on.
        capture: Whether a step may be replayed as a CUDA graph.
        pad: Whether rows may be repeated, to keep to a few sizes of batch.
    """
    if not len(rows) or not steps:
        return rows

    def aging(live: R) -> None:
        step(live)
        live.age = live.age + 1

    def eagerly(live: R) -> R:
        aging(live)
        return live

    device = rows.clean.device
    graphed = capture and device.type == "cuda" and steps >= _GRAPH_FROM_STEPS
    advance: Callable[[R], R] = GraphedStep(aging) if graphed else eagerly
    interval = max(n for n in range(1, check_every + 1) if steps % n == 0)
    waiting = rows[:]
    waiting.place = torch.arange(len(rows), device=device)
    waiting.age = torch.zeros(len(rows), 1, dtype=torch.long, device=device)
    waiting.done = torch.zeros(len(rows), 1, dtype=torch.bool, device=device)
    staying: list[R] = []
    ended, admitted = [], 0
    while staying or admitted < len(waiting):
        room = capacity - sum(map(len, staying))
        arriving = [waiting[admitted : admitted + room]] if admitted < len(waiting) else []
        live, admitted = rows.join(staying + arriving), admitted + room
        count = len(live)
        padded = min(capacity, _padded_size(count, graphed)) if pad and steps > interval else count
        if padded > count:
            live = live[torch.arange(padded, device=device) % count]
        real = torch.arange(padded, device=device) < count
        while True:
            for _ in range(interval):
                live = advance(live)
            leaving = (review(live, real) | (live.done | (live.age >= steps))[:, 0]) & real
            if leaving.any():
                break
        left = leaving.nonzero()[:, 0]
        # A graph goes on to write into its tensors, so rows that leave one must be copied.
        ended.append(live[:count] if len(left) == count and not graphed else live[left])
        staying = [live[real & ~leaving]] if len(left) < count else []
    finished = rows.join(ended)
    in_order = len(ended) == 1 or (finished.place.diff() > 0).all()
    return finished if in_order else finished[finished.place.argsort()]


def _padded_size(count: int, graphed: bool) -> int:
    """Each new size costs a graph capture, or a round of kernel generation on the CPU, so keep to a few."""
    if graphed:
        return max(32, 1 << (count - 1).bit_length())
    unit = 1 << max(0, count.bit_length() - 4)
    return -(-count // unit) * unit
