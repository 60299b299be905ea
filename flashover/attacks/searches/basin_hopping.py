"""Basin hopping, for models that threshold their input.

Their smallest examples are a few large changes, and the gradient is zero at every value that is still below the
threshold. So a hop takes gradients with random values raised past it, adds the most useful of those to the best example
so far, and lets a short walk along the boundary weed them out again.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from flashover import randomness
from flashover.attacks.searches.annealing import Annealing
from flashover.attacks.searches.boundary import walk
from flashover.attacks.searches.minimise import best_of
from flashover.engine.rows import Trajectories
from flashover.engine.search import Search
from flashover.threats.vectors import direction


class Hop(NamedTuple):
    """Raises `added` of the values by `height` of their range, after scaling the example and dropping part of it."""

    height: float
    added: float = 0.025
    scaled: float = 1.0
    dropped: float = 0.0


@dataclass(frozen=True)
class HopSchedule:
    # The threshold is unknown, and so is whether the example's own values are well chosen; the hops take turns.
    hops: tuple[Hop, ...] = (
        Hop(0.42, scaled=0.7),
        Hop(0.36, dropped=0.3),
        Hop(0.5, scaled=0.6),
        Hop(0.4, 0.0125, dropped=0.3),
    )
    # Raising more values at once would change the gradient that is being measured.
    probes: int = 3
    probed: float = 0.2
    # Large steps weed quickly, and a later walk tightens the winner.
    weeding: Annealing = Annealing(6, 0.8, 0.2)
    # A hop that gains less than this share of the distance has only polished.
    gain: float = 0.01
    # All of them together seldom divide it by more than this.
    most_gain: float = 2


_SCHEDULE = HopSchedule()


class _Probes(Trajectories):
    spike: Tensor
    benefit: Tensor


def hop_basins(search: Search, best: Trajectories, patience: Tensor, renewed: int, most: int) -> Trajectories:
    """Each sample of `best` hops until it has failed `patience` times in a row, or `renewed` times after a gain."""
    for number in range(most):
        hopping = (patience > 0) & best.cost[:, 0].isfinite() & search.policy.matters(best.cost, _SCHEDULE.most_gain)
        if not hopping.any():
            break
        before = best.cost
        best = best_of(search, best, _hop(search, best[hopping], number))
        patience = torch.where((best.cost < (1 - _SCHEDULE.gain) * before)[:, 0], renewed, patience - 1)
    return best


def _hop(search: Search, best: Trajectories, number: int) -> Trajectories:
    hop, domain, features = _SCHEDULE.hops[number % len(_SCHEDULE.hops)], search.space.domain, best.x.shape[1]

    def probe(r: _Probes) -> None:
        raised = r.spike * (randomness.uniform(randomness.derive(r.key, r.age), features) < _SCHEDULE.probed)
        _, gradient = search.gradient(r, domain.clip(r.x + raised), lambda scores: search.goal.margin(scores, r.anchor))
        r.benefit = r.benefit.addcmul(direction(gradient), raised)

    rows = _Probes.of(search.rows(best.slot, stream=300 + number))
    kept = randomness.uniform(randomness.derive(rows.key, -1), features) > hop.dropped
    rows.x = rows.clean + hop.scaled * kept * (best.x - rows.clean)
    share = domain.share(rows.clean)
    rows.spike = domain.at(torch.where(share < 0.5, share + hop.height, share - hop.height)) - rows.x
    rows.benefit = torch.zeros_like(rows.x)
    rows = search.replay(probe, rows, _SCHEDULE.probes)
    useful = rows.benefit.topk(max(1, round(hop.added * features))).indices
    start = search.restarted(rows)
    start.x = domain.clip(rows.x.scatter_add(1, useful, rows.spike.gather(1, useful)))
    return walk(search, start, _SCHEDULE.weeding)
