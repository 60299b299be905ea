"""The strongest check within a budget, with nothing to tune."""

from dataclasses import dataclass

import torch
from torch import Tensor

from flashover.attacks.base import BudgetAttack
from flashover.attacks.searches.annealing import cosine
from flashover.attacks.searches.ascent import RowLoss, ascend, cross_entropy, rival_margin, start_at_random
from flashover.attacks.searches.squares import square_search
from flashover.engine.ranking import lowest_of_each, rank_within
from flashover.engine.rows import Rows
from flashover.engine.search import Search
from flashover.threats import norms

_MOST_RESTARTS = 16
_SQUARE_STAGES = (60, 240, 1000, 3700)


@dataclass(frozen=True)
class Audit(BudgetAttack):
    """The worst case for each sample over a cascade of searches.

    A sample's gap is the margin that its best example still lacks. Broken samples leave at once, and each later
    search goes only to the samples whose gap it could plausibly close, judging by what earlier ones gained.
    """

    def search(self, search: Search) -> None:
        clean_gap = search.clean_gap
        self._climb(search, search.rows(), cross_entropy(search), 10)
        self._climb(search, start_at_random(search, search.rows(stream=1)), cross_entropy(search), 20, first=2)
        leading_rivals = self._race_rivals(search)
        self._restart(search, leading_rivals, clean_gap)
        self._polish(search, clean_gap)
        before = search.solved
        self._search_without_gradients(search, clean_gap)
        if (search.solved & ~before).any():
            search.note("Gradient-free search broke samples that gradients could not; those are counted as broken.")

    def _climb(
        self,
        search: Search,
        rows: Rows,
        loss: RowLoss,
        steps: int,
        first: float = 1,
        momentum: float = 0,
        exact: bool = False,
    ) -> Rows:
        rows = rows[~search.solved[rows.slot]]
        rows.score = rows.full(torch.inf)

        def step_size(age: Tensor) -> Tensor:
            return self.eps * cosine(age, steps, first, first / 50)

        return ascend(search, rows, loss, steps, step_size, momentum=momentum, exact=exact)

    def _race_rivals(self, search: Search) -> Rows:
        """A short climb toward each likely class, and a longer one for the two that came closest."""
        rows = self._climb(search, start_at_random(search, search.rivals(9, stream=2)), rival_margin(search), 8)
        rows = self._climb(search, rows[rank_within(rows.slot, -rows.peak) < 3], rival_margin(search), 15)
        return rows[rank_within(rows.slot, -rows.peak) < 2]

    def _restart(self, search: Search, rivals: Rows, clean_gap: Tensor) -> None:
        """Restarts a sample for as long as its restarts disagree by enough to hide a success."""
        worst = torch.zeros_like(clean_gap)
        hopeful = _gap(search) < 0.5 * clean_gap + search.blur
        for restart in range(_MOST_RESTARTS):
            rows, loss = search.rows(hopeful, stream=10 + restart), cross_entropy(search)
            if restart % 2:
                aimed = rivals[(rank_within(rivals.slot, -rivals.peak) <= (restart % 4 == 3)) & hopeful[rivals.slot]]
                aimed = aimed[lowest_of_each(aimed.slot, aimed.peak)]
                rows, loss = search.rows(aimed.slot, stream=10 + restart), rival_margin(search)
                rows.rival = aimed.rival
            steps, momentum = (50, 100)[restart >= 6], (0, 0.3, 0.3, 0.6)[restart // 2 % 4]
            rows = self._climb(search, start_at_random(search, rows), loss, steps, momentum=momentum)
            if restart % 2 == 0:
                worst[rows.slot] = torch.maximum(worst[rows.slot], rows.score[:, 0])
            else:
                disagreement = worst - _gap(search)
                floor = 0.2 * clean_gap / restart**2
                hopeful &= _gap(search) < torch.maximum(8 / (restart + 3) * disagreement, floor)

    def _polish(self, search: Search, clean_gap: Tensor) -> None:
        """Small steps in full precision from the best point of each sample that is all but broken."""
        rows = search.rows(_gap(search) < 0.05 * clean_gap + 2 * search.blur)
        rows.x = search.best[rows.slot]
        self._climb(search, rows, lambda logits, r: search.goal.margin(logits, r.anchor), 60, 0.3, 0.3, exact=True)

    def _search_without_gradients(self, search: Search, clean_gap: Tensor) -> None:
        """A little for every sample, and more while it gains fast enough to close the gap."""
        by_gradients = _gap(search).clone()
        rows, before = search.rows(stream=3), clean_gap
        for stage, steps in enumerate(_SQUARE_STAGES):
            rows = square_search(search, rows, steps, 0.3 / 3**stage, resume=stage > 0)
            gap, gain = rows.score[:, 0], before[rows.slot] - rows.score[:, 0]
            # A flat response may be a plateau, so no progress at all is no reason to stop.
            overtaken = gap <= by_gradients[rows.slot]
            flat = overtaken & (gap > 0.9 * clean_gap[rows.slot]) & (stage < 2)
            going_on = flat | (gap < torch.where(overtaken, 3.0, 1.0) * gain)
            before = before.index_put((rows.slot,), gap)
            rows = rows[going_on & ~search.solved[rows.slot]]
        # Gradients can lead most of the way and then mislead.
        for steps, share in ((300, 0.15), (1500, 0.05)):
            rows = search.rows(~search.solved & (_gap(search) < share * clean_gap), stream=steps)
            delta = search.best[rows.slot] - rows.clean
            rows.pattern = (delta / self.eps).clamp(-1, 1) if self.norm == "linf" else norms.unit(delta, "l2")
            square_search(search, rows, steps, 0.02, resume=True)


def _gap(search: Search) -> Tensor:
    return search.score[:, 0]
