"""The smallest perturbation, with nothing to tune."""

from dataclasses import dataclass

import torch
from torch import Tensor

from flashover.attacks.base import MinimisingAttack
from flashover.attacks.searches.boundary import walk
from flashover.attacks.searches.gradient_free import search_without_gradients
from flashover.attacks.searches.minimise import (
    best_of,
    cross_ridges,
    fool_the_rest,
    nearest_rivals,
    promise,
    settle,
    start_afresh,
)
from flashover.engine.ranking import leaders
from flashover.engine.rows import Rows
from flashover.engine.search import Search
from flashover.threats import norms
from flashover.threats.norms import Norm
from flashover.threats.space import Space

# Sparse and sign steps converge more slowly than L2 ones.
_PACE: dict[Norm, float] = {"l2": 1.0, "linf": 1.4, "l1": 1.8}
# Once a pixel has moved this share of its range, the model's shape near the clean input says little about the optimum.
_FAR = 0.25


@dataclass(frozen=True)
class MinimumNorm(MinimisingAttack):
    """Finds each sample's smallest perturbation, so that one run gives the accuracy at every budget.

    It races the nearest wrong classes along the decision boundary. Samples that end far from their input, or that are
    still improving, get further searches of other kinds.

    Args:
        norm: How a perturbation is measured.
        effort: Scales the number of steps and restarts: more gives tighter distances.
    """

    norm: Norm = "l2"
    effort: float = 1.0

    positive = ("effort",)

    @property
    def space(self) -> Space:
        return Space(self.norm, None, self.bounds, self.levels)

    def search(self, search: Search) -> None:
        opening = nearest_rivals(search, round(20 * self._width), round(4 * self._width**0.5), 1 + 0.6 * self._width)
        racers = self._race(search, opening)
        raced = best_of(search, racers)
        best = self._explore(search, raced)
        # The race goes on unless another search has overtaken it.
        racers = racers[(promise(racers) < 1.05 * best.score[racers.slot])[:, 0] | best.score[racers.slot, 0].isinf()]
        overtaken = (best.score < raced.score)[:, 0]
        raced_on = self._finish_race(search, racers)
        walked = walk(search, best[overtaken], self._steps(15), (0.6, 0.01))
        settle(search, self._while_improving(search, best, best_of(search, best, raced_on, walked)), self.effort)
        fool_the_rest(search)
        # A success at three times the linearised distance is suspect too, where that distance means something.
        misleading = _far(search, search.best, search.samples.clean) | (3 * search.blur > search.clean_gap)
        opening = opening[~misleading[opening.slot]]
        opening.x = opening.clean.lerp(opening.x, 2)
        cross_ridges(search, opening, raced_on, walked)
        search_without_gradients(search, ~search.solved & ~search.blind, "Gradients could not fool some samples")

    def _steps(self, steps: int) -> int:
        return max(2, round(steps * self.effort * _PACE[self.norm]))

    @property
    def _width(self) -> float:
        """Scales the rivals. The linearised distance ranks them least well in L1, where it rests on one pixel."""
        return max(1.0, self.effort) * (2 if self.norm == "l1" else 1)

    def _race(self, search: Search, rows: Rows) -> Rows:
        wider = self._width
        rows = walk(search, rows, self._steps(5), (1, 0.7), to_rival=True)
        rows = leaders(rows, promise(rows), round(2 * wider**0.5), 1 + 0.15 * wider)
        rows = walk(search, rows, self._steps(5), (0.7, 0.4), to_rival=True)
        return leaders(rows, promise(rows), 2, 1 + 0.03 * wider)

    def _finish_race(self, search: Search, racers: Rows) -> Rows:
        """In full precision, and so in fewer steps, where reduced precision would blur the distance by 3% or more."""
        steps = 30 if self.norm == "l1" else 18
        blurred = (30 * search.blur > search.clean_gap)[racers.slot]
        close = racers[blurred]
        close.score = close.full(torch.inf)  # their successes so far may be false
        turns = (racers[~blurred], steps, False), (close, 3 * steps // 4, True)
        return Rows.join([walk(search, r, self._steps(n), (0.6, 0.01), to_rival=True, exact=e) for r, n, e in turns])

    def _explore(self, search: Search, best: Rows) -> Rows:
        """Independent searches for the samples that ended far away, for as long as each one gains on the last."""
        hard = _far(search, best.x, best.clean) | best.score[:, 0].isinf()
        for stream in range(round((3 if self.norm == "l1" else 2) * max(1.0, self.effort) ** 0.5)):
            if not hard.any():
                break
            before = best.score
            best = best_of(search, best, start_afresh(search, best[hard], self._steps(35), stream))
            hard &= ((best.score < (1 - 0.05 / self.effort) * before) | best.score.isinf())[:, 0]
        return best

    def _while_improving(self, search: Search, before: Rows, best: Rows) -> Rows:
        """More steps for the samples whose last walk still gained much."""
        improving = (best.score < (1 - 0.08 / self.effort) * before.score)[:, 0]
        for extra in range(4):
            if not improving.any():
                break
            if extra == 1:
                search.note("Some samples were still improving at the end, so they were given more steps.")
            before = best
            best = best_of(search, best, walk(search, best[improving], self._steps(15), (0.3, 0.01)))
            improving &= (best.score < 0.98 * before.score)[:, 0]
        return best


def _far(search: Search, x: Tensor, clean: Tensor) -> Tensor:
    return norms.size(x - clean, "linf")[:, 0] > _FAR * search.space.width
