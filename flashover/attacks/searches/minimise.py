"""The stages that minimising attacks are made of."""

import torch
from torch import Tensor

from flashover.attacks.searches.boundary import walk
from flashover.attacks.searches.ladder import climb_ladder, hovering
from flashover.attacks.searches.primal_dual import explore
from flashover.engine.ranking import leaders, lowest_of_each
from flashover.engine.rows import Rows
from flashover.engine.search import Search
from flashover.threats import norms


def promise(rows: Rows) -> Tensor:
    """The distance that a walk has reached, or expects to."""
    return torch.minimum(rows.score, rows.estimate.abs())


def nearest_rivals(search: Search, count: int, most: int, within: float) -> Rows:
    """Rows aimed at the classes whose boundaries look nearest from the clean input, one step along."""
    rows = walk(search, search.rivals(count, search.everyone), 1, (1, 1), to_rival=True)
    return leaders(rows, promise(rows), most, within)


def best_of(search: Search, *groups: Rows) -> Rows:
    """A new row for each sample in `groups`, at the nearest fooling point that they saw, or else where one ended."""
    ends = Rows.join([Rows(slot=g.slot, score=g.score, x=torch.where(g.score.isinf(), g.x, g.best)) for g in groups])
    ends = ends[lowest_of_each(ends.slot, ends.score)]
    rows = search.rows(ends.slot)
    rows.x, rows.best, rows.score = ends.x, ends.x, ends.score
    return rows


def start_afresh(search: Search, best: Rows, steps: int, stream: int) -> Rows:
    """An independent search from a random point, for the samples of `best`."""
    space, rows = search.space, search.rows(best.slot, stream)
    if space.norm != "linf":
        # Faint noise suits an undefended model; only loud noise gets past a defended one's thresholds.
        noise = 0.12 if space.norm == "l2" and stream == 0 else 0.4 if stream % 2 else 0.3
        return walk(search, best_of(search, explore(search, rows, steps, noise)), steps // 6, (0.3, 0.1))
    radius = best.score.clamp_max(space.width / 2)
    rows.x = space.clip(rows.clean + radius * norms.random_in_ball(rows.key, rows.x.shape[1], "linf"))
    return walk(search, rows, steps, (1, 0.03))


def cross_ridges(search: Search, *walks: Rows) -> None:
    """Looks for successes between each walk that hovers short of the boundary and its sample's best."""
    ends = hovering(search, *walks)
    for stream in range(200, 203):
        if not len(ends):
            return
        before, found = search.score[ends.slot], best_of(search, climb_ladder(search, ends, stream))
        found = found[found.score[:, 0].isfinite()]
        settle(search, best_of(search, walk(search, found, 10, (0.1, 0.01))))
        # A ladder between distances that are far apart has wide gaps.
        ends = ends[(before > 3 * ends.distance)[:, 0]]


def fool_the_rest(search: Search) -> None:
    """Longer and longer searches for the samples that nothing has fooled yet."""
    for stream, steps in enumerate((40, 80, 160), start=100):
        if search.solved.all():
            return
        found = best_of(search, start_afresh(search, search.rows(), steps, stream))
        settle(search, best_of(search, walk(search, found[found.score[:, 0].isfinite()], 15, (0.3, 0.01))))


def settle(search: Search, best: Rows, effort: float = 1) -> None:
    """Comes to rest on the boundary in full precision, and on the grid if there is one."""
    on_grid = search.space.levels is not None
    best = best[best.score[:, 0].isfinite()]
    steps, rates = (max(5, round(20 * effort)), (0.5, 0.05)) if on_grid else (3, (0.02, 0.002))
    rows = walk(search, search.restarted(best), steps, rates, exact=True, on_grid=on_grid)
    # A success that was only expected, or seen in reduced precision, may need more than a nudge.
    for rate in (0.02, 0.2, 1.0):
        reached = search.score[rows.slot]
        behind = (reached.isinf() if on_grid else reached > 1.01 * best.score)[:, 0]
        if not behind.any():
            return
        rows, best = rows[behind], best[behind]
        rows = walk(search, rows, 20 if on_grid else 6, (rate, rate / 4), exact=True, on_grid=on_grid)


def conclude(search: Search, rows: Rows, *, refine: bool) -> None:
    """Ends an attack whose own steps have left `rows`. With `refine`, a short walk tightens and completes them."""
    best = best_of(search, rows)
    if refine:
        # A penalty method follows the runner-up class, whose boundary need not be the nearest.
        rivals = walk(search, nearest_rivals(search, 20, 2, 1.1), 10, (1, 0.05), to_rival=True)
        settle(search, best_of(search, walk(search, best_of(search, best, rivals), 25, (0.3, 0.01))))
        fool_the_rest(search)
    elif search.space.levels is not None:
        settle(search, best)
    else:
        _outlast_rounding(search, best[best.score[:, 0].isfinite()])


def _outlast_rounding(search: Search, best: Rows) -> None:
    """Stretches the successes that reduced precision saw and full precision does not."""
    for stretch in (0.005, 0.02, 0.1):
        best = best[(search.score[best.slot] > 1.01 * best.score)[:, 0]]
        rows = search.restarted(best)
        rows.x = search.space.clip(rows.x + stretch * (rows.x - rows.clean))
        search.evaluate(rows)
