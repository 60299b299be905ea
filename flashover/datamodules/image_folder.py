"""Your own images, in a subfolder for each class."""

import unicodedata
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader, Dataset

from flashover.datamodules.class_folders import match_classes
from flashover.datamodules.loaders import evaluation_loader, training_loader
from flashover.datamodules.tensors import Batch
from flashover.errors import require
from flashover.runs.images import image_files, read_image


class ImageFolder(LightningDataModule):
    """Images read from disk a batch at a time, in a seeded shuffle so that the first few are a fair sample.

    Args:
        root: A folder with a subfolder for each class, or with `train`, `val` and `test` folders of such.
        size: Each image is scaled and cropped round its centre to this many pixels a side; by default the model's own.
        channels: 3 for colour, 1 for grey; by default the model's own, or 3.
        classes: The name of each of the model's outputs in order, where the model does not know them.
        batch_size: Images in a batch.
        val_share: The share of the training images held out, when there is no `val` folder.
        seed: Decides the order and the split.
    """

    def __init__(
        self,
        root: str,
        size: int | None = None,
        channels: int | None = None,
        classes: list[str] | None = None,
        batch_size: int = 32,
        val_share: float = 0.05,
        seed: int = 0,
    ) -> None:
        super().__init__()
        require(channels in (None, 1, 3), f"channels must be 1 or 3, not {channels}.")
        self.root, self.size, self.channels = str(Path(root).expanduser().absolute()), size, channels
        self.classes, self.batch_size, self.val_share, self.seed = classes, batch_size, val_share, seed
        self.class_names: list[str] = list(classes or ())
        self._fitting = False

    def setup(self, stage: str) -> None:
        self._fitting = self._fitting or stage == "fit"

    def _dataset(self, *splits: str) -> "_Files":
        """The images of the first of these splits that the root has, or of the root itself if it has none at all."""
        root = Path(self.root)
        is_split = any((root / split).is_dir() for split in ("val", "test")) or [
            p.name for p in root.glob("[!.]*/")
        ] == ["train"]
        folder = next((root / split for split in splits if is_split and (root / split).is_dir()), root)
        require(folder != root or not is_split, f"{root} has no {splits[0]} folder.")
        paths = image_files(folder)
        paths = [paths[n] for n in torch.randperm(len(paths), generator=torch.Generator().manual_seed(self.seed))]
        inside = [path for path in paths if path.parent != folder]
        require(
            inside, f"The images in {folder} are in no class folder. Put each in a subfolder named after its class."
        )
        names = [unicodedata.normalize("NFC", path.relative_to(folder).parts[0]) for path in inside]
        shape = self._shape(inside[0])
        module = self.trainer.lightning_module if self.trainer else None
        outputs = module.classes(torch.zeros(2, *shape, device=module.device)) if hasattr(module, "classes") else None  # type: ignore[union-attr,operator]
        known = self.class_names or self._from_model("class_names") or None
        labels, self.class_names = match_classes(sorted(set(names)), known, outputs, self._fitting)
        self.classes = self.class_names
        return _Files(inside, [labels[name] for name in names], shape)

    def _from_model(self, attribute: str) -> Any:
        modules = self.trainer.lightning_module.modules() if self.trainer else ()
        return next((value for module in modules if (value := getattr(module, attribute, None))), None)

    def _shape(self, first: Path) -> tuple[int, int, int]:
        channels, *size = self._from_model("input_shape") or read_image(first, 3, None).shape
        height, width = (self.size, self.size) if self.size else size
        require(
            self.size or self._from_model("input_shape") or height * width <= 256**2,
            f"The images are as large as {width}×{height}. Give --data.size, the size that the model takes.",
        )
        return self.channels or channels, height, width

    @cached_property
    def _split(self) -> tuple["_Files", "_Files"]:
        train = self._dataset("train")
        if Path(self.root, "val").is_dir():
            return train, self._dataset("val")
        held = round(self.val_share * len(train))
        return train.part(slice(held, None)), train.part(slice(held))

    def train_dataloader(self) -> DataLoader[Any]:
        return training_loader(self._split[0], self.batch_size, self.seed, self.trainer)

    def val_dataloader(self) -> Any:
        held = self._dataset("val") if Path(self.root, "val").is_dir() and not self._fitting else self._split[1]
        return evaluation_loader(held, self.batch_size) if len(held) else []

    def test_dataloader(self) -> DataLoader[Any]:
        return evaluation_loader(self._dataset("test", "val"), self.batch_size)


class _Files(Dataset[Batch]):
    def __init__(self, paths: list[Path], labels: list[int], shape: tuple[int, int, int]) -> None:
        self.paths, self.labels, self.shape = paths, labels, shape

    def __len__(self) -> int:
        return len(self.paths)

    def part(self, which: slice) -> "_Files":
        return _Files(self.paths[which], self.labels[which], self.shape)

    def __getitems__(self, indices: Sequence[int]) -> Any:
        images = torch.stack([read_image(self.paths[n], self.shape[0], self.shape[1:]) for n in indices])
        return images / 255, torch.tensor([self.labels[n] for n in indices])
