"""Starting a minimising search afresh, from noise.

In L2 and L1 that is a primal-dual search: Adam on distance − weight · margin, with a weight that rises while the model
is not fooled. Adam moves every pixel at the same pace however faint its gradient, so it crosses the flat stretches of
a defended model on which a walk along the boundary stalls.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from flashover import randomness
from flashover.attacks.searches import adam
from flashover.attacks.searches.annealing import Annealing
from flashover.attacks.searches.ascent import start_at_random
from flashover.engine.rows import Trajectories
from flashover.engine.search import Search
from flashover.threats import L1, L2, Linf, Norm
from flashover.threats.vectors import direction, soft_threshold


@dataclass(frozen=True)
class PrimalDualSchedule:
    """Noise and step sizes are shares of the inputs' range."""

    # Faint noise suits an undefended model; only loud noise gets past a defended one's thresholds.
    first_noise: float
    later_noise: tuple[float, float]
    # The steps are as large as the noise, and Adam's memory is short, since the landscape changes with each.
    step_sizes: tuple[float, float]
    betas: tuple[float, float]
    # The weight on the margin starts high, so that a first success comes early.
    first_weight: float
    rise: float
    fall: float = 0.9


_IN_L2 = PrimalDualSchedule(0.12, (0.3, 0.4), step_sizes=(0.5, 0.06), betas=(0.3, 0.8), first_weight=2, rise=1.15)
_IN_L1 = PrimalDualSchedule(0.3, (0.3, 0.4), step_sizes=(0.35, 0.1), betas=(0.3, 0.99), first_weight=500, rise=1.1)

Restart = tuple[Trajectories, Annealing]


class PrimalDual(Trajectories, adam.AdamRows):
    weight: Tensor


def restart(search: Search, best: Trajectories, steps: int, stream: int) -> Restart:
    """New rows for the samples of `best`, and the walk that should follow them."""
    return search.space.norm.look_up(_RESTARTS, "A restart")(search, best, steps, stream)


def _primal_dual(
    search: Search,
    rows: Trajectories,
    steps: int,
    stream: int,
    schedule: PrimalDualSchedule,
    move: Callable[[PrimalDual, Tensor, Tensor], Tensor],
) -> Restart:
    domain, sizes = search.space.domain, Annealing(steps, *schedule.step_sizes)

    def step(r: PrimalDual) -> None:
        _, gradient = search.gradient(r, r.x, lambda scores: search.goal.margin(scores, r.anchor))
        r.weight = (r.weight * torch.where(r.margin > r.needed, schedule.fall, schedule.rise)).clamp(1e-2, 1e4)
        r.x = domain.clip(move(r, direction(gradient), domain.span * sizes.geometric(r.age)))

    rows = PrimalDual.of(search.rows(rows.slot, stream))
    noise = schedule.later_noise[stream % 2] if stream else schedule.first_noise
    rows.x = domain.clip(rows.clean + noise * domain.width * randomness.normal(rows.key, rows.clean.shape[1]))
    rows.weight = rows.full(schedule.first_weight)
    adam.reset(rows)
    return search.replay(step, rows, steps), Annealing(steps // 6, 0.3, 0.1)


def _restart_l2(search: Search, best: Trajectories, steps: int, stream: int) -> Restart:
    def move(r: PrimalDual, pull: Tensor, size: Tensor) -> Tensor:
        mean, pace = adam.moments(r, pull.lerp(direction(r.clean - r.x), 1 / (1 + r.weight)), _IN_L2.betas, 1e-4)
        return r.x.addcmul(mean, pace.mul_(size))

    return _primal_dual(search, best, steps, stream, _IN_L2, move)


def _restart_l1(search: Search, best: Trajectories, steps: int, stream: int) -> Restart:
    def move(r: PrimalDual, pull: Tensor, size: Tensor) -> Tensor:
        mean, pace = adam.moments(r, pull, _IN_L1.betas, 1e-4)
        pace.mul_(size)
        return soft_threshold((r.x - r.clean).addcmul_(pace, mean), pace / r.weight).add_(r.clean)

    return _primal_dual(search, best, steps, stream, _IN_L1, move)


def _restart_linf(search: Search, best: Trajectories, steps: int, stream: int) -> Restart:
    radius = best.cost.clamp_max(search.space.domain.span / 2)
    return start_at_random(search, search.rows(best.slot, stream), radius), Annealing(steps, 1, 0.03)


_RESTARTS: dict[type[Norm], Callable[[Search, Trajectories, int, int], Restart]] = {
    L2: _restart_l2,
    L1: _restart_l1,
    Linf: _restart_linf,
}
