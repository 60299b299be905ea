"""What an attack returns."""

from dataclasses import dataclass, field

from torch import Tensor

from flashover.metrics import Evidence, Proportion


@dataclass(frozen=True)
class AttackResult:
    """One row a sample, as judged by the referee.

    A sample that held has its clean input, `success` false and an infinite distance. One that met the goal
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
        broken: Whether it is wrong on the example, which a targeted success at the label itself is not.
        evidence: What was searched, and so which budgets the result speaks for.
        notes: One line for each fault that was found, with its remedy.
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

    @property
    def clean_accuracy(self) -> Proportion:
        return _share(self.clean_correct)

    @property
    def success_rate(self) -> Proportion:
        return _share(self.success)

    @property
    def robust_accuracy(self) -> Proportion:
        return self.accuracy_at(float("inf"))

    def accuracy_at(self, eps: float) -> Proportion:
        """The accuracy left when only the examples within `eps` count."""
        return _share(self.clean_correct & ~(self.broken & (self.distance <= eps)))

    def __str__(self) -> str:
        figures = f"clean accuracy {self.clean_accuracy}, robust accuracy {self.robust_accuracy}"
        return "\n".join([f"{figures}, median distance {self.distance.median():.4g}", *self.notes])


def _share(flags: Tensor) -> Proportion:
    return Proportion(int(flags.sum()), len(flags))
