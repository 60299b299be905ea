"""The attack of Szegedy et al. (2013)."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from flashover.attacks.base import MinimisingAttack
from flashover.attacks.searches import adam, lbfgs
from flashover.attacks.searches.minimise import conclude
from flashover.attacks.searches.penalty import Penalised, abort_if_stalled, bisect_weight, squash, unsquash
from flashover.engine.search import Search
from flashover.threats import Domain
from flashover.threats.vectors import TINY, length


class _Penalised(Penalised, lbfgs.LBFGSRows):
    pass


@dataclass(frozen=True)
class Szegedy(MinimisingAttack):
    """Minimises c · ‖x' − x‖₂ + CE(x', target), or c · ‖x' − x‖₂ − CE(x', label), and keeps the smallest success.

    Args:
        c: A fixed weight for the norm. By default each sample's is searched for, starting from 10.
        optimizer: Adam, or the paper's L-BFGS.
        box: How x' stays within bounds: projection after each step, a clamp in the forward pass, or a sigmoid.
        search_steps: How many values of c to try.
        steps: The most steps for each.
        rate: Adam's learning rate; by default 2% of the inputs' range, or 0.1 behind the sigmoid.
        finish: Ends with a few steps along the decision boundary; by default only when c is searched for.
    """

    c: float | None = None
    optimizer: Literal["adam", "lbfgs"] = "adam"
    box: Literal["projection", "clamp", "sigmoid"] = "projection"
    search_steps: int = 5
    steps: int = 100
    rate: float | None = None
    finish: bool | None = None

    positive = ("c", "search_steps", "steps", "rate")

    @property
    def departures(self) -> tuple[str, ...]:
        walks = self.c is None if self.finish is None else self.finish
        found = {"uses Adam in place of L-BFGS": self.optimizer == "adam", "ends with a walk along the boundary": walks}
        return tuple(departure for departure, holds in found.items() if holds)

    def search(self, search: Search) -> None:
        domain, goal = search.space.domain, search.goal
        targeted = goal != self.untargeted_goal
        rate = self.rate or (0.1 if self.box == "sigmoid" else 0.02 * domain.span)
        keep = domain.clip if self.box == "projection" else lambda w: w

        def step(r: _Penalised) -> None:
            def model_loss(logits: Tensor) -> Tensor:
                # The cross-entropy, in a form that keeps its tiny gradient on a confident model.
                odds = goal.loss(logits, r.anchor)
                return F.softplus(-odds) if targeted else -F.softplus(odds)

            r.x, slope = self._inside_box(domain, r.w)
            loss, gradient = search.gradient(r, r.x, model_loss)
            r.highest_margin = torch.maximum(r.highest_margin, r.margin)
            delta, c = r.x - r.clean, 1 / r.weight
            distance = length(delta)
            loss, gradient = loss + c * distance, gradient.addcmul(c / distance.clamp_min(TINY), delta) * slope
            if self.optimizer == "lbfgs":
                r.w = lbfgs.advance(r, r.w, loss, gradient, keep)
            else:
                r.w = keep(adam.descend(r, r.w, gradient, rate))
            if self.c is None:
                abort_if_stalled(r, loss, self.steps)
            if not targeted:
                # −CE has no floor, so past the boundary the distance only grows.
                r.done = r.done | (r.margin > r.needed + r.scale)

        def minimise(rows: _Penalised) -> _Penalised:
            rows.w = unsquash(domain, rows.clean, 1e-3) if self.box == "sigmoid" else rows.clean
            if self.optimizer == "lbfgs":
                lbfgs.reset(rows, rows.w)
            else:
                adam.reset(rows)
            # A line search compares losses, which reduced precision blurs.
            return search.replay(step, rows, self.steps, exact=self.optimizer == "lbfgs")

        rounds = self.search_steps if self.c is None else 1
        finish = self.c is None if self.finish is None else self.finish
        rows = bisect_weight(_Penalised.of(search.rows()), minimise, 1 / (self.c or 10), rounds, refined=finish)
        conclude(search, rows, refine=finish)

    def _inside_box(self, domain: Domain, w: Tensor) -> tuple[Tensor, Tensor | float]:
        """The input for `w`, and its derivative."""
        if self.box == "sigmoid":
            return squash(domain, w)
        x = domain.clip(w)
        return x, (x == w) if self.box == "clamp" else 1.0
