"""Data sets. Images are served as floats in [0, 1]; normalisation belongs in the network."""

from flashover.datamodules.public import CIFAR10, MNIST, FashionMNIST, MNISTSample

__all__ = ["CIFAR10", "MNIST", "FashionMNIST", "MNISTSample"]
