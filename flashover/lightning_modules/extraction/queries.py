"""Spending a budget of queries in rounds, and serving the answered images for training."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from flashover.errors import require
from flashover.files import save_tensors
from flashover.lightning_modules.extraction.black_box import FORMAT, BlackBox
from flashover.lightning_modules.extraction.pool import Pool
from flashover.networks.checkpoints import read_tensors


def round_sizes(budget: int, rounds: int, first_share: float) -> list[int]:
    """How many queries each round asks."""
    if rounds == 1:
        return [budget]
    first = max(1, round(budget * first_share))
    ends = [first + (budget - first) * n // (rounds - 1) for n in range(rounds)]
    return [end - start for start, end in zip([0, *ends], ends, strict=False)]


def ask_round(
    victim: BlackBox, pool: Pool, asked: Tensor, count: int, priority: Callable[[], Tensor], plan: Path
) -> tuple[Tensor, Tensor]:
    """The next images to ask, and their answers.

    The choice is written down before the first is asked. A restart, whose student may differ by rounding, then
    finishes the same round rather than paying for another.
    """
    if plan.is_file():
        chosen = read_tensors(plan)["chosen"]
    else:
        order = priority().argsort(stable=True)
        chosen = order[~torch.isin(order, asked)][:count].clone()
        require(len(chosen) == count, "There are too few candidates for the budget; raise `candidates`.")
        save_tensors({"format": FORMAT, "chosen": chosen}, plan)
    return chosen, torch.cat([victim.ask(pool.images[rows] / 255) for rows in chosen.split(4096)])


class Answered(Dataset[Any]):
    """Pool images with their answers. An epoch has a fixed length, and repeats the images asked so far to fill it."""

    def __init__(self, images: Tensor, length: int, current: Callable[[], tuple[Tensor, Tensor]]) -> None:
        self.images, self.length, self.current = images, length, current

    def __len__(self) -> int:
        return self.length

    def __getitems__(self, places: Sequence[int]) -> Any:
        asked, answers = self.current()
        rows = torch.as_tensor(places) % len(asked)
        return self.images[asked[rows]] / 255, answers[rows]
