"""What a search is after: any example within a budget, the smallest one, or the highest loss."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from flashover.engine.ranking import lowest_of_each
from flashover.engine.rows import Samples, Trajectories
from flashover.threats import Space

Confirm = Callable[[Trajectories], Tensor]
"""Gives the cost of each row's best point in full precision."""
RowLoss = Callable[[Tensor, Trajectories], Tensor]


class Policy(ABC):
    """Keeps the `best` point of each sample, which is the one of lowest `cost`."""

    is_judged = True
    """Whether a figure will rest on the outcome, so that precision and remedies are worth their time."""

    def __init__(self, samples: Samples, space: Space) -> None:
        self.space, self.best, self.cost = space, samples.clean.clone(), samples.full(torch.inf)

    @property
    @abstractmethod
    def solved(self) -> Tensor:
        """A mask of the samples that have an example."""

    @abstractmethod
    def keep(self, rows: Trajectories, confirm: Confirm, margin_error: Tensor) -> None:
        """Takes what the rows of a finished run have found, on a network whose margins are off by that much."""

    def cost_of(self, rows: Trajectories, x: Tensor, margin: Tensor) -> Tensor:
        """By default, the margin that is still lacking."""
        return (rows.needed - margin).nan_to_num(torch.inf, torch.inf)

    def matters(self, cost: Tensor, factor: float) -> Tensor:
        """A mask of the costs that are worth a search which may divide them by `factor`."""
        return torch.ones_like(cost[:, 0], dtype=torch.bool)

    def released(self, live: Trajectories, real: Tensor, confirm: Confirm) -> Tensor:
        """Between steps, a mask of the rows that need not go on. Those that are not `real` are padding."""
        return torch.zeros_like(real)

    def loss(self, own: Callable[[Tensor], Tensor], scores: Tensor, rows: Trajectories) -> Tensor:
        return own(scores)

    def merge(self, rows: Trajectories, cost: Tensor) -> None:
        winners = (cost < self.cost[rows.slot])[:, 0].nonzero()[:, 0]
        if len(winners) > 1:
            winners = winners[lowest_of_each(rows.slot[winners], cost[winners])]
        slot = rows.slot[winners]
        self.best.index_copy_(0, slot, rows.best.index_select(0, winners))
        self.cost.index_copy_(0, slot, cost[winners])


class WithinBudget(Policy):
    """Stops a sample at its first confirmed success. The cost is the margin that it lacks."""

    @property
    def solved(self) -> Tensor:
        return self.cost[:, 0] < 0

    def released(self, live: Trajectories, real: Tensor, confirm: Confirm) -> Tensor:
        if live.cost.min().item() < 0:
            claims = ((live.cost[:, 0] < 0) & real & ~self.solved[live.slot]).nonzero()[:, 0]
            if len(claims):
                cost = confirm(claimed := live[claims])
                live.cost.index_copy_(0, claims, cost)
                self.merge(claimed, cost)
        return self.solved[live.slot]

    def keep(self, rows: Trajectories, confirm: Confirm, margin_error: Tensor) -> None:
        # A success counts once it is confirmed, and reduced precision may have hidden one in a near miss.
        self.merge(rows, rows.cost.clamp_min(0))
        near = (rows.cost[:, 0].clamp_min(0) < 3 * margin_error[rows.slot]) & ~self.solved[rows.slot]
        if near.any():
            self.merge(rows[near], confirm(rows[near]))


class Smallest(Policy):
    """Goes on past each success. The cost is the distance of a point that fools the model, and else infinity.

    Args:
        question: A budget, if all that matters is which side of it a distance lies on.
    """

    def __init__(self, samples: Samples, space: Space, question: float | None = None) -> None:
        super().__init__(samples, space)
        self._question = question

    def matters(self, cost: Tensor, factor: float) -> Tensor:
        if self._question is None:
            return super().matters(cost, factor)
        return ((cost > 0.97 * self._question) & (cost < factor * self._question))[:, 0]

    @property
    def solved(self) -> Tensor:
        return self.cost[:, 0] < torch.inf

    def cost_of(self, rows: Trajectories, x: Tensor, margin: Tensor) -> Tensor:
        return torch.where(margin > rows.needed, self.space.distance(x, rows.clean), torch.inf)

    def keep(self, rows: Trajectories, confirm: Confirm, margin_error: Tensor) -> None:
        rows = rows[(rows.cost < self.cost[rows.slot])[:, 0]]
        if len(rows):
            self.merge(rows, confirm(rows))


class HighestLoss(Policy):
    """Gives every sample every step, for examples to train on. `instead` replaces the loss of every gradient."""

    is_judged = False

    def __init__(self, samples: Samples, space: Space, instead: RowLoss | None = None) -> None:
        super().__init__(samples, space)
        self._instead = instead

    @property
    def solved(self) -> Tensor:
        return torch.zeros_like(self.cost[:, 0], dtype=torch.bool)

    def keep(self, rows: Trajectories, confirm: Confirm, margin_error: Tensor) -> None:
        self.merge(rows, rows.cost)

    def loss(self, own: Callable[[Tensor], Tensor], scores: Tensor, rows: Trajectories) -> Tensor:
        return own(scores) if self._instead is None else self._instead(scores, rows)
