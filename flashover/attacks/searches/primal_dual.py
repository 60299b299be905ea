"""Adam on distance − weight · margin from a noisy start, with a weight that rises while the model is not fooled.

Adam moves every pixel at the same pace however faint its gradient, so it crosses the flat stretches of a defended
model on which a walk along the boundary stalls.
"""

import torch
from torch import Tensor

from flashover import randomness
from flashover.attacks.searches import adam
from flashover.attacks.searches.annealing import geometric
from flashover.engine.rows import Rows
from flashover.engine.search import Search
from flashover.threats.norms import soft_threshold, unit


def explore(search: Search, rows: Rows, steps: int, noise: float) -> Rows:
    """Searches in L2 or L1, from `noise` of that share of the inputs' range, with steps as large."""
    space, goal = search.space, search.goal

    def pull(r: Rows, rise: float, fall: float) -> Tensor:
        _, gradient = search.gradient(r, r.x, lambda logits: goal.margin(logits, r.anchor))
        r.weight = (r.weight * torch.where(r.margin > r.needed, fall, rise)).clamp(1e-2, 1e4)
        return unit(gradient, "l2")

    def step_l2(r: Rows) -> None:
        direction = pull(r, 1.15, 0.9).lerp(unit(r.clean - r.x, "l2"), 1 / (1 + r.weight))
        mean, pace = adam.moments(r, direction, (0.3, 0.8), 1e-4)
        r.x = space.clip(r.x.addcmul(mean, pace.mul_(space.width * geometric(r.age, steps, 0.5, 0.06))))

    def step_l1(r: Rows) -> None:
        mean, pace = adam.moments(r, pull(r, 1.1, 0.9), (0.3, 0.99), 1e-4)
        pace.mul_(space.width * geometric(r.age, steps, 0.35, 0.1))
        r.x = space.clip(soft_threshold((r.x - r.clean).addcmul_(pace, mean), pace / r.weight).add_(r.clean))

    rows = rows[:]
    rows.x = space.clip(rows.clean + noise * space.width * randomness.normal(rows.key, rows.clean.shape[1]))
    rows.weight = rows.full(2 if space.norm == "l2" else 500)
    adam.reset(rows)
    return search.run(step_l2 if space.norm == "l2" else step_l1, rows, steps)
