"""The fast gradient sign method (Goodfellow et al. 2015) and projected gradient descent (Madry et al. 2018)."""

from dataclasses import dataclass
from typing import Literal

from flashover.attacks.base import BudgetAttack
from flashover.attacks.searches.annealing import Annealing
from flashover.attacks.searches.ascent import ascend, goal_loss, start_at_random
from flashover.engine.rows import Trajectories
from flashover.engine.search import Search
from flashover.settings import Size
from flashover.threats import Norm

# In shares of the budget: enough to cross it and come to rest.
_LONGER_STEPS = Annealing(20, 0.5, 0.02)


@dataclass(frozen=True)
class FGSM(BudgetAttack):
    """The fast gradient sign method (Goodfellow et al. 2015): one step of size `eps` on the cross-entropy."""

    ranks_classes = False

    def search(self, search: Search) -> None:
        rows = ascend(search, search.rows(), goal_loss(search), 1, lambda _: self.eps, exact=True)
        search.submit(rows, rows.x)


@dataclass(frozen=True)
class PGD(BudgetAttack):
    """Projected gradient descent (Madry et al. 2018) on the cross-entropy. A sample stops at its first success.

    Args:
        steps: The most steps in each restart.
        step_size: By default 2.5 · eps / steps.
        restarts: How many runs to make, each from a new starting point.
        random_start: Starts from a random point within the budget. Every restart but the first always does.
    """

    norm: Literal["linf", "l2", "l1"] | Norm = "linf"  # type: ignore[assignment]
    steps: int = 40
    step_size: Size | None = None
    restarts: int = 1
    random_start: bool = True

    positive = ("steps", "step_size", "restarts")
    ranks_classes = False

    def search(self, search: Search) -> None:
        step_size = self.step_size or 2.5 * self.eps / self.steps
        for restart in range(self.restarts):
            rows = search.rows(stream=restart)
            if self.random_start or restart:
                rows = start_at_random(search, rows)
            rows = ascend(search, rows, goal_loss(search), self.steps, lambda _: step_size)
            self._go_on_if_too_short(search, rows)
            if self.restarts == 1:
                search.submit(rows, rows.x)
            else:
                search.try_last(rows)

    def _go_on_if_too_short(self, search: Search, rows: Trajectories) -> None:
        """Steps too few or too short to cross the budget would make the model look robust."""
        too_short = search.policy.is_judged and (self.step_size or self.eps) * self.steps < self.eps
        if too_short and len(rows := search.unsolved(rows)):
            search.note("PGD's steps could not reach the edge of the budget, so it was given more and longer ones.")
            ascend(search, rows, goal_loss(search), _LONGER_STEPS.steps, lambda n: self.eps * _LONGER_STEPS.cosine(n))
