"""What an attack returns."""

import statistics
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from torch import Tensor

from flashover.metrics import Evidence, Proportion
from flashover.metrics.evidence import breaking_distance


@dataclass(frozen=True)
class AttackResult:
    """One row for each sample, as judged by the referee.

    A sample that was not fooled has its clean input, `success` false and an infinite distance. One that met the goal
    unperturbed has `success` true and distance 0.

    Attributes:
        adversarial: The examples, shaped like the inputs.
        success: Whether the example meets the goal.
        distance: The size of the perturbation, in the attack's norm and the inputs' units.
        queries: How often the model was called on the sample, with or without a gradient.
        labels: The labels, or the clean predictions if there were none.
        clean_prediction: The model's class for the clean input.
        adversarial_prediction: The model's class for the example.
        clean_correct: Whether the model is right on the clean input.
        broken: Whether the model is wrong on the example. It differs from `success` only under a targeted attack.
        evidence: What was searched, and so which budgets the result speaks for.
        notes: One line for each fault that was found, with its remedy.
        remedies: For each sample, the remedy that its example was found by, if any.
    """

    adversarial: Tensor = field(repr=False)
    success: Tensor
    distance: Tensor
    queries: Tensor
    labels: Tensor
    clean_prediction: Tensor
    adversarial_prediction: Tensor
    clean_correct: Tensor
    broken: Tensor
    evidence: Evidence
    notes: tuple[str, ...] = ()
    remedies: tuple[str, ...] = field(default=(), repr=False)

    @property
    def clean_accuracy(self) -> Proportion:
        """The share of samples that are right with no attack."""
        return Proportion.of(self.clean_correct.tolist())

    @property
    def success_rate(self) -> Proportion:
        """The share of samples that meet the goal, including those that did so unperturbed."""
        return Proportion.of(self.success.tolist())

    @property
    def robust_accuracy(self) -> Proportion:
        """The share of samples that are right when clean, and for which no example was found."""
        return self.accuracy_at(None)

    def accuracy_at(self, eps: float | None) -> Proportion:
        """The accuracy left when only the examples within `eps` count. A budget that was not searched is refused."""
        distances = map(breaking_distance, self.clean_correct.tolist(), self.broken.tolist(), self.distance.tolist())
        return self.evidence.robust_accuracy(distances, eps)

    def __str__(self) -> str:
        name = "accuracy under the targeted attack" if self.evidence.targeted else "robust accuracy"
        outcome = f"{name} {self.robust_accuracy}"
        if self.evidence.eps is None:  # with no limit on its size, a perturbation fools every model
            median = statistics.median(self.distance.tolist())
            outcome = f"success {self.success_rate.value:.1%}, median distance {median:.4g}{self.robust_accuracy.mark}"
        figures = f"clean accuracy {self.clean_accuracy}, {outcome}"
        return "\n".join(dict.fromkeys([figures, *self.evidence.doubts, *self.notes, *remedy_counts(self.remedies)]))


def remedy_counts(remedies: Iterable[str]) -> list[str]:
    return [f"Samples broken by {remedy}: {count}." for remedy, count in Counter(filter(None, remedies)).items()]
