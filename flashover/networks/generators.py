"""Generators for AdvExGAN. Each maps images, and a class for each, to perturbations in [−1, 1]."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flashover.errors import require
from flashover.networks.deep import Residual, conv_norm

_LEAK = 0.2


class FlatGenerator(nn.Module):
    """The published one: eight bias-free convolutions at full resolution. It ignores the class.

    Args:
        channels: The images' channels.
        width: The channels of the hidden layers.
    """

    def __init__(self, channels: int = 3, width: int = 100) -> None:
        super().__init__()
        self.channels, self.width = channels, width
        self.layers = nn.Sequential()
        for before, kernel in ((channels, 3), *[(width, 3)] * 5, (width, 1)):
            self.layers.extend([nn.Conv2d(before, width, kernel, padding=kernel // 2, bias=False), nn.LeakyReLU(0.2)])
        self.layers.extend([nn.Conv2d(width, channels, 1, bias=False), nn.Tanh()])

    def forward(self, images: Tensor, classes: Tensor) -> Tensor:
        return self.layers(2 * images - 1)


class ConditionalGenerator(nn.Module):
    """An encoder-decoder that is told the class to leave, or to reach, and learns a pattern for each.

    Args:
        input_shape: Channels, height and width.
        classes: The number of classes.
        width: The channels at half resolution; there are twice as many at a quarter.
        hidden: The size of a dense layer that lets every part of the output see the whole image, or 0 for none. It is
            what follows a classifier with dense layers, and its weights grow with the image's area.
    """

    def __init__(
        self, input_shape: tuple[int, int, int] = (3, 32, 32), classes: int = 10, width: int = 32, hidden: int = 0
    ) -> None:
        super().__init__()
        self.input_shape, self.classes, self.width, self.hidden = tuple(input_shape), classes, width, hidden
        channels, height, across = input_shape
        half = (-(-height // 2), -(-across // 2))
        self.patterns = nn.Parameter(0.5 * torch.randn(classes, width, *half))
        self.stem = conv_norm(channels, width, 3, 2)
        self.deep = nn.Sequential(
            conv_norm(width, 2 * width, 3, 2), Residual(2 * width, 2 * width), conv_norm(2 * width, width, 1)
        )
        if hidden:
            values = width * -(-height // 4) * -(-across // 4)
            self.gather, self.of_class = nn.Linear(values, hidden), nn.Embedding(classes, hidden)
            self.spread = nn.Sequential(
                *(nn.LayerNorm(hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.LayerNorm(hidden), nn.ReLU()),
                nn.Linear(hidden, values),
            )
        # The closing BatchNorm keeps tanh from saturating or dying early.
        self.decode = nn.Sequential(conv_norm(width, width), conv_norm(width, 4 * channels, relu=False))

    def forward(self, images: Tensor, classes: Tensor) -> Tensor:
        require(
            images.shape[1:] == self.input_shape,
            f"The generator takes shape {list(self.input_shape)}, and the images have {list(images.shape[1:])}.",
        )
        near = self.stem(2 * images - 1)
        near = near + self.patterns[classes].to(near.dtype)
        far = self.deep(near)
        if self.hidden:
            far = far + self.spread(self.gather(far.flatten(1)) + self.of_class(classes).to(far.dtype)).view(far.shape)
        blocks = self.decode(near + F.interpolate(far, near.shape[2:]))
        raw = 3 * F.pixel_shuffle(blocks, 2)[:, :, : images.shape[2], : images.shape[3]]
        # Some gradient goes straight through, or a saturated value could never change its sign.
        return torch.tanh(raw) + _LEAK * (raw - raw.detach())
