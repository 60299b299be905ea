"""Images held as one uint8 tensor, and served a batch at a time with no work for each image."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import Dataset

from flashover.errors import require
from flashover.evaluation.batches import MASK_NAME

Batch = tuple[Tensor, Tensor]


class Images(Dataset[Batch]):
    """Gives float images in [0, 1] with their labels."""

    def __init__(self, images: Tensor, labels: Tensor) -> None:
        self.images, self.labels = images, labels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> Batch:
        images, labels = self.__getitems__([index])
        return images[0], labels[0]

    def __getitems__(self, indices: Sequence[int]) -> Any:
        chosen = torch.as_tensor(indices).to(self.labels.device, non_blocking=True)
        pixels = self._pixels(chosen)
        if pixels.dtype == torch.uint8:
            # By a tensor, since a GPU divides by a number through its reciprocal, and so gives other floats.
            pixels = pixels / torch.full((), 255.0, device=pixels.device)
        return pixels, self.labels[chosen]

    def subset(self, which: Tensor) -> "Images":
        return Images(self.images.index_select(0, which), self.labels[which])

    def _pixels(self, chosen: Tensor) -> Tensor:
        return self.images.index_select(0, chosen)


class ImagesToAttack(Images):
    """Images that have a mask each, or no labels. They come as dicts, and training leaves the masks out."""

    def __init__(self, images: Tensor, labels: Tensor | None, masks: Tensor | None) -> None:
        super().__init__(images, torch.zeros(len(images), dtype=torch.long) if labels is None else labels)
        self.labelled, self.masks = labels is not None, masks

    def __getitem__(self, index: int) -> Any:
        return {name: rows[0] for name, rows in self.__getitems__([index]).items()}

    def __getitems__(self, indices: Sequence[int]) -> Any:
        pixels, labels = super().__getitems__(indices)
        batch = {"inputs": pixels, "labels": labels} if self.labelled else {"inputs": pixels}
        return batch if self.masks is None else batch | {MASK_NAME: self.masks[list(indices)]}

    def subset(self, which: Tensor) -> Images:
        labels, masks = self.labels[which] if self.labelled else None, None if self.masks is None else self.masks[which]
        return ImagesToAttack(self.images.index_select(0, which), labels, masks)


class AugmentedImages(Images):
    """Shifts and mirrors each image by its own draw, which depends on the seed, the epoch and its index alone."""

    def __init__(
        self,
        source: Images,
        device: torch.device,
        *,
        shift: int,
        flip: bool,
        padding: Literal["constant", "reflect"],
        seed: int,
    ) -> None:
        require(source.images.ndim == 4 or not (shift or flip), "Only images can be shifted or flipped.")
        images = F.pad(source.images, (shift,) * 4, padding) if shift else source.images
        super().__init__(images.to(device), source.labels.to(device))
        if shift:
            self.windows = self.images.unfold(2, source.images.shape[2], 1).unfold(3, source.images.shape[3], 1)
        self.shift, self.flip, self.seed = shift, flip, seed
        self.set_epoch(0)

    def set_epoch(self, epoch: int) -> None:
        generator = torch.Generator().manual_seed(hash((self.seed, epoch)))
        self.offsets = torch.randint(2 * self.shift + 1, (2, len(self)), generator=generator).to(self.labels.device)
        self.mirrored = (torch.rand(len(self), 1, 1, 1, generator=generator) < 0.5).to(self.labels.device)

    def _pixels(self, chosen: Tensor) -> Tensor:
        if self.shift:
            down, across = self.offsets[:, chosen]
            pixels = self.windows[chosen, :, down, across]
        else:
            pixels = self.images.index_select(0, chosen)
        return torch.where(self.mirrored[chosen], pixels.flip(3), pixels) if self.flip else pixels
