"""ImageNet's classic architectures, with the 3×3 stems that suit 32-pixel images."""

import torch
from torch import Tensor, nn

from flashover.networks.normalised import ImageClassifier


def conv_norm(before: int, after: int, kernel: int = 3, stride: int = 1, *, relu: bool = True) -> nn.Sequential:
    block = nn.Sequential(nn.Conv2d(before, after, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(after))
    return block.append(nn.ReLU(inplace=True)) if relu else block


def _head(features: int, classes: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(features, classes)]


class VGG16(ImageClassifier):
    """Thirteen convolutions with BatchNorm, and one dense layer.

    Args:
        input_shape: Channels, height and width.
        classes: The number of outputs.
        width: The channels of the first stage; the last has eight times as many.
    """

    def __init__(self, input_shape: tuple[int, int, int] = (3, 32, 32), classes: int = 10, width: int = 64) -> None:
        super().__init__(input_shape, classes)
        self.width, self.layers, before = width, nn.Sequential(), input_shape[0]
        for times, depth in ((1, 2), (2, 2), (4, 3), (8, 3), (8, 3)):
            after = times * width
            self.layers.extend([conv_norm(after if n else before, after) for n in range(depth)])
            self.layers.append(nn.MaxPool2d(2, ceil_mode=True))
            before = after
        self.layers.extend(_head(before, classes))


class Inception(nn.Module):
    def __init__(self, before: int, one: int, to_three: int, three: int, to_five: int, five: int, pooled: int) -> None:
        super().__init__()
        self.after = one + three + five + pooled
        self.branches = nn.ModuleList(
            [
                conv_norm(before, one, 1),
                nn.Sequential(conv_norm(before, to_three, 1), conv_norm(to_three, three, 3)),
                nn.Sequential(conv_norm(before, to_five, 1), conv_norm(to_five, five, 5)),
                nn.Sequential(nn.MaxPool2d(3, 1, 1), conv_norm(before, pooled, 1)),
            ]
        )

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([branch(x) for branch in self.branches], 1)


_INCEPTION_STAGES = (
    ((64, 96, 128, 16, 32, 32), (128, 128, 192, 32, 96, 64)),
    (
        (192, 96, 208, 16, 48, 64),
        (160, 112, 224, 24, 64, 64),
        (128, 128, 256, 24, 64, 64),
        (112, 144, 288, 32, 64, 64),
        (256, 160, 320, 32, 128, 128),
    ),
    ((256, 160, 320, 32, 128, 128), (384, 192, 384, 48, 128, 128)),
)


class GoogLeNet(ImageClassifier):
    """The nine Inception blocks of Szegedy et al. (2015), with BatchNorm.

    Args:
        input_shape: Channels, height and width.
        classes: The number of outputs.
        width: The channels of the first block's 1×1 branch; every layer is scaled with it.
    """

    def __init__(self, input_shape: tuple[int, int, int] = (3, 32, 32), classes: int = 10, width: int = 64) -> None:
        super().__init__(input_shape, classes)
        self.width, self.layers, before = width, nn.Sequential(conv_norm(input_shape[0], 3 * width)), 3 * width
        for number, stage in enumerate(_INCEPTION_STAGES):
            if number:
                self.layers.append(nn.MaxPool2d(3, 2, 1))
            for widths in stage:
                self.layers.append(block := Inception(before, *(-(-published * width // 64) for published in widths)))
                before = block.after
        self.layers.extend(_head(before, classes))


class Residual(nn.Module):
    def __init__(self, before: int, after: int, stride: int = 1) -> None:
        super().__init__()
        self.branch = nn.Sequential(conv_norm(before, after, 3, stride), conv_norm(after, after, relu=False))
        self.skip = nn.Identity() if (before, stride) == (after, 1) else conv_norm(before, after, 1, stride, relu=False)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu_(self.branch(x) + self.skip(x))


class ResNet18(ImageClassifier):
    """Four stages of two residual blocks.

    Args:
        input_shape: Channels, height and width.
        classes: The number of outputs.
        width: The channels of the first stage; each later one doubles them.
    """

    def __init__(self, input_shape: tuple[int, int, int] = (3, 32, 32), classes: int = 10, width: int = 64) -> None:
        super().__init__(input_shape, classes)
        self.width = width
        self.layers = nn.Sequential(conv_norm(input_shape[0], width), Residual(width, width), Residual(width, width))
        for before in (width, 2 * width, 4 * width):
            self.layers.extend([Residual(before, 2 * before, 2), Residual(2 * before, 2 * before)])
        self.layers.extend(_head(8 * width, classes))


class ResNet8(ImageClassifier):
    """Three stages, two residual blocks and eight layers: a small network that learns in few epochs.

    Args:
        input_shape: Channels, height and width.
        classes: The number of outputs.
        width: The channels of the first stage; each later one doubles them.
    """

    def __init__(self, input_shape: tuple[int, int, int] = (3, 32, 32), classes: int = 10, width: int = 64) -> None:
        super().__init__(input_shape, classes)
        self.width = width
        self.layers = nn.Sequential(
            *(conv_norm(input_shape[0], width), nn.MaxPool2d(2), conv_norm(width, 2 * width)),
            *(Residual(2 * width, 2 * width), nn.MaxPool2d(2), conv_norm(2 * width, 4 * width)),
            *(Residual(4 * width, 4 * width), *_head(4 * width, classes)),
        )
