"""The remedy for a walk that hovers on a ridge just short of the boundary, far nearer than any success."""

import torch

from flashover import randomness
from flashover.attacks.searches.annealing import cosine
from flashover.engine.ranking import lowest_of_each
from flashover.engine.rows import Rows
from flashover.engine.search import Search
from flashover.threats import norms

_RUNGS, _STEPS = 6, 12


def hovering(search: Search, *walks: Rows) -> Rows:
    """The `slot` and `distance` of each sample's nearest walk, where that ended well inside its best success."""
    ends = Rows.join([Rows(slot=w.slot, distance=search.space.distance(w.x, w.clean)) for w in walks])
    best = search.score[ends.slot]
    if search.space.levels is not None:
        best = best - search.space.width / search.space.levels  # a success on the grid moves a whole level
    ends = ends[((ends.distance > 0) & (ends.distance < 0.7 * best) & best.isfinite())[:, 0]]
    return ends[lowest_of_each(ends.slot, ends.distance)]


def climb_ladder(search: Search, ends: Rows, stream: int) -> Rows:
    """Climbs the margin from a random start, at each of several radii between the hovering and the best distance."""
    space, rung = search.space, torch.arange(len(ends) * _RUNGS, device=ends.slot.device)
    ends, rung = ends[rung // _RUNGS], rung[:, None] % _RUNGS + 1

    def move(r: Rows, direction: torch.Tensor, share: torch.Tensor | float) -> None:
        step = direction.sign() if space.norm == "linf" else norms.unit(direction, space.norm)
        r.x = space.clip(r.clean + norms.project(r.x - r.clean + share * r.radius * step, r.radius, space.norm))

    def step(r: Rows) -> None:
        _, gradient = search.gradient(r, r.x, lambda logits: search.goal.margin(logits, r.anchor))
        # Cubing keeps an L1 step on the few pixels that matter most.
        move(r, norms.unit(gradient, "linf") ** 3 if space.norm == "l1" else gradient, cosine(r.age, _STEPS, 1, 0.1))

    rows = search.rows(ends.slot, stream)
    rows.radius = ends.distance * (search.score[ends.slot] / ends.distance) ** (rung / (_RUNGS + 1))
    move(rows, randomness.normal(randomness.derive(rows.key, rung), rows.clean.shape[1]), 1)
    return search.run(step, rows, _STEPS)
