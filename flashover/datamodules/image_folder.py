"""Your own images, in a subfolder for each class."""

import math
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from flashover.datamodules.loaders import evaluation_loader, training_loader
from flashover.datamodules.own_data import OwnData
from flashover.datamodules.split_folders import split_folders
from flashover.datamodules.tensors import Batch
from flashover.digests import digest
from flashover.errors import require
from flashover.images import image_files, read_image
from flashover.networks.training_sets import TrainingSet


class ImageFolder(OwnData):
    """Images read from disk a batch at a time, in a seeded shuffle so that the first few are a fair sample.

    Args:
        root: A folder with a subfolder for each class, or with `train`, `val` and `test` folders of such.
        size: Each image is scaled and cropped round its centre to this many pixels a side; by default the model's own.
        channels: 3 for colour, 1 for grey; by default the model's own, or 3.
        classes: The name of each of the model's outputs in order, where the model does not know them.
        batch_size: Images in a batch.
        val_share: The share of the training images held out, when there is no `val` folder.
        seed: Decides the order and the validation split.
        test_share: The share of an unsplit folder that training leaves for the test.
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
        test_share: float = 0.1,
    ) -> None:
        super().__init__()
        require(channels in (None, 1, 3), f"channels must be 1 or 3, not {channels}.")
        require(batch_size > 0 and (size is None or size > 0), "batch_size and size must be above zero.")
        require(0 <= val_share < 1 and 0 <= test_share < 1, "val_share and test_share must be at least 0 and below 1.")
        self.root, self.size, self.channels = str(Path(root).expanduser().absolute()), size, channels
        self.classes, self.batch_size, self.val_share, self.seed = classes, batch_size, val_share, seed
        self.class_names, self.test_share = list(classes or ()), test_share

    @cached_property
    def _folders(self) -> dict[str, Path]:
        return split_folders(Path(self.root), self.class_names)

    def _dataset(self, *splits: str) -> "_Files":
        """The images of the first of these splits that the root has, or of the root itself if it has none at all."""
        folder = next((self._folders[split] for split in splits if split in self._folders), Path(self.root))
        require(folder != Path(self.root) or not self._folders, f"{self.root} has no {splits[0]} folder.")
        paths = image_files(folder)
        loose = [path.name for path in paths if path.parent == folder]
        require(
            not loose,
            f"{len(loose)} of the {len(paths)} images in {folder} are in no class folder ({', '.join(loose[:3])}). "
            "Put each in a subfolder named after its class, or move it away.",
        )
        names = [unicodedata.normalize("NFC", path.relative_to(folder).as_posix()) for path in paths]
        shape, framing = self._framing(paths)
        labels = self._labels([name.partition("/")[0] for name in names], torch.zeros(2, *shape))
        return _Files(paths, names, labels, shape[0], framing)

    def _framing(self, paths: list[Path]) -> tuple[tuple[int, int, int], Any]:
        shape = self._shape([paths[n] for n in self._shuffled(range(len(paths)))[:16]])
        own_framing = self._from_model("frame") if shape == self._from_model("input_shape") else None
        return shape, own_framing or shape[1:]

    def _shuffled(self, chosen: Sequence[int]) -> list[int]:
        order = torch.randperm(len(chosen), generator=torch.Generator().manual_seed(self.seed))
        return [chosen[n] for n in order.tolist()]

    def _shape(self, sample: list[Path]) -> tuple[int, int, int]:
        shapes: set[Any] = {tuple(self._from_model("input_shape") or (3, self.size, self.size))}
        if not self.size and not self._from_model("input_shape"):
            shapes = {tuple(read_image(path, 3, None).shape) for path in sample}
            sizes = " and ".join(f"{width}×{height}" for _, height, width in sorted(shapes)[-2:])
            require(
                len(shapes) == 1 and math.prod(*shapes) <= 3 * 256**2,
                f"There are images of {sizes}. Give --data.size (to `audit`, --size), the size that the model takes.",
            )
        ((channels, height, width),) = shapes
        return self.channels or channels, self.size or height, self.size or width

    @cached_property
    def _split(self) -> tuple["_Files", "_Files", list[TrainingSet]]:
        files = self._dataset("train")
        chosen, to_remember = (
            (range(len(files)), []) if self._folders else self._for_training(files.keys(), files.content)
        )
        order = self._shuffled(chosen)
        held = 0 if "val" in self._folders else round(self.val_share * len(order))
        return files.part(order[held:]), files.part(order[:held]), to_remember

    def train_dataloader(self) -> DataLoader[Any]:
        train, _, to_remember = self._split
        self._note_training(to_remember)
        return training_loader(train, self.batch_size, self.seed, self.trainer)

    def val_dataloader(self) -> Any:
        if "val" not in self._folders:
            return evaluation_loader(self._split[1], self.batch_size) if len(self._split[1]) else []
        if self._fitting:
            self._split  # noqa: B018 - the training folder has every class, so it sets their order
        files = self._dataset("val")
        return evaluation_loader(files.part(self._shuffled(range(len(files)))), self.batch_size)

    def test_dataloader(self) -> DataLoader[Any]:
        files = self._dataset("test", "val")
        chosen = range(len(files)) if self._folders else self._for_test(files.keys, files.content, len(files))
        return evaluation_loader(files.part(self._shuffled(chosen)), self.batch_size)


class UnlabelledImages(ImageFolder):
    """A folder of images, or one image, to attack with no labels: the model's own answers count as right."""

    def test_dataloader(self) -> DataLoader[Any]:
        root = Path(self.root)
        paths = [root] if root.is_file() else image_files(root)
        shape, framing = self._framing(paths)
        self.class_names = self.class_names or list(self._from_model("class_names") or ())
        names = [root.name] if root.is_file() else [path.relative_to(root).as_posix() for path in paths]
        files = _Files(paths, names, [], shape[0], framing)
        return evaluation_loader(files.part(self._shuffled(range(len(files)))), self.batch_size)


@dataclass
class _Files(Dataset[Batch]):
    paths: list[Path]
    names: list[str]
    labels: list[int]
    channels: int
    framing: Any

    def __len__(self) -> int:
        return len(self.paths)

    def part(self, which: Sequence[int]) -> "_Files":
        columns: dict[str, Any] = {
            name: [getattr(self, name)[n] for n in which]
            for name in ("paths", "names", "labels")
            if getattr(self, name)
        }
        return replace(self, **columns)

    @property
    def source_files(self) -> list[str]:
        return self.names

    def keys(self) -> list[str]:
        return [digest(name) for name in self.names]

    def content(self, index: int) -> str:
        return digest(self.paths[index].read_bytes())

    def __getitems__(self, indices: Sequence[int]) -> Any:
        images = torch.stack([read_image(self.paths[n], self.channels, self.framing) for n in indices])
        return (images / 255, torch.tensor([self.labels[n] for n in indices])) if self.labels else images / 255
