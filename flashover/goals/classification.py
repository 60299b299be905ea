"""What counts as fooling a classifier, as functions of its logits. All values are columns."""

from dataclasses import dataclass

import torch
from torch import Tensor


def others(logits: Tensor, anchor: Tensor) -> Tensor:
    return logits.scatter(1, anchor, -torch.inf)


@dataclass(frozen=True)
class Goal:
    """Leave the `anchor` class (untargeted), or reach it (targeted)."""

    targeted: bool

    def margin(self, logits: Tensor, anchor: Tensor) -> Tensor:
        """Positive where the goal is met, by that many logits."""
        return self._signed(others(logits, anchor).max(1, keepdim=True).values - logits.gather(1, anchor))

    def log_odds(self, logits: Tensor, anchor: Tensor) -> Tensor:
        """A monotone function of the cross-entropy, so with the same gradient direction, that never saturates."""
        return self._signed(others(logits, anchor).logsumexp(1, keepdim=True) - logits.gather(1, anchor))

    def toward(self, logits: Tensor, anchor: Tensor, rival: Tensor) -> Tensor:
        """The lead of one `rival` class over the anchor; the plain margin when targeted."""
        return self.margin(logits, anchor) if self.targeted else logits.gather(1, rival) - logits.gather(1, anchor)

    def met_by(self, prediction: Tensor, anchor: Tensor) -> Tensor:
        return (prediction == anchor) == self.targeted

    def _signed(self, lead: Tensor) -> Tensor:
        return -lead if self.targeted else lead
