"""Ranking the rows of each sample among themselves."""

from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from flashover.engine.rows import Trajectories

R = TypeVar("R", bound=Trajectories)


def rank_within(slot: Tensor, cost: Tensor) -> Tensor:
    """Each row's place, from 0, among the rows of its sample when they are sorted by `cost`."""
    order = cost[:, 0].argsort(stable=True)
    order = order[slot[order].argsort(stable=True)]
    grouped = slot[order]
    places = torch.arange(len(slot), device=slot.device) - torch.searchsorted(grouped, grouped)
    return torch.empty_like(places).scatter_(0, order, places)


def lowest_of_each(slot: Tensor, cost: Tensor) -> Tensor:
    """The index of each sample's cheapest row, in the order of the samples."""
    lowest = (rank_within(slot, cost) == 0).nonzero()[:, 0]
    return lowest[slot[lowest].argsort()]


class Shortlist(NamedTuple):
    """Each sample's `most` cheapest rows, among those that cost at most `within` times its cheapest."""

    most: int
    within: float

    def of(self, rows: R, cost: Tensor) -> R:
        lowest = cost.new_zeros(int(rows.slot.max()) + 1 if len(rows) else 0)
        lowest.scatter_reduce_(0, rows.slot, cost[:, 0], "amin", include_self=False)
        rank = rank_within(rows.slot, cost)
        return rows[(rank == 0) | ((rank < self.most) & (cost[:, 0] <= self.within * lowest[rows.slot]))]
