"""Opening data that the user names in one piece of text, or holds in any usual form."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from flashover.datamodules.arrays import Arrays
from flashover.datamodules.image_folder import ImageFolder, UnlabelledImages
from flashover.datamodules.loaders import evaluation_loader
from flashover.datamodules.own_data import OwnData
from flashover.datamodules.public import CIFAR10, CIFAR100, MNIST, FashionMNIST, MNISTSample
from flashover.datamodules.table import Table
from flashover.datamodules.tensors import Images
from flashover.errors import require
from flashover.files import local_path
from flashover.goals import Goal
from flashover.images import image_files
from flashover.networks.descriptions import constructor_parameters

_PUBLIC: dict[str, Any] = {
    kind.__name__.lower(): kind for kind in (MNIST, FashionMNIST, CIFAR10, CIFAR100, MNISTSample)
}
_FILES: dict[str, Any] = {".npz": Arrays, ".csv": Table, ".tsv": Table}
_BATCH_SIZE = 64


def open_data(source: str | Path, goal: Goal | None = None, **options: Any) -> LightningDataModule:
    """From a data set's name, a folder of images, or a file. `options` are the DataModule's, such as `root`.

    Subfolders name classes, unless the `goal` has none.
    """
    path, name = local_path(source), str(source).lower().replace("-", "").replace("_", "")
    # A download leaves a folder with the data set's name, which holds no images.
    if name in _PUBLIC and not (path.is_dir() and any(path.rglob("*.[pPjJ][nNpP]*[gG]"))):
        kind, given = _PUBLIC[name], {}
    else:
        known = ", ".join(kind.__name__ for kind in _PUBLIC.values())
        require(path.exists(), f"There is no file or folder at {source}, and it is none of {known}.")
        flat = (
            path.is_file()
            or (goal and not goal.has_classes)
            or all(image.parent == path for image in image_files(path))
        )
        kind, given = _FILES.get(path.suffix.lower(), UnlabelledImages if flat else ImageFolder), {"root": str(path)}
    misplaced = sorted(options.keys() - constructor_parameters(kind).keys() | options.keys() & given.keys())
    require(not misplaced, f"{', '.join(misplaced)} does not apply to {source}.")
    return kind(**given, **options)


def batches_of(data: Any, model: object) -> Iterable[Any]:
    """The test batches of a DataModule, a Dataset, a tuple of arrays, or whatever yields batches already."""
    if isinstance(data, LightningDataModule):
        if isinstance(data, OwnData) and isinstance(model, nn.Module):
            data.serve(model)
        tests = is_overridden("test_dataloader", data)
        data.prepare_data()
        data.setup("test" if tests else "validate")
        loaders = data.test_dataloader() if tests else data.val_dataloader()
        loaders = loaders if isinstance(loaders, list | tuple) else [loaders]
        require(len(loaders) == 1, f"The DataModule has {len(loaders)} dataloaders to test on. Pass one of them.")
        return loaders[0]
    arrays = data if isinstance(data, tuple | list) else (data,)
    if arrays and all(isinstance(array, Tensor | np.ndarray) for array in arrays):
        tensors = [torch.as_tensor(array) for array in arrays]
        require(len({len(each) for each in tensors}) == 1, "The inputs and the labels differ in their numbers.")
        data = TensorDataset(*tensors)
    if isinstance(data, Images):
        return evaluation_loader(data, _BATCH_SIZE)
    if isinstance(data, Dataset):
        return DataLoader(data, _BATCH_SIZE, generator=torch.Generator())
    require(isinstance(data, Iterable), f"A {type(data).__name__} is no dataloader, Dataset, DataModule or tuple.")
    return data
