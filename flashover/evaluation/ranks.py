"""The processes that share an evaluation."""

import atexit
import gc
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch.distributed as dist

from flashover.errors import InputError

T = TypeVar("T")

_groups: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
# A group that outlives the launcher's own clean-up can abort the process as Python shuts down.
atexit.register(_groups.clear)


@dataclass(frozen=True)
class Ranks:
    """This process's place among the others. With several, make the first one while they are all in step.

    Attributes:
        rank: This process's number.
        world_size: How many there are.
        while_waiting: Called again and again while this rank waits for a slower one; it may raise.
    """

    rank: int = 0
    world_size: int = 1
    while_waiting: Callable[[], object] = lambda: None

    def __post_init__(self) -> None:
        if self.world_size > 1 and dist.group.WORLD not in _groups:
            # One rank's attack may outlast another's by far more than the default timeout.
            _groups[dist.group.WORLD] = dist.new_group(backend="gloo", timeout=timedelta(days=7))

    def gather(self, items: list[T]) -> list[T]:
        """Every rank's items, on every rank."""
        if self.world_size == 1:
            return items
        group, shares = _groups[dist.group.WORLD], list[Any]([None] * self.world_size)
        # Python runs no signal handler while a collective blocks, so the long wait is polled.
        arrival = dist.barrier(group, async_op=True)
        while not arrival.is_completed():
            self.while_waiting()
            time.sleep(0.002)
        self.while_waiting()
        arrival.wait()
        dist.all_gather_object(shares, items, group)
        return [item for share in shares for item in share]

    def from_rank_zero(self, work: Callable[[], T]) -> T:
        """What `work` returns on rank 0, on every rank. If the user is at fault, every rank says so."""
        if self.world_size == 1:
            return work()
        try:
            outcome: list[Any] = [] if self.rank else [work()]
        except InputError as error:
            outcome = [InputError(str(error))]
        (shared,) = self.gather(outcome)
        if isinstance(shared, InputError):
            raise shared
        return shared


def destroy_process_groups() -> None:
    """Ends them while every rank, and the interpreter that their threads call into, is still there."""
    if dist.is_available() and dist.is_initialized():
        dist.barrier()
        _groups.clear()
        dist.destroy_process_group()
        gc.collect()
