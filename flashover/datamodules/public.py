"""MNIST, Fashion-MNIST, CIFAR-10 and CIFAR-100."""

from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torchvision import datasets

from flashover.datamodules.in_memory import InMemoryData
from flashover.datamodules.tensors import Images
from flashover.errors import InputError, require

_CIFAR100_CLASSES = """
apple aquarium_fish baby bear beaver bed bee beetle bicycle bottle bowl boy bridge bus butterfly camel can castle
caterpillar cattle chair chimpanzee clock cloud cockroach couch crab crocodile cup dinosaur dolphin elephant flatfish
forest fox girl hamster house kangaroo keyboard lamp lawn_mower leopard lion lizard lobster man maple_tree motorcycle
mountain mouse mushroom oak_tree orange orchid otter palm_tree pear pickup_truck pine_tree plain plate poppy porcupine
possum rabbit raccoon ray road rocket rose sea seal shark shrew skunk skyscraper snail snake spider squirrel streetcar
sunflower sweet_pepper table tank telephone television tiger tractor train trout tulip turtle wardrobe whale
willow_tree wolf woman worm
"""


class TorchvisionData(InMemoryData):
    """A data set that torchvision downloads.

    Args:
        root: The folder that holds, or will hold, the files: the same as torchvision's `root`.
    """

    source: ClassVar[Any]
    expected: ClassVar[str]
    written_folders: ClassVar[dict[str, str]]
    """A checkpoint's `root` is used only if it holds this already, so that no file chooses where a download goes."""

    def __init__(self, root: str = "data", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        # Absolute, so that a checkpoint finds its data from any folder.
        self.root = str(Path(root).expanduser().absolute())

    def prepare_data(self) -> None:
        self.test_set  # noqa: B018

    def _fetched(self, train: bool) -> Any:
        try:
            return self.source(self.root, train=train, download=True)
        except (RuntimeError, OSError, EOFError, AssertionError) as error:
            raise InputError(
                f"{type(self).__name__} is not in {self.root}, or is damaged, and could not be downloaded. "
                f"Put {self.expected.format(root=self.root)}, or set `--data.root` to a folder that has them."
            ) from error


class MNIST(TorchvisionData):
    """Handwritten digits, 1×28×28 (LeCun, Cortes and Burges)."""

    source = datasets.MNIST
    class_names = tuple("0123456789")
    expected = "the four *-ubyte.gz files in {root}/MNIST/raw"
    written_folders: ClassVar = {"root": "MNIST/raw"}

    def read(self, train: bool) -> Images:
        dataset = self._fetched(train)
        return Images(dataset.data[:, None], dataset.targets)


class FashionMNIST(MNIST):
    """Clothes, 1×28×28 (Xiao, Rasul and Vollgraf)."""

    source = datasets.FashionMNIST
    class_names = tuple(datasets.FashionMNIST.classes)
    expected = "the four *-ubyte.gz files in {root}/FashionMNIST/raw"
    written_folders: ClassVar = {"root": "FashionMNIST/raw"}


class CIFAR10(TorchvisionData):
    """Photos, 3×32×32 (Krizhevsky), in the official Python or binary version."""

    source = datasets.CIFAR10
    class_names: Sequence[str] = (
        "airplane",
        "automobile",
        "bird",
        "cat",
        "deer",
        "dog",
        "frog",
        "horse",
        "ship",
        "truck",
    )
    expected = "the unpacked files in {root}/cifar-10-batches-py or {root}/cifar-10-batches-bin"
    written_folders: ClassVar = {"root": "cifar-10-batches-*"}
    padding = "reflect"
    # The binary version's folder, its training and test files, and the bytes of labels before each image.
    binary_folder, label_bytes = "cifar-10-batches-bin", 1
    binary_files = tuple(f"data_batch_{n}.bin" for n in range(1, 6)), ("test_batch.bin",)

    def read(self, train: bool) -> Images:
        binary, size = Path(self.root, self.binary_folder), self.label_bytes + 3 * 32 * 32
        if not binary.is_dir():
            dataset = self._fetched(train)
            images = torch.from_numpy(dataset.data).permute(0, 3, 1, 2).contiguous()
            return Images(images, torch.tensor(dataset.targets))
        paths = [binary / name for name in self.binary_files[not train]]
        for path in paths:
            require(path.is_file(), f"{path} is missing.")
            require(path.stat().st_size and path.stat().st_size % size == 0, f"{path} is cut off.")
        records = torch.from_numpy(np.concatenate([np.fromfile(path, np.uint8) for path in paths])).view(-1, size)
        labels, pixels = records.tensor_split([self.label_bytes], 1)
        return Images(pixels.reshape(-1, 3, 32, 32), labels[:, -1].long())


class CIFAR100(CIFAR10):
    """Photos in the 100 fine classes, 3×32×32 (Krizhevsky), in the official Python or binary version."""

    source = datasets.CIFAR100
    class_names = tuple(_CIFAR100_CLASSES.split())
    expected = "the unpacked files in {root}/cifar-100-python or {root}/cifar-100-binary"
    written_folders: ClassVar = {"root": "cifar-100-*"}
    binary_folder, label_bytes = "cifar-100-binary", 2
    binary_files = ("train.bin",), ("test.bin",)


class MNISTSample(InMemoryData):
    """The first 5,000 training and 1,000 test images of MNIST, which ship with Flashover."""

    class_names = MNIST.class_names

    def read(self, train: bool) -> Images:
        part = "train" if train else "test"
        with files(__package__).joinpath("mnist_sample.npz").open("rb") as file, np.load(file) as arrays:
            return Images(torch.from_numpy(arrays[f"x_{part}"])[:, None], torch.from_numpy(arrays[f"y_{part}"]).long())
