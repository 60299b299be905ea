"""Starting a minimising search afresh, with noise.

In L2 that is a primal-dual search: Adam on distance − weight · margin, with a weight that rises while the model is not
fooled. Adam moves every pixel at the same pace however faint its gradient, so it crosses the flat stretches of a
defended model on which a walk along the boundary stalls. In L1 it is PGD with loud noise, within the best distance.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from flashover import randomness
from flashover.attacks.searches import adam
from flashover.attacks.searches.annealing import Annealing
from flashover.attacks.searches.ascent import Noise, start_at_random
from flashover.engine.rows import Trajectories
from flashover.engine.search import Search
from flashover.threats import L1, L2, Linf, Norm
from flashover.threats.vectors import direction


@dataclass(frozen=True)
class PrimalDualSchedule:
    """Noise and step sizes are shares of the inputs' range."""

    # Faint noise suits an undefended model; only loud noise gets past a defended one's thresholds.
    first_noise: float = 0.12
    later_noise: tuple[float, float] = 0.3, 0.4
    # The steps are as large as the noise, and Adam's memory is short, since the landscape changes with each.
    step_sizes: tuple[float, float] = 0.5, 0.06
    betas: tuple[float, float] = 0.3, 0.8
    # The weight on the margin starts high, so that a first success comes early.
    first_weight: float = 2
    rise: float = 1.15
    fall: float = 0.9


@dataclass(frozen=True)
class NoisyAscentSchedule:
    # The radius is a share of the best distance. With none, it grows with the run: to the widest at so many steps.
    of_best: float = 0.9
    least_of_widest: float = 0.02
    widest_at: int = 200
    noise: Noise = Noise(0.8, of_range=True)
    step_sizes: tuple[float, float] = 1.0, 0.02
    momentum: float = 0.6
    then: Annealing = Annealing(6, 0.6, 0.1)


_IN_L2, _IN_L1 = PrimalDualSchedule(), NoisyAscentSchedule()

Restart = tuple[Trajectories, Annealing]


class _PrimalDual(Trajectories, adam.AdamRows):
    weight: Tensor


class _NoisyAscents(Trajectories):
    radius: Tensor
    momentum: Tensor


def restart(search: Search, best: Trajectories, steps: int, stream: int) -> Restart:
    """New rows for the samples of `best`, and the walk that should follow them."""
    return search.space.norm.look_up(_RESTARTS, "A restart")(search, best, steps, stream)


def _restart_l2(search: Search, best: Trajectories, steps: int, stream: int) -> Restart:
    domain, sizes = search.space.domain, Annealing(steps, *_IN_L2.step_sizes)

    def step(r: _PrimalDual) -> None:
        _, gradient = search.gradient(r, r.x, lambda scores: search.goal.margin(scores, r.anchor))
        r.weight = (r.weight * torch.where(r.margin > r.needed, _IN_L2.fall, _IN_L2.rise)).clamp(1e-2, 1e4)
        pull = direction(gradient).lerp(direction(r.clean - r.x), 1 / (1 + r.weight))
        mean, pace = adam.moments(r, pull, _IN_L2.betas, 1e-4)
        r.x = domain.clip_(r.x.addcmul(mean, pace.mul_(domain.span * sizes.geometric(r.age))))

    rows = _PrimalDual.of(search.rows(best.slot, stream))
    noise = _IN_L2.later_noise[stream % 2] if stream else _IN_L2.first_noise
    rows.x = domain.clip(rows.clean + noise * domain.width * randomness.normal(rows.key, rows.clean.shape[1]))
    rows.weight = rows.full(_IN_L2.first_weight)
    adam.reset(rows)
    return search.replay(step, rows, steps), Annealing(steps // 6, 0.3, 0.1)


def _restart_l1(search: Search, best: Trajectories, steps: int, stream: int) -> Restart:
    space, sizes = search.space, Annealing(steps, *_IN_L1.step_sizes)

    def step(r: _NoisyAscents) -> None:
        x, _ = _IN_L1.noise.added(space, r, steps)
        _, gradient = search.gradient(r, x, lambda scores: search.goal.margin(scores, r.anchor))
        r.momentum = direction(gradient).lerp(r.momentum, _IN_L1.momentum)
        heading = space.norm.heading(r.momentum, r.x, space.domain, r.radius)
        moved = r.x.addcmul(heading, r.radius * sizes.quadratic(r.age))
        r.x = space.norm.project_in_box(moved, r.clean, space.domain, r.radius)

    rows = _NoisyAscents.of(search.rows(best.slot, stream))
    widest = space.norm.size(space.domain.width.expand_as(rows.clean[:1]))
    rows.x, rows.momentum = best.x, torch.zeros_like(rows.clean)
    guess = widest * max(_IN_L1.least_of_widest, min(1, steps / _IN_L1.widest_at) ** 2)
    rows.radius = torch.where(best.cost.isinf(), guess, _IN_L1.of_best * best.cost)
    rows = search.replay(step, rows, steps)
    # A noisy point may have fooled the model from far away. The walk should start from where the run ended.
    rows.cost = rows.full(torch.inf)
    return rows, _IN_L1.then


def _restart_linf(search: Search, best: Trajectories, steps: int, stream: int) -> Restart:
    radius = best.cost.clamp_max(search.space.domain.span / 2)
    return start_at_random(search, search.rows(best.slot, stream), radius), Annealing(steps, 1, 0.03)


_RESTARTS: dict[type[Norm], Callable[[Search, Trajectories, int, int], Restart]] = {
    L2: _restart_l2,
    L1: _restart_l1,
    Linf: _restart_linf,
}
