"""Small classifiers."""

import math

import torch
from torch import Tensor, nn

from flashover.networks.normalised import ImageClassifier


class ByteDropout(nn.Dropout):
    """On a CPU, where drawing is slow, spends one random byte on each unit; so `p` is rounded to 256ths."""

    def forward(self, x: Tensor) -> Tensor:
        dropped = round(256 * self.p)
        if not (self.training and x.is_cpu and 0 < dropped < 256):
            return super().forward(x)
        words = torch.empty(-(-x.numel() // 8), dtype=torch.int64).random_(-(2**63), None)
        kept = words.view(torch.uint8)[: x.numel()].view(x.shape) >= dropped
        return x * kept.to(x.dtype).mul_(256 / (256 - dropped))


class FCNet(ImageClassifier):
    """Dense layers of 512, 256 and 128.

    Args:
        input_shape: Channels, height and width.
        classes: The number of outputs.
        dropout: The share of units dropped after each hidden layer.
    """

    def __init__(self, input_shape: tuple[int, int, int] = (1, 28, 28), classes: int = 10, dropout: float = 0.3):
        super().__init__(input_shape, classes)
        self.dropout = dropout
        self.layers = nn.Sequential(nn.Flatten())
        for before, after in ((math.prod(input_shape), 512), (512, 256), (256, 128)):
            self.layers.extend([nn.Linear(before, after), nn.ReLU(), ByteDropout(dropout)])
        self.layers.append(nn.Linear(128, classes))


class CNNet(ImageClassifier):
    """Two 3×3 convolutions of 32 and 64, a pool, and a dense layer of 128.

    Args:
        input_shape: Channels, height and width.
        classes: The number of outputs.
        dropout: The share of units dropped before the last layer; half as many are dropped after the pool.
        batch_norm: Adds BatchNorm after each convolution.
    """

    def __init__(
        self,
        input_shape: tuple[int, int, int] = (1, 28, 28),
        classes: int = 10,
        dropout: float = 0.5,
        batch_norm: bool = False,
    ) -> None:
        super().__init__(input_shape, classes)
        self.dropout, self.batch_norm = dropout, batch_norm
        channels, height, width = input_shape
        norm = nn.BatchNorm2d if batch_norm else nn.Identity
        self.layers = nn.Sequential(
            *(nn.Conv2d(channels, 32, 3), norm(32), nn.ReLU(inplace=True)),
            # Pooling before the ReLU gives the same values for a quarter of the work.
            *(nn.Conv2d(32, 64, 3), norm(64), nn.MaxPool2d(2), nn.ReLU(), nn.Flatten(), ByteDropout(dropout / 2)),
            *(nn.Linear(64 * (height // 2 - 2) * (width // 2 - 2), 128), nn.ReLU(), ByteDropout(dropout)),
            nn.Linear(128, classes),
        )


class LeNet(ImageClassifier):
    """LeNet-5 with ReLU and max-pooling.

    Args:
        input_shape: Channels, height and width.
        classes: The number of outputs.
        widths: The channels of the two convolutions.
    """

    def __init__(
        self, input_shape: tuple[int, int, int] = (3, 32, 32), classes: int = 10, widths: tuple[int, int] = (6, 16)
    ) -> None:
        super().__init__(input_shape, classes)
        self.widths = first, second = widths
        channels, height, width = input_shape
        self.layers = nn.Sequential(
            *(nn.Conv2d(channels, first, 5), nn.MaxPool2d(2), nn.ReLU()),
            *(nn.Conv2d(first, second, 5), nn.MaxPool2d(2), nn.ReLU(), nn.Flatten()),
            *(nn.Linear(second * (height // 4 - 3) * (width // 4 - 3), 120), nn.ReLU()),
            *(nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, classes)),
        )


class TwoScaleNet(ImageClassifier):
    """The mean of a fine and a coarse CNN, with GELU: a student whose gradients are smooth, and so carry over.

    Args:
        input_shape: Channels, height and width.
        classes: The number of outputs.
        width: The channels of each first convolution; each second has twice as many.
    """

    def __init__(self, input_shape: tuple[int, int, int] = (1, 28, 28), classes: int = 10, width: int = 16) -> None:
        super().__init__(input_shape, classes)
        self.width, (channels, height, across) = width, input_shape

        def head(positions: int) -> list[nn.Module]:
            hidden = nn.Linear(2 * width * positions, 128)
            return [nn.MaxPool2d(2), nn.GELU(), nn.Flatten(), hidden, nn.GELU(), nn.Linear(128, classes)]

        fine = nn.Sequential(nn.Conv2d(channels, width, 3), nn.GELU(), nn.Conv2d(width, 2 * width, 3))
        coarse = nn.Sequential(nn.Conv2d(channels, width, 5, padding=2), nn.MaxPool2d(2), nn.GELU())
        fine.extend(head((height // 2 - 2) * (across // 2 - 2)))
        coarse.extend([nn.Conv2d(width, 2 * width, 3, padding=1), *head((height // 4) * (across // 4))])
        self.layers = nn.Sequential(_Mean([fine, coarse]))


class _Mean(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:
        return torch.stack([member(x) for member in self]).mean(0)
