"""Stepping rows until each one finishes, with waiting rows taking the places of those that leave."""

from collections.abc import Callable

import torch
from torch import Tensor

from flashover.attacks.engine.graphs import GraphedStep, Step
from flashover.attacks.engine.rows import Rows

# A capture costs about four eager steps.
_GRAPH_FROM_STEPS = 10


def iterate(
    step: Step,
    rows: Rows,
    steps: int,
    *,
    capacity: int,
    check_every: int = 1,
    review: Callable[[Rows, Tensor], Tensor] = lambda _, real: ~real,
    capture: bool = False,
) -> Rows:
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
    """
    if not len(rows) or not steps:
        return rows

    def aging(live: Rows) -> None:
        step(live)
        live.age = live.age + 1

    def eagerly(live: Rows, count: int) -> Rows:
        for _ in range(count):
            aging(live)
        return live

    device = rows.clean.device
    graphed = capture and device.type == "cuda" and steps >= _GRAPH_FROM_STEPS
    advance = GraphedStep(aging) if graphed else eagerly
    interval = max(n for n in range(1, check_every + 1) if steps % n == 0)
    waiting = rows[:]
    waiting.place = torch.arange(len(rows), device=device)
    waiting.age = torch.zeros(len(rows), 1, dtype=torch.long, device=device)
    waiting.done = torch.zeros(len(rows), 1, dtype=torch.bool, device=device)
    staying, ended = waiting[:0], []
    while len(staying) or len(waiting):
        room = capacity - len(staying)
        live, waiting = Rows.join([staying, waiting[:room]]), waiting[room:]
        count = len(live)
        padded = min(capacity, _padded_size(count, graphed)) if steps > interval else count
        if padded > count:
            live = live[torch.arange(padded, device=device) % count]
        real = torch.arange(padded, device=device) < count
        while True:
            live = advance(live, interval)
            leaving = (review(live, real) | (live.done | (live.age >= steps))[:, 0]) & real
            if leaving.any():
                break
        # A graph goes on to write into its tensors, so rows that leave one must be copied.
        ended.append(live[:count] if not graphed and leaving[:count].all() else live[leaving])
        staying = live[real & ~leaving]
    finished = Rows.join(ended)
    in_order = (finished.place.diff() > 0).all()
    return finished if in_order else finished[finished.place.argsort()]


def _padded_size(count: int, graphed: bool) -> int:
    """Each new size costs a graph capture, or a round of kernel generation on the CPU, so keep to a few."""
    if graphed:
        return max(32, 1 << (count - 1).bit_length())
    unit = 1 << max(0, count.bit_length() - 4)
    return -(-count // unit) * unit
