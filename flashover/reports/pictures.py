"""Grids of captioned images. Pillow draws them, in a twentieth of the time that Matplotlib takes."""

import textwrap
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

import matplotlib
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from flashover.evaluation.names import short_class_name
from flashover.evaluation.records import Answer, AttackRecords, Record
from flashover.metrics.evidence import norm_name
from flashover.reports.units import distance_text

_SIDE, _GAP, _LINE, _PADDING, _MARGIN = 112, 8, 14, 6, 28
_LONGEST_CAPTION = 400


@cache
def _font() -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), 11)


def _tile(image: Tensor) -> Image.Image:
    pixels = image.detach().reshape(-1, *image.shape[-2:]).expand(3, -1, -1).permute(1, 2, 0)
    tile = Image.fromarray((255 * pixels.float().clamp(0, 1)).round().byte().cpu().numpy())
    zoom = _SIDE / max(tile.size)
    size = max(1, round(zoom * tile.width)), max(1, round(zoom * tile.height))
    return tile.resize(size, Image.Resampling.NEAREST if zoom >= 1 else Image.Resampling.BOX)


def _wrapped(text: str) -> list[str]:
    """Lines that fit under a tile, broken between words where there are any."""
    lines = []
    for paragraph in text[:_LONGEST_CAPTION].splitlines():
        for width in range(24, 0, -1):
            fitted = textwrap.wrap(paragraph.replace("/", "/ ") if len(paragraph) > width else paragraph, width)
            if all(_font().getlength(line) <= _SIDE for line in fitted):
                break
        lines += [line.replace("/ ", "/") for line in fitted]
    return lines


def _strip(lines: Sequence[str], height: int) -> Image.Image:
    strip = Image.new("RGB", (_SIDE, height), "white")
    for number, line in enumerate(reversed(lines)):
        ImageDraw.Draw(strip).text((_SIDE / 2, height - 5 - number * _LINE), line, "black", _font(), "ms")
    return strip


def picture_grid(rows: Mapping[str, Sequence[tuple[Tensor, str]]]) -> Image.Image:
    """Named rows of captioned images in [0, 1]."""
    captions = {name: [_wrapped(caption) for _, caption in row] for name, row in rows.items()}
    heights = {name: _PADDING + _LINE * max(1, *map(len, lines)) for name, lines in captions.items()}
    across, top = _SIDE + _GAP, 0
    size = _MARGIN + across * max(map(len, rows.values())), sum(heights.values()) + across * len(rows)
    grid = Image.new("RGB", size, "white")
    for name, row in rows.items():
        below = top + heights[name]
        grid.paste(_strip([name], _PADDING + _LINE).rotate(90, expand=True), (2, below))
        for column, ((image, _), lines) in enumerate(zip(row, captions[name], strict=True)):
            left, tile = _MARGIN + column * across, _tile(image)
            grid.paste(_strip(lines, heights[name]), (left, top))
            grid.paste(tile, (left + (_SIDE - tile.width) // 2, below))
        top = below + across
    return grid


def amplified(delta: Tensor) -> tuple[Tensor, str]:
    """A perturbation stretched to fill [0, 1] round mid-grey, and by how much."""
    gain = 0.5 / max(float(delta.abs().max()), 1e-9)
    return 0.5 + gain * delta, f"×{float(f'{gain:.3g}'):g}"


def _painted(classes: Tensor) -> Tensor:
    """A map of classes, each in a colour that is far from those of its neighbours in number."""
    colours = matplotlib.colormaps["turbo"]((0.1 + 0.382 * classes.cpu().numpy()) % 1)
    return Tensor(colours[..., :3]).permute(2, 0, 1)


def _caption(attack: AttackRecords, answer: Answer) -> str:
    """A class, or the labels that hold. Maps and embeddings have no words."""
    if isinstance(answer, list) and set(answer) <= {0, 1}:
        return ", ".join(short_class_name(attack, label) for label, holds in enumerate(answer) if holds) or "none"
    return short_class_name(attack, answer) if isinstance(answer, int) else ""


def example_grid(
    attack: AttackRecords, examples: Sequence[tuple[Record, Tensor, Tensor]], maps: Sequence[Sequence[Tensor]] = ()
) -> Image.Image:
    """From each example's record, clean image and adversarial image; and a segmentation model's maps for the two."""
    has_maps = any(map(len, maps))
    rows: dict[str, list[tuple[Tensor, str]]] = {"clean": [], "perturbation": [], "adversarial": []}
    for record, clean, adversarial in examples:
        source, norm = record.extra.get("source", f"sample {record.index}"), attack.evidence.norm
        change, gain = amplified(adversarial - clean)
        answers = record.clean_prediction, record.adversarial_prediction
        before, after = ("" if has_maps else _caption(attack, answer) for answer in answers)
        rows["clean"].append((clean, f"{source}\n{before}"))
        size = f"{norm_name(norm)} {distance_text(record.distance, norm, [attack])}"
        rows["perturbation"].append((change, f"{size}\nshown {gain}"))
        rows["adversarial"].append((adversarial, after))
    for name, painted in zip(("clean map", "adversarial map"), zip(*maps, strict=True), strict=False):
        rows[name] = [(_painted(classes), "") for classes in painted]
    return picture_grid(rows)
