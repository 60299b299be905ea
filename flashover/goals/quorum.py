"""Goals that are met when enough of many conditions hold at once."""

from abc import abstractmethod
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from flashover.goals.goal import Goal


def ranked_lead(leads: Tensor, count: Tensor) -> Tensor:
    """The `count`-th largest of each row."""
    return leads.sort(1, descending=True).values.gather(1, count - 1)


@dataclass(frozen=True)
class Quorum(Goal):
    """Its margin is that of the last condition that is needed."""

    @abstractmethod
    def conditions(self, scores: Tensor, anchor: Tensor) -> tuple[Tensor, Tensor]:
        """A lead for each condition, positive where it holds and −∞ if it never can; and a column of how many must."""

    def margin(self, scores: Tensor, anchor: Tensor) -> Tensor:
        leads, count = self.conditions(scores, anchor)
        margin = ranked_lead(leads.detach(), count)
        if not leads.requires_grad:
            return margin
        # One condition's gradient says little, so take the mean over those that are about as far from holding.
        nearness = -(leads.detach() - margin).abs() / (margin.abs() / 2 + 1e-3)
        smooth = (nearness.softmax(1) * leads.nan_to_num(neginf=0)).sum(1, keepdim=True)
        return margin + (smooth - smooth.detach())

    def loss(self, scores: Tensor, anchor: Tensor) -> Tensor:
        """What the easiest conditions that would suffice still lack, on a scale that cannot saturate."""
        leads, count = self.conditions(scores, anchor)
        last = ranked_lead(leads.detach(), count)
        width = last.abs() / 4 + 1e-3
        lacking = F.softplus(-leads.nan_to_num(neginf=0) / width) * width
        # The harder ones keep a little weight, since the easier may turn out to be beyond the budget.
        return -(((leads.detach() - last) / width + 2).sigmoid() * lacking).sum(1, keepdim=True) / count
