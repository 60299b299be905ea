"""Which samples a rank's evaluation batches hold, so that each one counts exactly once."""

from collections.abc import Mapping, Sized
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.utils.data import DistributedSampler, IterableDataset

from flashover.errors import require


class Identified(NamedTuple):
    """For each sample: its data set index, its place in a one-device run, and whether this rank counts it."""

    indices: Tensor
    place: Tensor
    counts: Tensor


class SampleIds:
    """Follows one dataloader through one epoch."""

    def __init__(self, loader: Any, trainer: Trainer) -> None:
        self.world, self.rank, self.seen = trainer.world_size, trainer.global_rank, 0
        sampler, dataset = getattr(loader, "sampler", None), getattr(loader, "dataset", None)
        sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", sampler)
        self.shard = torch.tensor(list(sampler)) if isinstance(sampler, DistributedSampler) else None
        source = sampler.dataset if isinstance(sampler, DistributedSampler) else dataset
        self.total = len(source) if isinstance(source, Sized) else None
        require(
            self.world == 1 or not isinstance(dataset, IterableDataset),
            "An iterable data set does not say which samples each device has. Use one device, or one with indices.",
        )

    def next(self, count: int) -> Identified:
        local = torch.arange(self.seen, self.seen + count)
        self.seen += count
        if self.shard is None or self.total is None:
            # Every rank sees every sample.
            return Identified(local, local, local % self.world == self.rank)
        place = local * self.world + self.rank
        return Identified(self.shard[local], place, place < self.total)


def evaluation_ids(trainer: Trainer) -> list[SampleIds]:
    """A follower for each dataloader of the validation or test epoch that is starting."""
    loaders = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
    if isinstance(loaders, Mapping):
        loaders = list(loaders.values())
    several = isinstance(loaders, list | tuple) and all(hasattr(loader, "dataset") for loader in loaders)
    return [SampleIds(loader, trainer) for loader in (loaders if several and loaders else [loaders])]


def stage_name(trainer: Trainer) -> str:
    return "test" if trainer.testing else "val"
