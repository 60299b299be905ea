"""The stages that minimising attacks are made of."""

from dataclasses import dataclass

import torch
from torch import Tensor

from flashover.attacks.searches.annealing import Annealing
from flashover.attacks.searches.boundary import walk
from flashover.attacks.searches.boundary_steps import Walks
from flashover.attacks.searches.radius_sweep import hovering, sweep_radii
from flashover.attacks.searches.restarts import restart
from flashover.engine.ranking import Shortlist, lowest_of_each
from flashover.engine.rows import Trajectories
from flashover.engine.search import Search


@dataclass(frozen=True)
class StageSchedule:
    # One whole step shows where each class's linearised boundary lies.
    linearise: Annealing = Annealing(1, 1, 1)
    # A new success lies well past the boundary, and one from a sweep less so.
    after_restart: Annealing = Annealing(15, 0.3, 0.01)
    after_sweep: Annealing = Annealing(10, 0.1, 0.01)
    # A sweep between distances this many times apart has wide gaps, and is repeated.
    wide_sweep: float = 3
    # A sample that nothing has fooled gets restarts of growing length.
    restart_steps: tuple[int, ...] = (40, 80, 160)
    # Off the grid a nudge crosses the boundary; on it, the rounding has to be searched for.
    settling: Annealing = Annealing(3, 0.02, 0.002)
    settling_on_grid: Annealing = Annealing(20, 0.5, 0.05)
    # A success that was only expected, or seen in reduced precision, may need larger steps or a stretch.
    unconfirmed_above: float = 1.01
    resettling_rates: tuple[float, ...] = (0.02, 0.2, 1.0)
    stretches: tuple[float, ...] = (0.005, 0.02, 0.1)
    # A penalty method follows the runner-up class, whose boundary need not be the nearest.
    other_rivals: int = 20
    other_rivals_kept: Shortlist = Shortlist(2, 1.1)
    to_other_rivals: Annealing = Annealing(10, 1, 0.05)
    after_penalty: Annealing = Annealing(25, 0.3, 0.01)


_SCHEDULE = StageSchedule()


def expected_distance(rows: Walks) -> Tensor:
    """The distance that a walk has reached, or expects to."""
    return torch.minimum(rows.cost, rows.estimate.abs())


def nearest_rivals(search: Search, count: int, shortlist: Shortlist) -> Walks:
    """Rows aimed at the classes whose boundaries look nearest from the clean input, one step along."""
    rows = walk(search, search.rivals(count, search.everyone), _SCHEDULE.linearise, to_rival=True)
    return shortlist.of(rows, expected_distance(rows))


def best_of(search: Search, *groups: Trajectories) -> Trajectories:
    """A new row for each sample in `groups`, at the nearest fooling point that they saw, or else where one ended."""
    slot, cost = torch.cat([g.slot for g in groups]), torch.cat([g.cost for g in groups])
    chosen = lowest_of_each(slot, cost)
    rows = search.rows(slot[chosen])
    rows.x = rows.best = torch.cat([torch.where(g.cost.isinf(), g.x, g.best) for g in groups])[chosen]
    rows.cost = cost[chosen]
    return rows


def start_afresh(search: Search, best: Trajectories, steps: int, stream: int) -> Walks:
    """An independent search from a random point, for the samples of `best`."""
    rows, rates = restart(search, best, steps, stream)
    return walk(search, best_of(search, rows), rates)


def cross_ridges(search: Search, *walks: Walks) -> None:
    """Looks for successes between each walk that hovers short of the boundary and its sample's best."""
    ends = hovering(search, *walks)
    for stream in range(200, 203):
        if not len(ends):
            return
        before = search.cost[ends.slot]
        _tighten(search, sweep_radii(search, ends, stream), _SCHEDULE.after_sweep)
        ends = ends[(before > _SCHEDULE.wide_sweep * ends.radius)[:, 0]]


def fool_the_rest(search: Search) -> None:
    """Longer and longer searches for the samples that nothing has fooled yet."""
    for stream, steps in enumerate(_SCHEDULE.restart_steps, start=100):
        if search.solved.all():
            return
        _tighten(search, start_afresh(search, search.rows(), steps, stream), _SCHEDULE.after_restart)


def _tighten(search: Search, rows: Trajectories, rates: Annealing) -> None:
    settle(search, best_of(search, walk(search, _fooling(best_of(search, rows)), rates)))


def _fooling(rows: Trajectories) -> Trajectories:
    return rows[rows.cost[:, 0].isfinite()]


def settle(search: Search, best: Trajectories, effort: float = 1) -> None:
    """Comes to rest on the boundary in full precision, and on the grid if there is one."""
    on_grid, best = search.space.domain.has_grid, _fooling(best)
    rates = _SCHEDULE.settling_on_grid.times(effort, least=5) if on_grid else _SCHEDULE.settling
    rows = walk(search, search.restarted(best), rates, exact=True, on_grid=on_grid)
    for rate in _SCHEDULE.resettling_rates:
        reached = search.cost[rows.slot]
        behind = (reached.isinf() if on_grid else reached > _SCHEDULE.unconfirmed_above * best.cost)[:, 0]
        if not behind.any():
            return
        rows, best = rows[behind], best[behind]
        steps = _SCHEDULE.settling_on_grid.steps if on_grid else 2 * _SCHEDULE.settling.steps
        rows = walk(search, rows, Annealing(steps, rate, rate / 4), exact=True, on_grid=on_grid)


def conclude(search: Search, rows: Trajectories, *, refine: bool) -> None:
    """Ends an attack whose own steps have left `rows`. With `refine`, a short walk tightens and completes them."""
    best = best_of(search, rows)
    if refine:
        rivals = nearest_rivals(search, _SCHEDULE.other_rivals, _SCHEDULE.other_rivals_kept)
        rivals = walk(search, rivals, _SCHEDULE.to_other_rivals, to_rival=True)
        settle(search, best_of(search, walk(search, best_of(search, best, rivals), _SCHEDULE.after_penalty)))
        fool_the_rest(search)
    elif search.space.domain.has_grid:
        settle(search, best)
    else:
        _outlast_rounding(search, _fooling(best))


def _outlast_rounding(search: Search, best: Trajectories) -> None:
    """Stretches the successes that reduced precision saw and full precision does not."""
    for stretch in _SCHEDULE.stretches:
        best = best[(search.cost[best.slot] > _SCHEDULE.unconfirmed_above * best.cost)[:, 0]]
        rows = search.restarted(best)
        rows.x = search.space.clip(rows.x + stretch * (rows.x - rows.clean))
        search.evaluate(rows)
