"""Everything that an attack knows about a model's outputs."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from flashover.errors import InputError
from flashover.models import checks, rounding
from flashover.networks.outputs import LogitReader, Reader
from flashover.settings import Settings


@dataclass(frozen=True)
class Goal(Settings, ABC):
    """What an example must make the model do. A goal of your own on a classifier needs only a `margin`.

    `scores` are what the `reader` makes of the model's output, with one row a sample. `anchor` is what a sample is
    measured against: its label or, once the goal is `aimed`, its target. Numbers are columns, of shape (rows, 1).
    """

    has_classes: ClassVar[bool] = True
    """Whether a label or a target is one class index."""

    @abstractmethod
    def margin(self, scores: Tensor, anchor: Tensor) -> Tensor:
        """Positive where the goal is met, and differentiable."""

    def reader(self) -> Reader:
        """A function of the model and its inputs that calls it and returns the scores; by default logits."""
        return LogitReader()

    def anchors(self, given: Tensor | None, scores: Tensor, what: str) -> Tensor:
        """The labels or targets, checked against the clean scores; without any, the model's own answers."""
        return checks.checked_classes(self.predict(scores) if given is None else given, scores, what)

    def predict(self, scores: Tensor) -> Tensor:
        """The model's answer for each sample, as records show it."""
        return scores.argmax(1)

    def aimed(self) -> "Goal":
        """The form of this goal whose anchors are targets to reach."""
        raise InputError(f"The goal {type(self).__name__} takes no targets.")

    def met(self, scores: Tensor, anchor: Tensor, lead: Tensor | None = None) -> Tensor:
        """The verdict: whether the goal is met at all, or by that `lead`."""
        margin = self.margin(scores, anchor)
        return margin > 0 if lead is None else margin >= lead

    def loss(self, scores: Tensor, anchor: Tensor) -> Tensor:
        """A smooth stand-in for the margin, to be raised."""
        return self.margin(scores, anchor)

    def rivals(self, scores: Tensor, anchor: Tensor, count: int) -> Tensor:
        """Up to `count` columns of indices, each a different way to meet the goal, the likeliest first."""
        return torch.zeros(len(scores), 1, dtype=torch.long, device=scores.device)

    def toward(self, scores: Tensor, anchor: Tensor, rival: Tensor) -> Tensor:
        """The margin by way of one of the `rivals` alone."""
        return self.margin(scores, anchor)

    def scale(self, scores: Tensor) -> Tensor:
        """The size of a margin that is large for these scores."""
        return rounding.spread(scores)

    def tolerance(self, scores: Tensor, precision: float) -> Tensor:
        """A margin that rounding cannot undo, for a model that computes to that relative `precision`."""
        return rounding.rounding_margin(scores, precision)
