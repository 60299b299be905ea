"""How much work fits a device at once."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from flashover.models.anatomy import Anatomy

T = TypeVar("T")


class Batches:
    """Runs work on at most `capacity` rows at once, and lowers that for good when memory runs out."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity

    @classmethod
    def suiting(cls, anatomy: Anatomy, inputs: Tensor) -> "Batches":
        """Enough rows to fill a GPU, or as many as keep a CPU's work in its cache."""
        floats = anatomy.activations + 24 * inputs[0].numel()  # a step has some two dozen input-sized tensors
        if not inputs.is_cpu:
            return cls(max(8, min(4096, 2**29 // floats)))
        # Freeing one large block makes glibc reuse smaller ones, where it would map fresh pages at every step.
        torch.empty(31 << 20, dtype=torch.uint8)
        return cls(8 * max(1, min(64, round(1_600_000 / floats))))

    def run(self, work: Callable[[int], T], rows: int) -> T:
        def at(capacity: int) -> T:
            self.capacity = capacity
            return work(capacity)

        return within_memory(at, self.capacity, rows)

    def outputs(self, network: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        """Without gradients, for any number of inputs."""
        with torch.no_grad():
            # A model may write into its input.
            return self.run(lambda most: torch.cat([network(x.clone()) for x in inputs.split(most)]), len(inputs))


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
