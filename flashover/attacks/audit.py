"""The strongest check within a budget, with nothing to tune."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from flashover.attacks.base import BudgetAttack
from flashover.attacks.minimum_norm import MinimumNorm
from flashover.attacks.searches.annealing import Annealing
from flashover.attacks.searches.ascent import (
    Ascents,
    Noise,
    ascend,
    goal_loss,
    goal_margin,
    rival_margin,
    start_at_random,
)
from flashover.attacks.searches.multipliers import weigh_conditions
from flashover.attacks.searches.sparse import search_sparsely
from flashover.attacks.searches.squares import square_search
from flashover.attacks.searches.verdicts import SHAPES, audit_by_verdicts, search_by_verdicts
from flashover.engine.policies import RowLoss, Smallest
from flashover.engine.ranking import lowest_of_each, rank_within
from flashover.engine.rows import Trajectories
from flashover.engine.search import Search
from flashover.goals.classification import are_classes
from flashover.goals.quorum import Quorum
from flashover.threats import L0, L1, L2, Norm


class Ascent(NamedTuple):
    """PGD whose step falls from `first_step` budgets to a fiftieth of that."""

    steps: int
    first_step: float = 1.0
    momentum: float = 0.0
    noise: Noise | None = None


@dataclass(frozen=True)
class AuditSchedule:
    """A sample's gap is the margin that its best example still lacks. Shares are of the clean input's gap."""

    # Most samples that can be broken fall to a few steps on the cross-entropy, from the input or a random start.
    opening: tuple[Ascent, Ascent] = Ascent(10), Ascent(20, first_step=2)
    # The rest mostly need another class. Each round keeps the rivals that came closest.
    rivals: int = 9
    rival_rounds: tuple[tuple[Ascent, int], ...] = (Ascent(8), 3), (Ascent(15), 2)
    # Restarts go to samples that have closed half of their gap, and vary so that no one setting's flaw is shared.
    restart_below: float = 0.5
    restarts: tuple[Ascent, ...] = tuple(
        Ascent(50 if n < 6 else 100, 1, (0, 0.3, 0.3, 0.6)[n // 2 % 4]) for n in range(10)
    )
    # They go on while the gap is within a few times their disagreement, or a share; both fall with each restart.
    disagreements: float = 16
    restart_floor: float = 0.2
    # Restarts end at local maxima. Noise gets past those from the best point: for thresholding models when it is loud
    # and inside the budget, for smooth ones when it is outside, and for rugged ones when it is faint. Each kind is for
    # gaps below a share, and is repeated while that many more gains like its last would close the gap.
    smoothings: tuple[tuple[float, Ascent], ...] = (
        (0.5, Ascent(40, 0.5, 0.5, Noise(1.7, inside=True))),
        (0.1, Ascent(50, 0.5, 0.6, Noise(1.3, inside=False))),
        (0.3, Ascent(50, 0.25, 0.6, Noise(0.08, inside=False))),
    )
    smoothing_rounds: int = 6
    further_gains: float = 12
    # Near misses get small steps in full precision.
    polish_below: float = 0.05
    polish: Ascent = Ascent(60, first_step=0.3, momentum=0.3)
    # The smallest examples that MinimumNorm finds are brought into the budget, if they are at most this far outside.
    minimising_effort: Mapping[type[Norm], float] = field(default_factory=lambda: {L2: 1.0, L1: 1.0})
    shrink_from: float = 1.1
    shrunk: Ascent = Ascent(30, first_step=0.2, momentum=0.3)
    # Square, in stages of ever smaller squares, goes on while it gains fast enough to close the gap: at a pace that
    # falls while it lags the gradients, or at three times its own once it has overtaken them. A flat start may be a
    # plateau, and gets two stages.
    square_stages: tuple[tuple[int, float], ...] = (60, 0.3), (240, 0.1), (1000, 0.3 / 9), (3700, 0.3 / 27)
    lagging_paces: tuple[float, ...] = (1, 0.5, 0.1, 0)
    overtaking_pace: float = 3
    flat_above: float = 0.9
    # Gradients can lead most of the way and then mislead. So gaps below a share get small squares from their best
    # point, in runs that go on as the smoothings do.
    square_polish_below: float = 0.3
    square_polish: tuple[int, ...] = 100, 200, 400, 800, 1600
    polishing_square: float = 0.03
    # A black box's scores may be flat or may lie, but its verdicts cannot.
    verdict_queries: int = 3000


_SCHEDULE = AuditSchedule()


@dataclass(frozen=True)
class Audit(BudgetAttack):
    """The worst case for each sample over a cascade of searches.

    Broken samples leave at once. Each later search goes only to the samples that it could plausibly break, judging by
    what earlier ones gained.
    """

    norm: Literal["linf", "l2", "l1", "l0", "l0-values"] | Norm = "linf"  # type: ignore[assignment]

    takes_counts = takes_classes = True

    def search(self, search: Search) -> None:
        if are_classes(search.samples.clean_logits):
            audit_by_verdicts(search)
            return
        if isinstance(search.space.norm, L0):
            search_sparsely(search)
            return
        clean_gap, (from_input, from_noise) = search.clean_gap, _SCHEDULE.opening
        self._ascend(search, search.rows(), goal_loss(search), from_input)
        self._ascend(search, start_at_random(search, search.rows(stream=1)), goal_loss(search), from_noise)
        if isinstance(search.goal, Quorum):
            weigh_conditions(search, search.rows())
        self._restart(search, self._leading_rivals(search), clean_gap)
        self._smooth(search, clean_gap)
        near = search.rows(_gap(search) < _SCHEDULE.polish_below * clean_gap + 2 * search.margin_error)
        near.x = search.best[near.slot]
        self._ascend(search, near, goal_margin(search), _SCHEDULE.polish, exact=True)
        self._from_outside(search)
        if "gradient_free" in search.model.without:
            return
        before = search.solved
        self._search_without_gradients(search, clean_gap)
        if not search.model.trusted and type(search.space.norm.plain) in SHAPES:
            search_by_verdicts(search, search.rows(stream=4), _SCHEDULE.verdict_queries)
        if (search.solved & ~before).any():
            search.note("Gradient-free search broke samples that gradients could not; those are counted as broken.")

    def _ascend(self, search: Search, rows: Trajectories, loss: RowLoss, plan: Ascent, exact: bool = False) -> Ascents:
        rows, sizes = search.unsolved(rows), Annealing(plan.steps, plan.first_step, plan.first_step / 50)
        rows.cost = rows.full(torch.inf)
        return ascend(
            search,
            rows,
            loss,
            plan.steps,
            lambda age: self.eps * sizes.cosine(age),
            momentum=plan.momentum,
            noise=plan.noise,
            exact=exact,
        )

    def _leading_rivals(self, search: Search) -> Ascents:
        rows = Ascents.of(start_at_random(search, search.rivals(_SCHEDULE.rivals, stream=2)))
        for plan, kept in _SCHEDULE.rival_rounds:
            rows = self._ascend(search, rows, rival_margin(search), plan)
            rows = rows[rank_within(rows.slot, -rows.highest_loss) < kept]
        return rows

    def _restart(self, search: Search, rivals: Ascents, clean_gap: Tensor) -> None:
        """On the cross-entropy and toward a leading rival in turn, while they disagree by enough to hide a success."""
        worst = torch.zeros_like(clean_gap)
        hopeful = _gap(search) < _SCHEDULE.restart_below * clean_gap + search.margin_error
        for number, plan in enumerate(_SCHEDULE.restarts):
            if number % 2 == 0:
                rows = start_at_random(search, search.rows(hopeful, stream=10 + number))
                rows = self._ascend(search, rows, goal_loss(search), plan)
                worst[rows.slot] = torch.maximum(worst[rows.slot], rows.cost[:, 0])
                continue
            aimed = rivals[(rank_within(rivals.slot, -rivals.highest_loss) <= (number % 4 == 3)) & hopeful[rivals.slot]]
            aimed = aimed[lowest_of_each(aimed.slot, aimed.highest_loss)]
            rows = start_at_random(search, search.rows(aimed.slot, stream=10 + number))
            rows.rival = aimed.rival
            self._ascend(search, rows, rival_margin(search), plan)
            by_disagreement = _SCHEDULE.disagreements / (number + 1) * (worst - _gap(search))
            hopeful &= _gap(search) < by_disagreement.maximum(_SCHEDULE.restart_floor * clean_gap / number**2)
            if not (hopeful & ~search.solved).any():
                return

    def _smooth(self, search: Search, clean_gap: Tensor) -> None:
        hopeful = [search.everyone for _ in _SCHEDULE.smoothings]
        for number, (kind, (share, plan)) in product(
            range(_SCHEDULE.smoothing_rounds), enumerate(_SCHEDULE.smoothings)
        ):
            before = _gap(search).clone()
            rows = search.rows(hopeful[kind] & (before < share * clean_gap), stream=100 + 10 * number + kind)
            rows.x = search.best[rows.slot]
            self._ascend(search, rows, goal_margin(search), plan)
            hopeful[kind] = _gap(search) < _SCHEDULE.further_gains * (before - _gap(search))

    def _from_outside(self, search: Search) -> None:
        """Some examples are found only by shrinking a larger one, so the survivors meet MinimumNorm."""
        effort, rows = _SCHEDULE.minimising_effort.get(type(search.space.norm)), search.rows()
        if effort is None or not len(rows) or not search.policy.is_judged:
            return
        samples = search.samples[rows.slot]
        policy = Smallest(samples, replace(search.space, eps=None), question=self.eps)
        MinimumNorm(search.space.norm, effort).by_gradients(
            inner := Search(search.model, samples, search.shape, search.goal, policy)
        )
        search.calls.index_add_(0, rows.slot, inner.calls)
        rows.x = search.space.project(inner.best, rows.clean)
        self._ascend(
            search,
            rows[inner.cost[:, 0] < _SCHEDULE.shrink_from * self.eps],
            goal_margin(search),
            _SCHEDULE.shrunk,
            exact=True,
        )

    def _search_without_gradients(self, search: Search, clean_gap: Tensor) -> None:
        by_gradients = _gap(search).clone()
        rows, pattern, before = search.rows(stream=3), None, clean_gap
        for stage, (steps, first_share) in enumerate(_SCHEDULE.square_stages):
            ended = square_search(search, rows, steps, first_share, shaped_like=pattern)
            gap, gain = ended.cost[:, 0], before[ended.slot] - ended.cost[:, 0]
            overtaken = gap <= by_gradients[ended.slot]
            flat = overtaken & (gap > _SCHEDULE.flat_above * clean_gap[ended.slot]) & (stage < 2)
            before = before.index_put((ended.slot,), gap)
            pace = torch.where(overtaken, _SCHEDULE.overtaking_pace, _SCHEDULE.lagging_paces[stage])
            rows = ended = search.unsolved(ended[flat | (gap < pace * gain)])
            pattern = ended.pattern
        hopeful = _gap(search) < _SCHEDULE.square_polish_below * clean_gap
        for steps in _SCHEDULE.square_polish:
            rows, before = search.rows(hopeful & ~search.solved, stream=steps), _gap(search).clone()
            pattern = (search.best[rows.slot] - rows.clean) / self.eps
            square_search(search, rows, steps, _SCHEDULE.polishing_square, shaped_like=pattern)
            hopeful = _gap(search) < _SCHEDULE.further_gains * (before - _gap(search))


def _gap(search: Search) -> Tensor:
    return search.cost[:, 0]
