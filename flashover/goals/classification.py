"""Making a classifier name a wrong class."""

from dataclasses import dataclass

import torch
from torch import Tensor

from flashover.errors import require
from flashover.goals.goal import Goal
from flashover.goals.readers import ClassOrLogitReader
from flashover.networks.outputs import Reader


def others(logits: Tensor, anchor: Tensor) -> Tensor:
    return logits.scatter(1, anchor, -torch.inf)


def are_classes(scores: Tensor) -> bool:
    """Whether these are the answers of a model that only names classes. Logits have two columns or more."""
    return scores.shape[1:] == (1,)


@dataclass(frozen=True)
class Classification(Goal):
    """Fooled when the model predicts a wrong class or, if `targeted`, the target. Every attack's default goal."""

    targeted: bool = False

    def reader(self) -> Reader:
        return ClassOrLogitReader()

    def predict(self, scores: Tensor) -> Tensor:
        return scores[:, 0].long() if are_classes(scores) else scores.argmax(1)

    def anchors(self, given: Tensor | None, scores: Tensor, what: str) -> Tensor:
        if not are_classes(scores):
            return super().anchors(given, scores, what)
        require((scores >= 0).all(), "The model named a negative class. Give a refusal to answer an index of its own.")
        return super().anchors(self.predict(scores) if given is None else given, scores.expand(-1, 2**24), what)

    def tolerance(self, scores: Tensor, precision: float) -> Tensor:
        return torch.full_like(scores, 0.01) if are_classes(scores) else super().tolerance(scores, precision)

    def margin(self, scores: Tensor, anchor: Tensor) -> Tensor:
        if are_classes(scores):
            return self._signed(2 * (scores != anchor).to(scores.dtype) - 1)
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
