"""Moving an embedding away from a reference, or toward one."""

import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from flashover.errors import require
from flashover.goals.goal import Goal
from flashover.goals.readers import EmbeddingReader
from flashover.networks.outputs import Reader


@dataclass(frozen=True)
class Embedding(Goal):
    """Fooled when the cosine between an input's embedding and its reference falls below a threshold.

    The labels are the references, one vector a sample. Without labels, or with class indices, each input's reference
    is its own clean embedding. Targets are embeddings to move toward.

    Args:
        threshold: The cosine at which two embeddings match.
        targeted: Fooled when the cosine rises above the threshold, so the references must be given.
    """

    threshold: float = 0.5
    targeted: bool = False

    has_classes = False

    def __post_init__(self) -> None:
        require(-1 < self.threshold < 1, f"threshold is a cosine, above -1 and below 1, not {self.threshold}.")

    def reader(self) -> Reader:
        return EmbeddingReader()

    def aimed(self) -> Goal:
        return replace(self, targeted=True)

    def predict(self, scores: Tensor) -> Tensor:
        return scores

    def anchors(self, given: Tensor | None, scores: Tensor, what: str) -> Tensor:
        given = None if given is None else torch.as_tensor(given, device=scores.device)
        if given is None or (given.numel() == len(scores) and not given.is_floating_point()):
            require(not self.targeted, f"To move toward an embedding, the {what} must be embeddings.")
            return scores.clone()
        require(
            given.shape == scores.shape,
            f"The {what} have shape {tuple(given.shape)}; Embedding needs references of shape {tuple(scores.shape)}.",
        )
        require(given.isfinite().all() and given.any(1).all(), f"Each of the {what} must be finite, and not all zero.")
        return F.normalize(given.detach().to(scores), eps=1e-30)

    def margin(self, scores: Tensor, anchor: Tensor) -> Tensor:
        """The angle beyond the threshold's, which grows evenly where the cosine is flat."""
        anchor = F.normalize(anchor, eps=1e-30)
        # An input that is its own reference would have no gradient, so that is taken a hair to one side.
        aside = torch.arange(scores.shape[1], device=scores.device).square().sin() * (1e-5 / scores.shape[1] ** 0.5)
        apart, together = ((scores + aside + side * anchor).norm(dim=1, keepdim=True) for side in (-1, 1))
        beyond = 2 * torch.atan2(apart, together) - math.acos(self.threshold)
        return -beyond if self.targeted else beyond

    def scale(self, scores: Tensor) -> Tensor:
        return torch.ones_like(scores[:, :1])

    def tolerance(self, scores: Tensor, precision: float) -> Tensor:
        return self.scale(scores) * (1e-4 + 2 * precision)
