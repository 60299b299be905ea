"""Data sets. Images are served as floats in [0, 1]; normalisation belongs in the network."""

from flashover.datamodules.arrays import Arrays
from flashover.datamodules.image_folder import ImageFolder, UnlabelledImages
from flashover.datamodules.public import CIFAR10, CIFAR100, MNIST, FashionMNIST, MNISTSample
from flashover.datamodules.speech import SpeechClips
from flashover.datamodules.table import Table

__all__ = [
    "CIFAR10",
    "CIFAR100",
    "MNIST",
    "Arrays",
    "FashionMNIST",
    "ImageFolder",
    "MNISTSample",
    "SpeechClips",
    "Table",
    "UnlabelledImages",
]
