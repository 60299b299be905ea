"""Running one sweep of an audit: broken samples leave at once, and each search takes those that it might break."""

from collections.abc import Callable
from itertools import product

import torch
from torch import Tensor

from flashover.attacks.searches.annealing import Annealing
from flashover.attacks.searches.ascent import Ascents, ascend, goal_loss, goal_margin, rival_margin, start_at_random
from flashover.attacks.searches.multipliers import weigh_conditions
from flashover.attacks.searches.squares import square_search
from flashover.attacks.searches.sweeps import Ascent, Heat, Reach, Smoothing, Sweep
from flashover.engine.policies import RowLoss
from flashover.engine.ranking import rank_within
from flashover.engine.rows import Trajectories
from flashover.engine.search import Search
from flashover.goals.quorum import Quorum
from flashover.threats import L1, L2
from flashover.threats.vectors import TINY, largest

# Square's steps and first area in each stage; its pace once it has overtaken the gradients; and the share above which
# a start counts as flat, which may be a plateau and gets two stages.
_SQUARE_STAGES = (60, 0.3), (240, 0.1), (1000, 0.3 / 9), (3700, 0.3 / 27)
_OVERTAKING_PACE, _FLAT_ABOVE = 3, 0.9
_POLISHING_SQUARE = 0.03
# A budget that moves no value by this share of its range is too small to pass a threshold.
_LARGE_CHANGE = 0.15
# Where the last gradient explains less than this share of a run's gain, the rest came by jumps.
_LEAST_EXPLAINED = 0.25
# With so few values a smooth maximum may well not be the highest, and random search can find the others.
_FEW_VALUES = 100


def climb(
    search: Search, rows: Trajectories, loss: RowLoss, plan: Ascent, *, exact: bool = False, forecasts: bool = False
) -> Ascents:
    """PGD on the rows whose samples are still standing."""
    rows, eps = search.unsolved(rows), search.space.eps or 0
    sizes = Annealing(plan.steps, eps * plan.first_step, eps * plan.first_step * plan.last_share).quadratic
    rows.cost = rows.full(torch.inf)
    return ascend(
        search,
        rows,
        loss,
        plan.steps,
        sizes,
        momentum=plan.momentum,
        noise=plan.noise,
        exact=exact,
        forecasts=forecasts,
    )


class Cascade:
    """One sweep of the samples that are still standing."""

    def __init__(self, search: Search, sweep: Sweep) -> None:
        self.search, self.sweep = search, sweep
        # How rugged each sample's loss is, as `Reach` describes.
        self._slope, self._disagreement, self._jumps = (torch.zeros_like(self._gap) for _ in range(3))

    @property
    def _gap(self) -> Tensor:
        return self.search.cost[:, 0].clone()

    def _of_clean_gap(self, share: float) -> Tensor:
        # A surrogate may be fooled by the clean input already.
        return share * self.search.clean_gap.clamp_min(TINY)

    def _below(self, share: float) -> Tensor:
        """A mask of the standing samples whose gap is, or may be, under that share."""
        search = self.search
        return (self._gap < self._of_clean_gap(share) + search.margin_error) & ~search.solved

    def _within(self, reach: Reach) -> Tensor:
        signs = reach.slopes * self._slope, reach.disagreements * self._disagreement, reach.jumps * self._jumps
        return self._below(reach.share) | ((self._gap < torch.stack(signs)).any(0) & ~self.search.solved)

    @property
    def _unsure(self) -> Tensor:
        return ~self.search.solved if self.search.shape.numel() <= _FEW_VALUES else self._within(self.sweep.unsure)

    def _at_best(self, which: Tensor, stream: int = 0) -> Trajectories:
        rows = self.search.rows(which, stream)
        rows.x = self.search.best[rows.slot]
        return rows

    def by_gradients(self, from_outside: Callable[[Search, Tensor], None]) -> None:
        """`from_outside` searches for the samples in a mask by shrinking larger examples."""
        search, sweep = self.search, self.sweep
        if sweep.from_input is not None:
            climb(search, search.rows(), goal_loss(search), sweep.from_input)
        earlier = self._gap
        if sweep.from_noise is not None:
            self._from_noise(sweep.from_noise)
        self._race(sweep.heats, ~search.solved, earlier)
        thresholded = self._pass_thresholds()
        if sweep.minimises_below:
            from_outside(search, (thresholded | self._below(sweep.minimises_below)) & ~search.solved)
        self._smooth(sweep.smoothings, self._unsure, sweep.further_gains, stream=100)
        for reach, plan in sweep.restarts:
            self._restart(plan, self._within(reach) & ~thresholded)
        climb(search, self._at_best(self._below(sweep.polish_below)), goal_margin(search), sweep.polish, exact=True)

    def _from_noise(self, plan: Ascent) -> None:
        search = self.search
        rows = climb(search, start_at_random(search, search.rows(stream=1)), goal_loss(search), plan, forecasts=True)
        gain = rows.loss - goal_loss(search)(rows.clean_logits, rows)
        self._jumps[rows.slot] = (gain - rows.explained.clamp_min(0) / _LEAST_EXPLAINED)[:, 0]
        self._slope[rows.slot] = rows.promised[:, 0] / (plan.first_step * plan.last_share)
        if isinstance(search.goal, Quorum):
            weigh_conditions(search, search.rows())

    def _race(self, heats: tuple[Heat, ...], which: Tensor, earlier: Tensor) -> None:
        """Also notes how far the gaps that it reaches by itself are from the `earlier` ones."""
        search, own = self.search, torch.full_like(earlier, torch.inf)
        rows = Ascents.of(search.rivals(self.sweep.rivals, which, stream=2))
        if self.sweep.rivals_from_noise:
            start_at_random(search, rows)
        for heat in heats:
            rows = climb(search, rows, rival_margin(search), heat.ascent, forecasts=heat.trust > 0)
            own.scatter_reduce_(0, rows.slot, rows.cost[:, 0], "amin")
            lead = torch.maximum(rows.highest_loss, rows.loss + heat.trust * rows.promised)
            hopeless = (rows.needed - lead)[:, 0] > self._of_clean_gap(heat.below)[rows.slot]
            rows = rows[(rank_within(rows.slot, -lead) < heat.kept) & ~hopeless]
        self._disagreement = torch.where(which, torch.maximum(earlier, own) - self._gap, self._disagreement)

    def _pass_thresholds(self) -> Tensor:
        """Returns a mask of the samples on which loud noise gained much."""
        search, sweep, before = self.search, self.sweep, self._gap
        if sweep.past_thresholds and type(search.space.norm) in (L2, L1):
            moved = largest(search.best - search.samples.clean)[:, 0] / search.space.domain.span
            self._smooth(sweep.past_thresholds, moved > _LARGE_CHANGE, sweep.threshold_gains, stream=200)
        return self._gap < sweep.minimising_gains * (before - self._gap)

    def _smooth(self, kinds: tuple[Smoothing, ...], which: Tensor, gains: float, stream: int) -> None:
        """Each kind in turn, for as long as that many more gains like its last would close the gap."""
        search, hopeful = self.search, [which for _ in kinds]
        for number, (kind, (share, plan)) in product(range(self.sweep.smoothing_rounds), enumerate(kinds)):
            if (chosen := hopeful[kind] & self._below(share)).any():
                before = self._gap
                climb(search, self._at_best(chosen, stream + 10 * number + kind), goal_margin(search), plan)
                hopeful[kind] = self._gap < gains * (before - self._gap)

    def _restart(self, plan: Ascent | tuple[Heat, ...], which: Tensor) -> None:
        search, before = self.search, self._gap
        search.reseed()
        if not which.any():
            return
        if isinstance(plan, Ascent):
            climb(search, start_at_random(search, search.rows(which)), goal_loss(search), plan)
            # The cross-entropy's maximum is not the margin's, so a worse end says nothing.
            self._disagreement = self._disagreement.maximum(before - self._gap)
        else:
            self._race(plan, which, before)
        self._smooth(self.sweep.smoothings[-1:], self._gap < before, self.sweep.further_gains, stream=100)

    def by_scores(self) -> None:
        search, sweep = self.search, self.sweep
        by_gradients, close, before = self._gap, self._below(sweep.lagging_below), search.clean_gap
        unmoved = ~(self._below(_FLAT_ABOVE) | search.solved)
        rows, pattern = search.rows(self._unsure | unmoved, stream=3), None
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
