"""Pushing a class out of a classifier's first few answers, or into them."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from flashover.errors import require
from flashover.goals.classification import others
from flashover.goals.goal import Goal
from flashover.goals.quorum import Quorum


@dataclass(frozen=True)
class TopK(Quorum):
    """Fooled when the label is not among the `k` likeliest classes or, if `targeted`, when the target is.

    Args:
        k: How many of the model's first answers count.
        targeted: Takes the labels as targets. Passing `targets` to an attack sets this.
    """

    k: int = 5
    targeted: bool = False

    positive = ("k",)

    def anchors(self, given: Tensor | None, scores: Tensor, what: str) -> Tensor:
        require(self.k < scores.shape[1], f"TopK({self.k}) needs logits for more classes than {scores.shape[1]}.")
        return super().anchors(given, scores, what)

    def aimed(self) -> Goal:
        return replace(self, targeted=True)

    def conditions(self, scores: Tensor, anchor: Tensor) -> tuple[Tensor, Tensor]:
        own = scores.gather(1, anchor)
        if self.targeted:
            passed = others((own - scores).clamp_max(1e30), anchor)
            return passed, torch.full_like(anchor, scores.shape[1] - self.k)
        return others(scores, anchor) - own, torch.full_like(anchor, self.k)
