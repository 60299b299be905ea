"""The data of an extraction's fit: the victim's answers, and never a label."""

from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader, Dataset

from flashover.datamodules.loaders import evaluation_loader, training_loader
from flashover.lightning_modules.extraction.queries import Inquiry, QueryPlan


class AnsweredData(LightningDataModule):
    """Serves the pool images that have been asked about, with their answers.

    Args:
        source: The user's DataModule, which gives the batch size.
        plan: Says how many answers there will be, and how many of them are for validation.
    """

    inquiry: Inquiry
    """Set when the fit starts, once the student is on its device."""

    def __init__(self, source: LightningDataModule, plan: QueryPlan) -> None:
        super().__init__()
        self.source, self.plan, self.batch_size = source, plan, getattr(source, "batch_size", 128)
        self.class_names = list(getattr(source, "class_names", ()))

    def batches_in_epoch(self, world_size: int) -> int:
        return -(-(self.plan.budget - self.plan.held_out) // (self.batch_size * world_size))

    def train_dataloader(self) -> DataLoader[Any]:
        answered = _Answered(self.inquiry, self.plan.held_out, self.plan.budget - self.plan.held_out)
        return training_loader(answered, self.batch_size, self.plan.seed, self.trainer)

    def val_dataloader(self) -> Any:
        return evaluation_loader(_Answered(self.inquiry, 0, self.plan.held_out), 256) if self.plan.held_out else []

    def teardown(self, stage: str) -> None:
        self.source.teardown(stage)


class _Answered(Dataset[Any]):
    """An epoch has a fixed length, and repeats the images asked so far to fill it."""

    def __init__(self, inquiry: Inquiry, first: int, length: int) -> None:
        self.inquiry, self.first, self.length = inquiry, first, length

    def __len__(self) -> int:
        return self.length

    def __getitems__(self, places: Sequence[int]) -> Any:
        inquiry = self.inquiry
        rows = self.first + torch.as_tensor(places) % (len(inquiry.asked) - self.first)
        return inquiry.pool.images[inquiry.asked[rows]] / 255, inquiry.answers[rows]
