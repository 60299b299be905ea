"""The base of data sets small enough to hold as tensors."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal

import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader

from flashover.datamodules.loaders import evaluation_loader, training_loader
from flashover.datamodules.tensors import AugmentedImages, Images
from flashover.errors import require


class InMemoryData(LightningDataModule, ABC):
    """Labelled images in [0, 1], with a seeded validation split.

    Args:
        batch_size: Images in a training batch, on each device.
        eval_batch_size: Images in a validation or test batch, on each device.
        val_share: The share of the training images held out for validation.
        shift: Training images move by up to this many pixels each way.
        flip: Training images are mirrored half of the time.
        seed: Decides the split, the order and the augmentation.
    """

    class_names: Sequence[str] = ()
    padding: Literal["constant", "reflect"] = "constant"

    def __init__(
        self,
        batch_size: int = 128,
        eval_batch_size: int = 500,
        val_share: float = 0.05,
        shift: int = 0,
        flip: bool = False,
        seed: int = 0,
    ) -> None:
        super().__init__()
        require(batch_size > 0 and eval_batch_size > 0, "Batch sizes must be above zero.")
        require(0 <= val_share < 1, f"val_share must be at least 0 and below 1, not {val_share}.")
        self.batch_size, self.eval_batch_size, self.val_share = batch_size, eval_batch_size, val_share
        self.shift, self.flip, self.seed = shift, flip, seed

    @abstractmethod
    def read(self, train: bool) -> Images:
        """The training or the test images."""

    @cached_property
    def _split(self) -> tuple[Images, Images]:
        everything = self.read(train=True)
        order = torch.randperm(len(everything), generator=torch.Generator().manual_seed(self.seed))
        held_out = round(self.val_share * len(everything))
        return everything.subset(order[held_out:]), everything.subset(order[:held_out])

    @property
    def train_set(self) -> Images:
        return self._split[0]

    @property
    def val_set(self) -> Images:
        return self._split[1]

    @cached_property
    def test_set(self) -> Images:
        return self.read(train=False)

    def train_dataloader(self) -> DataLoader[Any]:
        device = self.trainer.strategy.root_device if self.trainer else torch.device("cpu")
        images = AugmentedImages(
            self.train_set, device, shift=self.shift, flip=self.flip, padding=self.padding, seed=self.seed
        )
        return training_loader(images, self.batch_size, self.seed, self.trainer)

    def val_dataloader(self) -> DataLoader[Any] | list[DataLoader[Any]]:
        return evaluation_loader(self.val_set, self.eval_batch_size) if len(self.val_set) else []

    def test_dataloader(self) -> DataLoader[Any]:
        return evaluation_loader(self.test_set, self.eval_batch_size)
