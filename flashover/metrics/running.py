"""The figures as torchmetrics classes, for a `validation_step` of your own. Each is updated with an attack's result."""

import math
import statistics
from typing import Protocol

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from flashover.errors import require
from flashover.metrics.evidence import Evidence
from flashover.metrics.proportion import Proportion


class Result(Protocol):
    """What these need of an `AttackResult`."""

    @property
    def distance(self) -> Tensor: ...
    @property
    def evidence(self) -> Evidence: ...
    @property
    def clean_accuracy(self) -> Proportion: ...
    @property
    def success_rate(self) -> Proportion: ...
    def accuracy_at(self, eps: float | None) -> Proportion: ...


class _Share(Metric):
    is_differentiable, full_state_update = False, False
    counts: Tensor
    """The samples that count, all samples, and the batches on which the attack failed."""

    def __init__(self) -> None:
        super().__init__()
        self.add_state("counts", torch.zeros(3, dtype=torch.long), "sum")

    def add(self, share: Proportion) -> None:
        self.counts = self.counts + self.counts.new_tensor([share.count, share.total, not share.reliable])

    def compute(self) -> Tensor:
        count, total, failures = self.counts
        return (count / total).masked_fill(failures > 0, math.nan)

    def proportion(self) -> Proportion:
        """The same over all ranks, with its interval. Every rank must call this."""
        with self.sync_context():
            count, total, failures = self.counts.tolist()
        return Proportion(count, total, not failures)


class RobustAccuracy(_Share):
    """The share of samples that are right and stay so within the budget. NaN if the attack failed on any batch.

    Args:
        eps: For a minimising attack, the largest distance that counts.
    """

    higher_is_better = True

    def __init__(self, eps: float | None = None) -> None:
        super().__init__()
        self.eps = eps

    def update(self, result: Result) -> None:
        require((self.eps, result.evidence.eps) != (None, None), "For a minimising attack, RobustAccuracy needs `eps`.")
        self.add(result.accuracy_at(self.eps))


class CleanAccuracy(_Share):
    """The share of samples that are right with no attack."""

    higher_is_better = True

    def update(self, result: Result) -> None:
        self.add(result.clean_accuracy)


class SuccessRate(_Share):
    """The share of samples on which the attack met its goal, with those that met it unperturbed."""

    higher_is_better = False

    def update(self, result: Result) -> None:
        self.add(result.success_rate)


class MedianDistance(Metric):
    """The median of a minimising attack's distances. NaN if the attack failed on any batch."""

    is_differentiable, full_state_update, higher_is_better = False, False, True
    distances: list[Tensor]

    def __init__(self) -> None:
        super().__init__()
        self.add_state("distances", [], "cat")

    def update(self, result: Result) -> None:
        require(result.evidence.eps is None, "An attack with a budget stops early. For distances, use MinimumNorm.")
        self.distances.append(result.distance.to(self.device) * (math.nan if result.evidence.doubts else 1))

    def compute(self) -> Tensor:
        distances = dim_zero_cat(self.distances)
        return distances.new_tensor(math.nan if distances.isnan().any() else statistics.median(distances.tolist()))
