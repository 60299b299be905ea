"""The L2 attack of Carlini and Wagner (2017)."""

from dataclasses import dataclass

import torch

from flashover.attacks.base import MinimisingAttack
from flashover.attacks.searches import adam
from flashover.attacks.searches.minimise import conclude
from flashover.attacks.searches.penalty import Penalised, abort_if_stalled, bisect_weight, squash, unsquash
from flashover.engine.search import Search
from flashover.errors import require
from flashover.threats.vectors import length


@dataclass(frozen=True)
class CarliniWagnerL2(MinimisingAttack):
    """Minimises ‖x' − x‖₂² + c · max(κ − margin(x'), 0) over x' = mid + half · tanh(w), with a c for each sample.

    It differs from the paper in two ways. The search for each c starts where the last one ended, and not at the clean
    input. And by default it finishes with a few of `MinimumNorm`'s steps along the decision boundary, which mostly
    decide the distance. To report the method of Carlini and Wagner (2017), give `finish=False`.

    Args:
        search_steps: How many values of c to try.
        steps: The most Adam steps for each.
        initial_const: The first c.
        confidence: κ, the margin in logits that an example needs.
        rate: Adam's learning rate.
        abort_early: Ends a sample's steps once its loss stops falling.
        finish: Takes those finishing steps, which shrink the examples and search again where there is none.
    """

    search_steps: int = 5
    steps: int = 500
    initial_const: float = 1e-3
    confidence: float = 0.0
    rate: float = 0.01
    abort_early: bool = True
    finish: bool = True

    positive = ("search_steps", "steps", "initial_const", "rate")

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.confidence >= 0, f"confidence must be zero or more, not {self.confidence}.")

    @property
    def extra_margin(self) -> float:
        return self.confidence

    @property
    def departures(self) -> tuple[str, ...]:
        walk = ("ends with a walk along the decision boundary, which tightens the distances",) if self.finish else ()
        return ("starts each value of c from where the last one ended", *walk)

    def search(self, search: Search) -> None:
        # With a walk to follow, a round need only show what its c can do.
        checks = max(10, self.steps // 25) if self.finish else 10

        def step(r: Penalised) -> None:
            # tanh(w) = 2 · sigmoid(2w) − 1, and the sigmoid is quicker, so `w` here is twice the paper's.
            r.x, slope = squash(search.space.domain, r.w)
            margin, gradient = search.gradient(r, r.x, lambda logits: search.goal.margin(logits, r.anchor))
            delta, lacking = r.x - r.clean, (r.needed - margin).clamp_min(0)
            r.highest_margin = torch.maximum(r.highest_margin, margin)
            if self.abort_early:
                abort_if_stalled(r, length(delta) ** 2 + r.weight * lacking, self.steps, checks)
            half_gradient = delta.addcmul_(r.weight * (lacking > 0), gradient, value=-0.5).mul_(slope)
            r.w = adam.descend(r, r.w, half_gradient, 2 * self.rate)

        def minimise(rows: Penalised) -> Penalised:
            # `w` carries over from one c to the next: pixels at a bound need hundreds of steps to leave it.
            adam.reset(rows)
            return search.replay(step, rows, self.steps)

        rows = Penalised.of(search.rows())
        rows.w = unsquash(search.space.domain, rows.clean, 5e-7)
        rows = bisect_weight(rows, minimise, self.initial_const, self.search_steps, refined=self.finish)
        conclude(search, rows, refine=self.finish)
