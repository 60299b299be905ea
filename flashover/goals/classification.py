"""Making a classifier name a wrong class."""

from dataclasses import dataclass

import torch
from torch import Tensor

from flashover.goals.goal import Goal


def others(logits: Tensor, anchor: Tensor) -> Tensor:
    return logits.scatter(1, anchor, -torch.inf)


@dataclass(frozen=True)
class Classification(Goal):
    """Leave the anchor's class or, if `targeted`, reach it. This is every attack's goal by default."""

    targeted: bool = False

    def margin(self, scores: Tensor, anchor: Tensor) -> Tensor:
        return self._signed(others(scores, anchor).max(1, keepdim=True).values - scores.gather(1, anchor))

    def aimed(self) -> Goal:
        return type(self)(targeted=True)

    def met(self, scores: Tensor, anchor: Tensor, lead: Tensor | None = None) -> Tensor:
        # A clean tie goes to the class that the model names.
        if lead is None:
            return (self.predict(scores)[:, None] == anchor) == self.targeted
        return super().met(scores, anchor, lead)

    def loss(self, scores: Tensor, anchor: Tensor) -> Tensor:
        """The log-odds, whose gradient has the direction of the cross-entropy's and never saturates."""
        return self._signed(others(scores, anchor).logsumexp(1, keepdim=True) - scores.gather(1, anchor))

    def rivals(self, scores: Tensor, anchor: Tensor, count: int) -> Tensor:
        return others(scores, anchor).topk(1 if self.targeted else min(count, scores.shape[1] - 1)).indices

    def toward(self, scores: Tensor, anchor: Tensor, rival: Tensor) -> Tensor:
        return self.margin(scores, anchor) if self.targeted else scores.gather(1, rival) - scores.gather(1, anchor)

    def _signed(self, lead: Tensor) -> Tensor:
        return -lead if self.targeted else lead
