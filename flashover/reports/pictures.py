"""Grids of captioned images. Pillow draws them, in a twentieth of the time that Matplotlib takes."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

import matplotlib
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from flashover.evaluation.records import AttackRecords, Record

_SIDE, _GAP, _CAPTION, _MARGIN = 112, 8, 20, 28


@cache
def _font() -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), 11)


def _tile(image: Tensor) -> Image.Image:
    pixels = image.detach().reshape(-1, *image.shape[-2:]).expand(3, -1, -1).permute(1, 2, 0)
    tile = Image.fromarray((255 * pixels.float().clamp(0, 1)).round().byte().cpu().numpy())
    zoom = _SIDE / max(tile.size)
    size = max(1, round(zoom * tile.width)), max(1, round(zoom * tile.height))
    return tile.resize(size, Image.Resampling.NEAREST if zoom >= 1 else Image.Resampling.BOX)


def _line(text: str) -> Image.Image:
    strip = Image.new("RGB", (_SIDE, _CAPTION), "white")
    ImageDraw.Draw(strip).text((_SIDE / 2, _CAPTION - 5), " ".join(text[:18].split()), "black", _font(), "ms")
    return strip


def picture_grid(rows: Mapping[str, Sequence[tuple[Tensor, str]]]) -> Image.Image:
    """Named rows of captioned images in [0, 1]."""
    across, down = _SIDE + _GAP, _CAPTION + _SIDE + _GAP
    grid = Image.new("RGB", (_MARGIN + across * max(map(len, rows.values())), down * len(rows)), "white")
    for number, (name, row) in enumerate(rows.items()):
        top = number * down
        grid.paste(_line(name).rotate(90, expand=True), (2, top + _CAPTION))
        for column, (image, caption) in enumerate(row):
            left, tile = _MARGIN + column * across, _tile(image)
            grid.paste(_line(caption), (left, top))
            grid.paste(tile, (left + (_SIDE - tile.width) // 2, top + _CAPTION))
    return grid


def amplified(delta: Tensor) -> tuple[Tensor, str]:
    """A perturbation stretched to fill [0, 1] round mid-grey, and by how much."""
    gain = 0.5 / max(float(delta.abs().max()), 1e-9)
    return 0.5 + gain * delta, f"×{gain:.3g}"


def example_grid(attack: AttackRecords, examples: Sequence[tuple[Record, Tensor, Tensor]]) -> Image.Image:
    """From each example's record, clean image and adversarial image."""
    return picture_grid(
        {
            "clean": [(clean, attack.class_name(record.clean_prediction)) for record, clean, _ in examples],
            "perturbation": [amplified(adversarial - clean) for _, clean, adversarial in examples],
            "adversarial": [(image, attack.class_name(record.adversarial_prediction)) for record, _, image in examples],
        }
    )
