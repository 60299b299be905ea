"""Loaders whose order depends on the seed and the epoch alone, so that a resumed run sees what an unbroken one does."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from flashover.lightning_adapter import batches_done


class EpochSampler(DistributedSampler[int]):
    """Shuffles by epoch, on one device or several, and tells the data set the epoch."""

    def __init__(self, dataset: Dataset[Any], batch_size: int, seed: int, trainer: Trainer | None) -> None:
        world, rank = (trainer.world_size, trainer.global_rank) if trainer else (1, 0)
        super().__init__(dataset, world, rank, seed=seed)
        self.batch_size, self.trainer = batch_size, trainer

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)

    def __iter__(self) -> Iterator[int]:
        done = batches_done(self.trainer) if self.trainer and self.trainer.training else 0
        yield from itertools.islice(super().__iter__(), done * self.batch_size, None)


def training_loader(dataset: Dataset[Any], batch_size: int, seed: int, trainer: Trainer | None) -> DataLoader[Any]:
    """Serves, shuffled, a data set that builds whole batches."""
    sampler = EpochSampler(dataset, batch_size, seed, trainer)
    # BatchNorm cannot train on a batch of one.
    lone_last = len(sampler) % batch_size == 1 and len(sampler) > 1
    return DataLoader(
        dataset, batch_size, sampler=sampler, collate_fn=as_given, drop_last=lone_last, generator=torch.Generator()
    )


def evaluation_loader(dataset: Dataset[Any], batch_size: int) -> DataLoader[Any]:
    """Serves, in order, a data set that builds whole batches."""
    return DataLoader(dataset, batch_size, collate_fn=as_given, generator=torch.Generator())


def as_given(batch: Any) -> Any:
    return batch
