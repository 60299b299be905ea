"""The smallest perturbation, with nothing to tune."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from flashover.attacks.base import MinimisingAttack
from flashover.attacks.searches.annealing import Annealing
from flashover.attacks.searches.basin_hopping import hop_basins
from flashover.attacks.searches.boundary import walk
from flashover.attacks.searches.boundary_steps import Walks
from flashover.attacks.searches.gradient_free import search_without_gradients
from flashover.attacks.searches.minimise import (
    best_of,
    cross_ridges,
    expected_distance,
    fool_the_rest,
    nearest_rivals,
    settle,
    start_afresh,
)
from flashover.attacks.searches.multipliers import meet_conditions
from flashover.attacks.searches.routes import walk_routes
from flashover.attacks.searches.sparse import search_sparsely
from flashover.engine.ranking import Shortlist
from flashover.engine.rows import Trajectories
from flashover.engine.search import Search
from flashover.goals.quorum import Quorum
from flashover.threats import L0, L1, L2, Linf, Norm, Space, as_norm
from flashover.threats.vectors import largest


@dataclass(frozen=True)
class MinimumNormSchedule:
    """At effort 1. Every number of steps is multiplied by `pace`."""

    # Sparse and sign steps converge more slowly than L2 ones.
    pace: float = 1.0
    # Rivals are dropped in rounds, as their distances become clear. `breadth` keeps more of them for longer.
    breadth: float = 1.0
    rivals: int = 20
    opening: Shortlist = Shortlist(4, 1.6)
    rounds: tuple[Annealing, Annealing] = Annealing(5, 1, 0.7), Annealing(5, 0.7, 0.4)
    after_rounds: tuple[Shortlist, Shortlist] = Shortlist(2, 1.15), Shortlist(2, 1.03)
    last_round: Annealing = Annealing(18, 0.6, 0.01)
    # A walk that follows an earlier one seldom divides the distance by more than this.
    tightening: float = 1.3
    # The last round is in full precision, and shorter, where the gap is under this many errors of the reduced one.
    precise_below: float = 30
    # Once a pixel has moved this share of its range, the model's shape near the clean input says little of the optimum.
    far: float = 0.25
    restarts: int = 2
    restart_steps: int = 35
    restart_gain: float = 0.05
    after_restart: Annealing = Annealing(15, 0.6, 0.01)
    # Such samples then hop between basins: briefly, unless a restart or a hop has shown that there are better ones.
    hops: int = 16
    patience: tuple[int, int] = 1, 6
    # A walk that has just gained this share of its distance is not done, nor an extra one that gains the second.
    unfinished_gains: tuple[float, float] = 0.08, 0.02
    extra_walk: Annealing = Annealing(15, 0.3, 0.01)
    extra_walks: int = 4


_SCHEDULES: dict[type[Norm], MinimumNormSchedule] = {
    L2: MinimumNormSchedule(
        rounds=(Annealing(3, 1, 0.7), Annealing(5, 0.7, 0.4)), restart_steps=26, after_restart=Annealing(10, 0.6, 0.01)
    ),
    # Every value is at the budget in L∞, so there are no few to choose.
    Linf: MinimumNormSchedule(pace=1.4, hops=0),
    # The linearised distance ranks the rivals least well in L1, where it rests on one pixel.
    L1: MinimumNormSchedule(breadth=1.5, last_round=Annealing(25, 1, 0.01), restart_steps=30),
}


@dataclass(frozen=True)
class MinimumNorm(MinimisingAttack):
    """Finds each sample's smallest perturbation, so that one run gives the accuracy at every budget.

    It walks along the decision boundaries of the nearest wrong classes, and drops those that fall behind. Samples that
    end far from their input get restarts, and those that are still improving get more steps.

    Args:
        norm: How a perturbation is measured.
        effort: Scales the number of steps and restarts: more gives tighter distances.
    """

    norm: Literal["linf", "l2", "l1", "l0", "l0-values"] | Norm = "l2"
    effort: float = 1.0

    positive = ("effort",)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.space.norm, L0):
            self._schedule  # noqa: B018 - refuses a norm that it has no steps for

    @property
    def space(self) -> Space:
        return Space(as_norm(self.norm), None, self.domain, self.whole_columns)

    @property
    def _schedule(self) -> MinimumNormSchedule:
        return as_norm(self.norm).look_up(_SCHEDULES, "MinimumNorm")

    def search(self, search: Search) -> None:
        self.by_gradients(search)
        search_without_gradients(search, ~search.solved & ~search.blind, "Gradients could not fool some samples")

    def by_gradients(self, search: Search) -> None:
        if isinstance(search.space.norm, L0):
            search_sparsely(search, self.effort)
            return
        if isinstance(search.goal, Quorum):
            meet_conditions(search, self.effort)
            return
        schedule = self._schedule
        opening = nearest_rivals(search, round(schedule.rivals * self._breadth), self._broadened(schedule.opening))
        rivals: Walks = opening
        for rates, shortlist in zip(schedule.rounds, schedule.after_rounds, strict=True):
            rivals = walk(search, rivals, self._paced(rates), to_rival=True)
            rivals = self._broadened(shortlist).of(rivals, expected_distance(rivals))
        leading = best_of(search, rivals)
        best = self._restart(search, leading)
        # The rivals go on unless a restart has overtaken them.
        expected = expected_distance(rivals)
        ahead = (expected <= 1.05 * best.cost[rivals.slot])[:, 0]
        rivals = self._last_round(search, rivals[ahead & search.policy.matters(expected, schedule.tightening)])
        overtaken, unhopped = (best.cost < leading.cost)[:, 0], best_of(search, best, rivals)
        hopped = self._hop(search, unhopped, (best.cost < (1 - schedule.restart_gain) * leading.cost)[:, 0])
        better_basin = hopped.cost < unhopped.cost
        best.x = best.best = torch.where(better_basin, hopped.x, best.x)
        best.cost = torch.where(better_basin, hopped.cost, best.cost)
        loose = (overtaken | better_basin[:, 0]) & search.policy.matters(best.cost, schedule.tightening)
        walked = walk(search, best[loose], self._paced(schedule.after_restart))
        settle(search, self._while_improving(search, best, best_of(search, best, rivals, walked)), self.effort)
        walk_routes(search, self.effort)
        fool_the_rest(search)
        # A success at three times the linearised distance is suspect too, where that distance means something.
        misleading = self._far(search, search.best, search.samples.clean) | (3 * search.margin_error > search.clean_gap)
        opening = opening[~misleading[opening.slot]]
        opening.x = opening.clean.lerp(opening.x, 2)
        cross_ridges(search, opening, rivals, walked)

    def _paced(self, rates: Annealing) -> Annealing:
        return rates.times(self.effort * self._schedule.pace)

    @property
    def _breadth(self) -> float:
        return max(1.0, self.effort) * self._schedule.breadth

    def _broadened(self, shortlist: Shortlist) -> Shortlist:
        return Shortlist(round(shortlist.most * self._breadth**0.5), 1 + (shortlist.within - 1) * self._breadth)

    def _last_round(self, search: Search, rivals: Walks) -> Walks:
        imprecise = (self._schedule.precise_below * search.margin_error > search.clean_gap)[rivals.slot]
        close, rates = rivals[imprecise], self._paced(self._schedule.last_round)
        close.cost = close.full(torch.inf)  # their successes so far may be false
        clear = walk(search, rivals[~imprecise], rates, to_rival=True)
        return Walks.join([clear, walk(search, close, rates.times(0.75), to_rival=True, exact=True)])

    def _restart(self, search: Search, best: Trajectories) -> Trajectories:
        """Independent searches for the samples that ended far away, for as long as each one gains on the last."""
        schedule = self._schedule
        hard = self._far(search, best.x, best.clean)
        steps = max(2, round(schedule.restart_steps * self.effort * schedule.pace))
        for stream in range(round(schedule.restarts * max(1.0, self.effort) ** 0.5)):
            if not hard.any():
                break
            before = best.cost
            best = best_of(search, best, start_afresh(search, best[hard], steps, stream))
            hard &= ((best.cost < (1 - schedule.restart_gain / self.effort) * before) | best.cost.isinf())[:, 0]
        return best

    def _hop(self, search: Search, best: Trajectories, rugged: Tensor) -> Trajectories:
        brief, long = (round(hops * self.effort) for hops in self._schedule.patience)
        patience = torch.where(rugged, long, brief) * self._far(search, best.x, best.clean)
        return hop_basins(search, best, patience, long, round(self._schedule.hops * self.effort))

    def _while_improving(self, search: Search, before: Trajectories, best: Trajectories) -> Trajectories:
        """More steps for the samples whose last walk still gained much."""
        first_gain, later_gain = self._schedule.unfinished_gains
        improving = (best.cost < (1 - first_gain / self.effort) * before.cost)[:, 0]
        for extra in range(self._schedule.extra_walks):
            if not improving.any():
                break
            if extra == 1:
                search.note("Some samples were still improving at the end, so they were given more steps.")
            before = best
            best = best_of(search, best, walk(search, best[improving], self._paced(self._schedule.extra_walk)))
            improving &= (best.cost < (1 - later_gain) * before.cost)[:, 0]
        return best

    def _far(self, search: Search, x: Tensor, clean: Tensor) -> Tensor:
        return largest(x - clean)[:, 0] > self._schedule.far * search.space.domain.span
