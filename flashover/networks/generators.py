"""Generators for AdvExGAN. Each maps images, and a class for each, to perturbations in [−1, 1]."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flashover.errors import require
from flashover.networks.deep import Residual, conv_norm

_LEAK, _BOTTLENECK = 0.2, 16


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
    """

    def __init__(self, input_shape: tuple[int, int, int] = (3, 32, 32), classes: int = 10, width: int = 32) -> None:
        super().__init__()
        self.input_shape, self.classes, self.width = tuple(input_shape), classes, width
        channels, height, across = input_shape
        half = (-(-height // 2), -(-across // 2))
        self.patterns = nn.Parameter(0.5 * torch.randn(classes, width, *half))
        self.stem = conv_norm(channels, width, 3, 2)
        self.deep = nn.Sequential(
            conv_norm(width, 2 * width, 3, 2), Residual(2 * width, 2 * width), conv_norm(2 * width, width, 1)
        )
        # The closing BatchNorm keeps tanh from saturating or dying early.
        self.decode = nn.Sequential(conv_norm(width, width), conv_norm(width, 4 * channels, relu=False))

    def forward(self, images: Tensor, classes: Tensor) -> Tensor:
        _check_shape(images, self.input_shape)
        near = self.stem(2 * images - 1)
        near = near + self.patterns[classes].to(near.dtype)
        return _perturbation(self.decode(near + F.interpolate(self.deep(near), near.shape[2:])), images)


class GatedGenerator(nn.Module):
    """Shaped like a classifier's backward pass: a signal for the class runs down, gated by the image's features.

    It can therefore learn to follow a gradient's fine detail, which a plain decoder blurs.

    Args:
        input_shape: Channels, height and width.
        classes: The number of classes.
        width: The channels at half resolution; there are twice as many at a quarter.
        hidden: The size of the dense layers that see the whole image. Their weights grow with its area.
    """

    def __init__(
        self, input_shape: tuple[int, int, int] = (3, 32, 32), classes: int = 10, width: int = 48, hidden: int = 256
    ) -> None:
        super().__init__()
        self.input_shape, self.classes, self.width, self.hidden = tuple(input_shape), classes, width, hidden
        channels, height, across = input_shape
        values = _BOTTLENECK * -(-height // 4) * -(-across // 4)
        self.near, self.far = conv_norm(4 * channels, width), conv_norm(width, 2 * width, 5, 2)
        self.near_gate, self.far_gate = (conv_norm(n, n, 1, relu=False) for n in (width, 2 * width))
        self.gather = nn.Sequential(
            conv_norm(2 * width, _BOTTLENECK, 1), nn.Flatten(), nn.Linear(values, hidden), nn.LayerNorm(hidden)
        )
        self.of_class, self.dense = nn.Embedding(classes, hidden), nn.Linear(hidden, 2 * hidden)
        self.by_place, self.everywhere = nn.Linear(hidden, values), nn.Linear(hidden, 2 * width)
        self.to_far = conv_norm(_BOTTLENECK, 2 * width, 1, relu=False)
        self.to_near = conv_norm(2 * width, 4 * width, relu=False)
        self.to_image = conv_norm(width, 4 * channels, relu=False)

    def forward(self, images: Tensor, classes: Tensor) -> Tensor:
        _check_shape(images, self.input_shape)
        padded = F.pad(4 * images - 2, (0, -images.shape[3] % 4, 0, -images.shape[2] % 4))
        near = self.near(F.pixel_unshuffle(padded, 2))
        far = self.far(near)
        signal = _gated(*self.dense(F.relu(self.gather(far) + self.of_class(classes))).chunk(2, 1))
        places = self.by_place(signal).view(len(images), *far.shape[2:], -1).permute(0, 3, 1, 2)
        signal = _gated(self.to_far(places) + self.everywhere(signal)[..., None, None], self.far_gate(far))
        signal = _gated(F.pixel_shuffle(self.to_near(signal), 2), self.near_gate(near))
        return _perturbation(self.to_image(signal), images)


def _gated(signal: Tensor, gate: Tensor) -> Tensor:
    return signal * torch.sigmoid(2 * gate)


def _check_shape(images: Tensor, shape: tuple[int, ...]) -> None:
    require(
        images.shape[1:] == shape,
        f"The generator takes shape {list(shape)}, and the images have {list(images.shape[1:])}.",
    )


def _perturbation(blocks: Tensor, images: Tensor) -> Tensor:
    """From four channels at half resolution for each of the images'."""
    raw = 3 * F.pixel_shuffle(blocks, 2)[:, :, : images.shape[2], : images.shape[3]]
    # Some gradient goes straight through, or a saturated value could never change its sign.
    return torch.tanh(raw) + _LEAK * (raw - raw.detach())
