"""Running one sweep of an audit: broken samples leave at once, and each search takes those that it might break."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from flashover.attacks.searches.annealing import Annealing
from flashover.attacks.searches.ascent import Ascents, ascend, goal_loss, goal_margin, rival_margin, start_at_random
from flashover.attacks.searches.multipliers import weigh_conditions
from flashover.attacks.searches.squares import square_search
from flashover.attacks.searches.sweeps import Ascent, Sweep
from flashover.engine.policies import RowLoss
from flashover.engine.ranking import lowest_of_each, rank_within
from flashover.engine.rows import Trajectories
from flashover.engine.search import Search
from flashover.goals.quorum import Quorum
from flashover.threats.vectors import TINY

# Square's steps and first area in each stage; its pace once it has overtaken the gradients; and the share above which
# a start counts as flat, which may be a plateau and gets two stages.
_SQUARE_STAGES = (60, 0.3), (240, 0.1), (1000, 0.3 / 9), (3700, 0.3 / 27)
_OVERTAKING_PACE, _FLAT_ABOVE = 3, 0.9
_POLISHING_SQUARE = 0.03
# Above this share few other searches follow, so a random start that ends worse than earlier runs counts as unsettling.
_FAR_ABOVE = 0.5


def climb(search: Search, rows: Trajectories, loss: RowLoss, plan: Ascent, exact: bool = False) -> Ascents:
    """PGD on the rows whose samples are still standing."""
    rows, eps = search.unsolved(rows), search.space.eps or 0
    sizes = Annealing(plan.steps, eps * plan.first_step, eps * plan.first_step * plan.last_share)
    rows.cost = rows.full(torch.inf)
    return ascend(search, rows, loss, plan.steps, sizes.cosine, momentum=plan.momentum, noise=plan.noise, exact=exact)


@dataclass(frozen=True)
class Cascade:
    """A sweep of the samples in the mask `among`."""

    search: Search
    sweep: Sweep
    among: Tensor

    @property
    def _standing(self) -> Tensor:
        return self.among & ~self.search.solved

    @property
    def _gap(self) -> Tensor:
        return self.search.cost[:, 0].clone()

    def _of_clean_gap(self, share: float) -> Tensor:
        # A surrogate may be fooled by the clean input already.
        return share * self.search.clean_gap.clamp_min(TINY)

    def _below(self, share: float) -> Tensor:
        """A mask of the standing samples whose gap is, or may be, under that share."""
        search = self.search
        return (self._gap < self._of_clean_gap(share) + search.margin_error) & self._standing

    def _at_best(self, which: Tensor, stream: int = 0) -> Trajectories:
        rows = self.search.rows(which, stream)
        rows.x = self.search.best[rows.slot]
        return rows

    def by_gradients(self, from_outside: Callable[[Search], None]) -> Tensor:
        """Returns a mask of the samples whose gap has not settled."""
        search, sweep = self.search, self.sweep
        earlier = self._gap
        if sweep.from_input is not None:
            climb(search, search.rows(self._standing), goal_loss(search), sweep.from_input)
        if sweep.from_noise is not None:
            rows = start_at_random(search, search.rows(self._standing, stream=1))
            rows = climb(search, rows, goal_loss(search), sweep.from_noise)
            far = (earlier > self._of_clean_gap(_FAR_ABOVE))[rows.slot]
            earlier[rows.slot[far]] = earlier[rows.slot].maximum(rows.cost[:, 0])[far]
            if isinstance(search.goal, Quorum):
                weigh_conditions(search, search.rows(self._standing))
        rivals = self._leading_rivals()
        unsettled = self._gap < sweep.unsettled_gains * (earlier - self._gap)
        if sweep.minimises:
            from_outside(search)
        before = self._gap
        self._smooth()
        self._restart(rivals, self._gap < sweep.restart_gains * (before - self._gap))
        climb(search, self._at_best(self._below(sweep.polish_below)), goal_margin(search), sweep.polish, exact=True)
        return unsettled & self._standing

    def _leading_rivals(self) -> Ascents:
        search, sweep = self.search, self.sweep
        rows = Ascents.of(search.rivals(sweep.rivals, self._standing, stream=2))
        if sweep.rivals_from_noise:
            start_at_random(search, rows)
        for heat in sweep.heats:
            rows = climb(search, rows, rival_margin(search), heat.ascent)
            hopeless = (rows.needed - rows.highest_loss)[:, 0] > self._of_clean_gap(heat.below)[rows.slot]
            rows = rows[(rank_within(rows.slot, -rows.highest_loss) < heat.kept) & ~hopeless]
        return rows

    def _smooth(self) -> None:
        search, sweep = self.search, self.sweep
        hopeful = [search.everyone for _ in sweep.smoothings]
        for number, (kind, (share, plan)) in product(range(sweep.smoothing_rounds), enumerate(sweep.smoothings)):
            if (chosen := hopeful[kind] & self._below(share)).any():
                before = self._gap
                climb(search, self._at_best(chosen, 100 + 10 * number + kind), goal_margin(search), plan)
                hopeful[kind] = self._gap < sweep.further_gains * (before - self._gap)

    def _restart(self, rivals: Ascents, rugged: Tensor) -> None:
        """On the cross-entropy and toward a leading rival in turn, while they disagree by enough to hide a success."""
        search, sweep = self.search, self.sweep
        worst, hopeful = torch.zeros_like(self._gap), rugged | self._below(sweep.restart_below)
        for number, plan in enumerate(sweep.restarts):
            if not (hopeful & ~search.solved).any():
                return
            if number % 2 == 0:
                rows = climb(
                    search, start_at_random(search, search.rows(hopeful, 10 + number)), goal_loss(search), plan
                )
                worst[rows.slot] = torch.maximum(worst[rows.slot], rows.cost[:, 0])
                continue
            aimed = rivals[(rank_within(rivals.slot, -rivals.highest_loss) <= (number % 4 == 3)) & hopeful[rivals.slot]]
            aimed = aimed[lowest_of_each(aimed.slot, aimed.highest_loss)]
            start = start_at_random(search, search.rows(aimed.slot, stream=10 + number))
            start.rival = aimed.rival
            climb(search, start, rival_margin(search), plan)
            by_disagreement = sweep.disagreements / (number + 1) * (worst - self._gap)
            hopeful &= self._gap < by_disagreement.maximum(sweep.restart_floor * search.clean_gap / number**2)

    def by_scores(self) -> None:
        search, sweep = self.search, self.sweep
        by_gradients, close, before = self._gap, self._below(sweep.lagging_below), search.clean_gap
        rows, pattern = search.rows(self._standing, stream=3), None
        for stage, (steps, first_share) in enumerate(_SQUARE_STAGES):
            ended = square_search(search, rows, steps, first_share, shaped_like=pattern)
            gap, gain = ended.cost[:, 0], before[ended.slot] - ended.cost[:, 0]
            overtaken = gap <= by_gradients[ended.slot]
            flat = overtaken & (gap > _FLAT_ABOVE * search.clean_gap[ended.slot]) & (stage < 2)
            before = before.index_put((ended.slot,), gap)
            pace = torch.where(overtaken, _OVERTAKING_PACE, sweep.lagging_paces[stage] * close[ended.slot])
            rows = ended = search.unsolved(ended[flat | (gap < pace * gain)])
            pattern = ended.pattern
        hopeful = self._below(sweep.square_polish_below)
        for steps in sweep.square_polish:
            rows, before = self._at_best(hopeful & ~search.solved, steps), self._gap
            pattern = (rows.x - rows.clean) / (search.space.eps or 1)
            square_search(search, rows, steps, _POLISHING_SQUARE, shaped_like=pattern)
            hopeful = self._gap < sweep.further_gains * (before - self._gap)
