"""Making a model with independent yes-or-no outputs give a wrong one."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from flashover.errors import require
from flashover.goals.goal import Goal
from flashover.goals.quorum import Quorum
from flashover.goals.readers import SigmoidReader
from flashover.networks.outputs import Reader


@dataclass(frozen=True)
class _Labels(Goal):
    threshold: float = 0.5

    has_classes = False

    def __post_init__(self) -> None:
        require(0 < self.threshold < 1, f"threshold is a probability, above 0 and below 1, not {self.threshold}.")

    def reader(self) -> Reader:
        return SigmoidReader()

    def predict(self, scores: Tensor) -> Tensor:
        return (self._above(scores) > 0).long()

    def anchors(self, given: Tensor | None, scores: Tensor, what: str) -> Tensor:
        given = self.predict(scores) if given is None else torch.as_tensor(given, device=scores.device)
        require(
            given.shape[:1] == scores.shape[:1] and given.numel() == scores.numel(),
            f"The {what} have shape {tuple(given.shape)}; MultiLabel needs a 0 or 1 for each of {tuple(scores.shape)}.",
        )
        require(((given == 0) | (given == 1)).all(), f"The {what} of MultiLabel must each be 0 or 1.")
        return given.long().reshape(scores.shape).clone()

    def scale(self, scores: Tensor) -> Tensor:
        return self._above(scores).abs().nan_to_num(posinf=0).mean(1, keepdim=True)

    def tolerance(self, scores: Tensor, precision: float) -> Tensor:
        return (1e-4 + 2 * precision) * self.scale(scores) + 2 * precision + 1e-5

    def _above(self, scores: Tensor) -> Tensor:
        return scores - math.log(self.threshold / (1 - self.threshold))

    def _wrongness(self, scores: Tensor, anchor: Tensor) -> Tensor:
        return self._above(scores) * (1 - 2 * anchor)


@dataclass(frozen=True)
class MultiLabel(_Labels):
    """Fooled when any one label is wrong or, with targets, when all are as they say. Labels are 0 or 1.

    Args:
        threshold: The probability above which the model says yes.
    """

    def margin(self, scores: Tensor, anchor: Tensor) -> Tensor:
        return self._wrongness(scores, anchor).max(1, keepdim=True).values

    def loss(self, scores: Tensor, anchor: Tensor) -> Tensor:
        return self._wrongness(scores, anchor).logsumexp(1, keepdim=True)

    def rivals(self, scores: Tensor, anchor: Tensor, count: int) -> Tensor:
        return self._wrongness(scores, anchor).topk(min(count, scores.shape[1])).indices

    def toward(self, scores: Tensor, anchor: Tensor, rival: Tensor) -> Tensor:
        return self._wrongness(scores, anchor).gather(1, rival)

    def aimed(self) -> Goal:
        return _EveryLabel(self.threshold)


@dataclass(frozen=True)
class _EveryLabel(_Labels, Quorum):
    def conditions(self, scores: Tensor, anchor: Tensor) -> tuple[Tensor, Tensor]:
        return -self._wrongness(scores, anchor), torch.full_like(anchor[:, :1], scores.shape[1])
