"""The images from which queries are drawn. Their labels, if any, are used only as names."""

from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningDataModule
from torch import Tensor

from flashover.digests import digest, row_digests
from flashover.evaluation.batches import inputs_and_labels
from flashover.images import image_files, read_image
from flashover.models.checks import check_inputs


@dataclass
class Pool:
    """Distinct uint8 images, each in a named group such as its folder."""

    images: Tensor
    groups: Tensor
    group_names: list[str]

    def __post_init__(self) -> None:
        distinct = {key: row for row, key in enumerate(row_digests(self.images))}
        self.digest = digest(list(distinct))
        if len(distinct) < len(self.images):
            rows = torch.tensor(list(distinct.values()))
            self.images, self.groups = self.images[rows], self.groups[rows]

    def __len__(self) -> int:
        return len(self.images)


def pool_from_folder(root: Path, shape: torch.Size, limit: int) -> Pool:
    paths = image_files(root)
    if len(paths) > limit:
        paths = [paths[n] for n in torch.randperm(len(paths), generator=torch.Generator().manual_seed(0))[:limit]]
    folders = [path.relative_to(root).parts[0] if path.parent != root else "" for path in paths]
    names = {name: number for number, name in enumerate(sorted(set(folders)))}
    images = torch.stack([read_image(path, shape[0], (shape[1], shape[2])) for path in paths])
    return Pool(images, torch.tensor([names[folder] for folder in folders]), list(names))


def pool_from_data(data: LightningDataModule, shape: torch.Size, limit: int) -> Pool:
    """From a DataModule's training images, before any augmentation where it keeps them apart as `train_set`."""
    source = getattr(data, "train_set", None)
    if hasattr(source, "__getitems__"):
        batches = (source.__getitems__(rows.tolist()) for rows in torch.arange(len(source)).split(1000))  # type: ignore[union-attr,arg-type]
    else:
        batches = iter(data.train_dataloader())
    images, groups = [], []
    for batch in batches:
        inputs, labels = inputs_and_labels(batch)
        check_inputs(inputs, (0, 1))
        images.append(_fitted(inputs.cpu(), shape))
        groups.append(torch.zeros(len(inputs), dtype=torch.long) if labels is None else labels.cpu())
        if sum(map(len, images)) >= limit:
            break
    return Pool(torch.cat(images)[:limit], torch.cat(groups)[:limit], list(getattr(data, "class_names", ())))


def _fitted(images: Tensor, shape: torch.Size) -> Tensor:
    if images.shape[1] != shape[0]:
        images = images.mean(1, keepdim=True).expand(-1, shape[0], -1, -1)
    if images.shape[2:] != shape[1:]:
        images = F.interpolate(images, shape[1:], mode="bilinear", antialias=True)
    return (255 * images).round().clamp(0, 255).to(torch.uint8)
