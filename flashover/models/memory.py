"""How much work fits a device at once."""

from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")


def within_memory(work: Callable[[int], T], capacity: int, rows: int) -> T:
    """What `work(capacity)` gives, with the capacity halved for as long as its `rows` run out of memory."""
    while True:
        try:
            return work(capacity)
        except torch.OutOfMemoryError:
            if min(capacity, rows) == 1:
                raise
            capacity = min(capacity, rows) // 2


def group_size(device: torch.device, values: int) -> int:
    """How many samples of that many values to search together: enough to fill the device, in bounded memory."""
    samples, total = (512, 2**22) if device.type == "cpu" else (2048, 2**25)
    return max(1, min(samples, total // values))
