"""Image files as people save them, read into tensors of one shape."""

import os
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from flashover.errors import InputError, require

_SUFFIXES = frozenset(
    {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".avif"}
)


def visible(path: Path, root: Path) -> bool:
    """False for what operating systems and notebooks leave behind."""
    return not any(part.startswith((".", "__MACOSX")) for part in path.relative_to(root).parts)


def files_under(root: Path, suffixes: frozenset[str], what: str) -> list[Path]:
    require(root.is_dir(), f"There is no folder at {root}.")
    walked = (Path(folder, name) for folder, _, names in os.walk(root, followlinks=True) for name in names)
    paths = sorted(path for path in walked if path.suffix.lower() in suffixes and visible(path, root))
    require(paths, f"There are no {what} in {root}.")
    return paths


def image_files(root: Path) -> list[Path]:
    return files_under(root, _SUFFIXES, "images")


def read_image(path: Path, channels: int, size: tuple[int, int] | None) -> Tensor:
    """uint8 pixels, upright, and scaled then cropped round the centre to `size` (height, width)."""
    try:
        with Image.open(path) as opened:
            image = ImageOps.exif_transpose(opened)
            if image.mode.startswith("I"):  # Pillow would clip 16 bits to 255
                image = Image.fromarray((np.asarray(image).clip(0, 65535) / 257).round().astype(np.uint8))
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            image = image.convert("L" if channels == 1 else "RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"The image {path} cannot be read: {error}") from error
    if size is not None and image.size != size[::-1]:
        image = ImageOps.fit(image, size[::-1], Image.Resampling.BICUBIC)
    return torch.from_numpy(np.array(image)).view(image.height, image.width, channels).permute(2, 0, 1)
