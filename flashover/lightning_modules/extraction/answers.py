"""What a victim reveals, and what a student can learn from it."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

AnswerKind = Literal["probabilities", "top_k", "rounded", "label"]


@dataclass(frozen=True)
class Disclosure:
    """How much of its probabilities a victim gives away."""

    kind: AnswerKind = "probabilities"
    top_k: int = 3
    decimals: int = 2

    def __str__(self) -> str:
        return {"top_k": f"top {self.top_k}", "rounded": f"{self.decimals} decimals"}.get(self.kind, self.kind)

    def of(self, probabilities: Tensor) -> Tensor:
        """The answer, with zero for whatever is hidden."""
        if self.kind == "label":
            return F.one_hot(probabilities.argmax(1), probabilities.shape[1]).to(probabilities.dtype)
        if self.kind == "top_k":
            top = probabilities.topk(min(self.top_k, probabilities.shape[1]))
            return torch.zeros_like(probabilities).scatter(1, top.indices, top.values)
        return probabilities.round(decimals=self.decimals) if self.kind == "rounded" else probabilities

    def log_bounds(self, answers: Tensor) -> tuple[Tensor, Tensor]:
        """The least and the greatest log-probability that each entry allows. A zero is a bound, never a value."""
        if self.kind == "rounded":
            half = 0.5 * 10.0**-self.decimals
            return (answers - half).clamp_min(0).log(), (answers + half).clamp_max(1).log()
        least_shown = answers.where(answers > 0, 1).amin(1, keepdim=True)
        unaccounted = (1 - answers.sum(1, keepdim=True)).clamp_min(1e-6)
        return answers.log(), answers.where(answers > 0, least_shown.minimum(unaccounted)).log()

    def recovered_logits(self, answers: Tensor, logits: Tensor) -> Tensor:
        """The victim's logits where the answer fixes them, and elsewhere the allowed ones nearest the student's."""
        low, high = self.log_bounds(answers)
        shown = answers > 0
        offset = (logits - answers.log()).where(shown, 0).sum(1, keepdim=True) / shown.sum(1, keepdim=True).clamp_min(1)
        return (logits - offset).clamp(low, high)

    def loss(self, logits: Tensor, answers: Tensor, temperature: float) -> Tensor:
        """T² · KL(victim ‖ student) at temperature T for each sample; the cross-entropy for bare labels."""
        if self.kind == "label":
            return F.cross_entropy(logits.float(), answers, reduction="none", label_smoothing=0.1)
        # At T = 100 the two distributions differ in their seventh digit, which float32 cannot subtract.
        logits = logits.float() if logits.device.type == "mps" else logits.double()
        victim = (self.recovered_logits(answers.to(logits), logits.detach()) / temperature).log_softmax(1)
        divergence = F.kl_div((logits / temperature).log_softmax(1), victim, reduction="none", log_target=True)
        return (temperature**2 * divergence.sum(1)).float()

    def regression_targets(self, answers: Tensor) -> Tensor:
        """Centred logits to fit a last layer to, with hidden entries a little below their bound."""
        logits = (
            5 * answers if self.kind == "label" else answers.log().where(answers > 0, self.log_bounds(answers)[1] - 2)
        )
        return logits - logits.mean(1, keepdim=True)
