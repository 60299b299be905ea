"""Which samples a rank's evaluation batches hold, so that each one counts exactly once."""

import os
from collections.abc import Sequence, Sized
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DistributedSampler, IterableDataset, RandomSampler, SequentialSampler, Subset
from torchvision.datasets import DatasetFolder

from flashover.errors import require
from flashover.evaluation.ranks import Ranks


class BatchIds(NamedTuple):
    """For each sample: its data set index, its place in a one-device run, and whether this rank counts it."""

    indices: Tensor
    place: Tensor
    counts: Tensor


class SampleIds:
    """Follows one dataloader through one epoch. Where its order cannot be known, a sample's place is its index."""

    def __init__(self, loader: Any, ranks: Ranks) -> None:
        self.world, self.rank, self.seen = ranks.world_size, ranks.rank, 0
        dataset, batches = getattr(loader, "dataset", None), getattr(loader, "batch_sampler", None)
        sampler = getattr(loader if batches is None else batches, "sampler", None)
        require(
            self.world == 1 or not isinstance(dataset, IterableDataset),
            "An iterable data set does not say which samples each device has. Use one device, or one with indices.",
        )
        self.sharded = isinstance(sampler, DistributedSampler)
        self.order = torch.tensor(list(sampler or ())) if type(sampler) is DistributedSampler else None
        source = sampler.dataset if isinstance(sampler, DistributedSampler) else sampler
        self.total = len(source) if isinstance(source, Sized) else None
        plain = type(batches) in (BatchSampler, type(None)) and _draws_each_once(sampler, dataset)
        self._dataset, self._indexed = dataset, type(sampler) in (SequentialSampler, DistributedSampler)
        self._indexed &= type(batches) in (BatchSampler, type(None))
        self.may_repeat = not plain and not isinstance(loader, list | tuple)
        """Whether two equal samples may be one drawn twice, and not two that the data set holds."""

    def source_files(self) -> Sequence[str]:
        """The file that each index was read from, where the data set says so and the loader keeps to its indices."""
        return _source_files(self._dataset) if self._indexed else ()

    def next(self, count: int) -> BatchIds:
        local = torch.arange(self.seen, self.seen + count)
        self.seen += count
        if not self.sharded or self.total is None:
            # Every rank sees every sample.
            return BatchIds(local, local, local % self.world == self.rank)
        place = local * self.world + self.rank
        return BatchIds(place if self.order is None else self.order[local], place, place < self.total)


def _source_files(dataset: Any) -> Sequence[str]:
    if isinstance(dataset, Subset):
        files = _source_files(dataset.dataset)
        return files and [files[index] for index in dataset.indices]
    if isinstance(dataset, DatasetFolder):
        return [os.path.relpath(path, dataset.root) for path, _ in dataset.samples]
    return getattr(dataset, "source_files", ())


def _draws_each_once(sampler: Any, dataset: Any) -> bool:
    if isinstance(dataset, Subset) and len(set(map(int, dataset.indices))) < len(dataset):
        return False
    if type(sampler) is RandomSampler:
        return not sampler.replacement and len(sampler) <= len(dataset)
    return type(sampler) in (SequentialSampler, DistributedSampler)
