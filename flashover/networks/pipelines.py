"""A pretrained model's own preprocessing, parted into the framing of a photo and what then happens to its pixels.

An attack's budget applies between the two: to the pixels, in [0, 1], of the image that the model looks at.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from flashover.errors import require


@dataclass(frozen=True)
class Pipeline:
    scale_and_crop: Callable[[Any], Tensor]
    """The library's own, from a photo or a batch of floats to values from 0 to 255."""

    shape: tuple[int, ...]
    mean: Sequence[float]
    std: Sequence[float]
    channel_order: tuple[int, ...] | None = None

    def frame(self, image: Image.Image) -> Tensor:
        pixels = self.scale_and_crop(image).float().round().clamp(0, 255).to(torch.uint8)
        require(
            pixels.shape[-3:] == self.shape, "The model's pipeline gives images of several sizes; give --data.size."
        )
        return pixels.view(self.shape)

    def frame_batch(self, images: Tensor) -> Tensor:
        coloured = images.expand(-1, self.shape[0], -1, -1)
        return (self.scale_and_crop(255 * coloured.float()) / 255).to(images.dtype)

    def in_channel_order(self, images: Tensor) -> Tensor:
        return images if self.channel_order is None else torch.stack([images[:, c] for c in self.channel_order], 1)


def pipeline_of_processor(processor: Any, channels: int) -> Pipeline:
    """Measured on plain colours, since a processor may rescale, offset, normalise twice and swap channels."""
    colours = np.concatenate([np.zeros((1, channels)), 255 * np.eye(channels), np.full((1, channels), 51)])
    plain = [Image.fromarray(np.tile(colour, (64, 64, 1)).squeeze().astype(np.uint8)) for colour in colours]
    seen = processor(plain, return_tensors="pt").get("pixel_values")
    name = type(processor).__name__
    require(
        seen is not None and seen.ndim == 4, f"{name} does not give the model images, so cannot be attacked by name."
    )
    centres = seen[:, :, seen.shape[2] // 2, seen.shape[3] // 2].double()
    black, response, grey = centres[0], centres[1:-1] - centres[0], centres[-1]
    gain, source = response.max(0)
    separate = torch.allclose(gain, response.abs().sum(0), rtol=1e-4) and len(source.unique()) == channels
    require(
        separate and torch.allclose(grey, black + gain / 5, atol=1e-4 * float(gain.max())),
        f"{name} does more to an image than scale, crop and normalise it, so cannot be attacked by name.",
    )
    back = source.argsort()
    mean, std = ([round(value, 6) + 0.0 for value in values[back].tolist()] for values in (-black / gain, 1 / gain))
    order = None if source.tolist() == list(range(channels)) else tuple(source.tolist())
    return Pipeline(
        partial(_unnormalised, processor, mean, std, back.tolist()), tuple(seen.shape[1:]), mean, std, order
    )


def _unnormalised(processor: Any, mean: list[float], std: list[float], back: list[int], images: Any) -> Tensor:
    seen = processor(list(images) if isinstance(images, Tensor) else images, return_tensors="pt")["pixel_values"]
    return 255 * torch.stack([seen[:, c] * s + m for c, m, s in zip(back, mean, std, strict=True)], 1)
