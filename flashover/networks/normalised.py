"""Normalisation inside the network, so that attacks work in pixel units."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from flashover.errors import InputError, require

# MNIST's statistics for one channel, CIFAR-10's for three.
_STATISTICS = {1: ((0.1307,), (0.3081,)), 3: ((0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616))}


class Normalise(nn.Module):
    """(x − mean) / std for each channel."""

    shift: Tensor
    scale: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        require(len(mean) == len(std) and min(std) > 0, "mean and std need one value a channel, with std above zero.")
        self.mean, self.std = list(mean), list(std)
        self.register_buffer("shift", torch.tensor(self.mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("scale", torch.tensor(self.std).view(-1, 1, 1), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.shift) / self.scale

    def undo(self, x: Tensor) -> Tensor:
        return x * self.scale + self.shift


class Normalised(nn.Module):
    """Lets a network that was trained on normalised images take pixels in [0, 1].

    Args:
        network: The network.
        mean: What its training subtracted from each channel.
        std: What its training divided each channel by.
    """

    def __init__(self, network: nn.Module, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.mean, self.std = list(mean), list(std)
        self.normalise, self.network = Normalise(mean, std), network

    def forward(self, x: Tensor) -> Any:
        return self.network(self.normalise(x))


class ImageClassifier(nn.Module):
    """A stack of layers behind a normalisation, for images in [0, 1] of one shape."""

    layers: nn.Sequential
    starts_untrained = True

    def __init__(self, input_shape: tuple[int, int, int], classes: int) -> None:
        super().__init__()
        self.input_shape, self.classes = tuple(input_shape), classes
        self.normalise = Normalise(*_STATISTICS.get(input_shape[0], ((0.5,), (0.25,))))

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[1:] != self.input_shape:
            raise InputError(
                f"The network does not fit the data: {type(self).__name__} was built with input_shape "
                f"{list(self.input_shape)}, and the images have shape {list(x.shape[1:])}."
            )
        return self.layers(self.normalise(x))  # type: ignore[no-any-return]
