"""Loaders whose order depends on the seed and the epoch alone, so that a resumed run sees what an unbroken one does."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader, Dataset, DistributedSampler


class EpochSampler(DistributedSampler[int]):
    """Shuffles by epoch, on one device or several, and tells the data set the epoch."""

    skip = 0

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)

    def __iter__(self) -> Iterator[int]:
        skip, self.skip = self.skip, 0
        return itertools.islice(super().__iter__(), skip, None)


class TrainingLoader(DataLoader[Any]):
    """Serves a data set that builds whole batches, and takes up an epoch where a checkpoint left it."""

    sampler: EpochSampler

    def __init__(self, dataset: Dataset[Any], batch_size: int, seed: int, trainer: Trainer | None) -> None:
        world, rank = (trainer.world_size, trainer.global_rank) if trainer else (1, 0)
        sampler = EpochSampler(dataset, world, rank, seed=seed)
        # BatchNorm cannot train on a batch of one.
        lone_last = len(sampler) % batch_size == 1 and len(sampler) > 1
        super().__init__(
            dataset, batch_size, sampler=sampler, collate_fn=as_given, drop_last=lone_last, generator=torch.Generator()
        )
        self._trainer = trainer

    def state_dict(self) -> dict[str, int]:
        progress = self._trainer.fit_loop.epoch_loop.batch_progress if self._trainer else None
        return {"batches": 0 if progress is None or progress.is_last_batch else progress.current.processed}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.sampler.skip = state["batches"] % len(self) * (self.batch_size or 1)


def evaluation_loader(dataset: Dataset[Any], batch_size: int) -> DataLoader[Any]:
    """Serves, in order, a data set that builds whole batches."""
    return DataLoader(dataset, batch_size, collate_fn=as_given, generator=torch.Generator())


def as_given(batch: Any) -> Any:
    return batch
