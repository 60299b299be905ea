"""The variations of a queried image on which the student trains, drawn afresh for each image."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from flashover.errors import require


@dataclass(frozen=True)
class Views:
    """Every view keeps the answer that was given for the whole image.

    Args:
        shift: Moves an image by up to this many pixels each way.
        flip: Mirrors half of the images.
        rotate: Turns an image by up to this many degrees.
        zoom: Scales an image by up to this share.
        mixup: Blends pairs of images, and their losses, with weights from a Beta distribution of this parameter.
        low_resolution: E3's first stage: random crops of half the area or more, resized to this many pixels.
        low_resolution_share: The share of the epochs that the first stage takes.
        share: The share of each batch that is varied. The others are seen as they were asked, so that the student
            learns the victim's exact response, which is what makes attacks on it carry over.
        temperature: For the varied images, in place of the extraction's. A low one keeps little more than the class.
    """

    shift: float = 0.0
    flip: bool = False
    rotate: float = 0.0
    zoom: float = 0.0
    mixup: float = 0.0
    low_resolution: int | None = None
    low_resolution_share: float = 0.8
    share: float = 1.0
    temperature: float | None = None

    def __post_init__(self) -> None:
        require(min(self.shift, self.rotate, self.zoom, self.mixup) >= 0, "The sizes of views must be zero or more.")
        require(0 <= self.share <= 1, f"The share of views must be between 0 and 1, not {self.share}.")
        require(self.share == 1 or self.low_resolution is None, "With low_resolution, the share of views must be 1.")
        require(self.temperature is None or self.temperature > 0, "The temperature of views must be above zero.")

    def of(self, images: Tensor, progress: float) -> Tensor:
        def spread(limit: float | Tensor) -> Tensor:
            return limit * (2 * torch.rand(len(images), device=images.device) - 1)

        if self.flip:
            images = torch.where(spread(1).view(-1, 1, 1, 1) < 0, images.flip(3), images)
        height, width = images.shape[2:]
        if self.low_resolution is not None and progress < self.low_resolution_share:
            area, aspect = 0.75 + spread(0.25), spread(math.log(4 / 3)).exp()
            wide, tall = (area * aspect).sqrt().clamp_max(1), (area / aspect).sqrt().clamp_max(1)
            crop = [wide, 0 * wide, spread(1 - wide), 0 * tall, tall, spread(1 - tall)]
            return _resampled(images, crop, (self.low_resolution, self.low_resolution))
        if not (self.shift or self.rotate or self.zoom):
            return images
        angle, scale = spread(math.radians(self.rotate)), 1 + spread(self.zoom)
        cos, sin = scale * angle.cos(), scale * angle.sin()
        across, down = (2 * spread(self.shift).round() / side for side in (width, height))
        return _resampled(images, [cos, -sin, across, sin, cos, down], (height, width))

    def blend_weights(self, images: Tensor) -> Tensor:
        # On the host, since Apple's MPS cannot draw from a Dirichlet distribution.
        concentration = torch.full((len(images),), float(self.mixup), device="cpu")
        return torch.distributions.Beta(concentration, concentration, validate_args=False).sample().to(images)


def _resampled(images: Tensor, matrix: list[Tensor], size: tuple[int, int]) -> Tensor:
    grid = F.affine_grid(torch.stack(matrix, 1).view(-1, 2, 3), [*images.shape[:2], *size], align_corners=False)
    return F.grid_sample(images, grid, padding_mode="reflection", align_corners=False)
