"""Image files as people save them, read into tensors of one shape."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from flashover.errors import InputError, require
from flashover.files import files_under

_USUAL = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".avif"}
# Images that Pillow reads only with a plugin, or not at all.
_FOREIGN = {".heic", ".heif", ".jxl", ".dcm", ".nii", ".exr", ".svg", ".eps", ".dng", ".cr2", ".cr3", ".nef", ".arw"}
# Pillow knows these by name, but they are data or films; and for EPS it would run Ghostscript.
_NOT_OPENED = {"EPS", "BUFR", "GRIB", "HDF5", "MPEG", "WMF"}


def image_files(root: Path) -> list[Path]:
    return files_under(root, _is_image, "images")


def _is_image(path: Path) -> bool:
    if path.suffix.lower() in _USUAL:
        return True
    try:
        with _opened(path):
            return True
    except (OSError, ValueError, Image.DecompressionBombError):
        require(
            path.suffix.lower() not in _FOREIGN, f"The image {path} is in a format that cannot be read; convert it."
        )
        return False


def _opened(path: Path) -> Image.Image:
    Image.init()
    return Image.open(path, formats=[name for name in Image.OPEN if name not in _NOT_OPENED])


def read_image(path: Path, channels: int, framing: tuple[int, int] | Callable[[Image.Image], Tensor] | None) -> Tensor:
    """uint8 pixels, upright; scaled and cropped round the centre to (height, width), or by a model's own function."""
    try:
        with _opened(path) as opened:
            image = ImageOps.exif_transpose(opened)
            if image.mode.startswith(("I", "F")):  # Pillow would clip these to 255
                image = _in_8_bits(image, sixteen=image.mode.startswith("I;16") or opened.format in ("PNG", "PPM"))
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            image = image.convert("L" if channels == 1 else "RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"The image {path} cannot be read: {error}") from error
    if callable(framing):
        return framing(image)
    if framing is not None and image.size != framing[::-1]:
        image = ImageOps.fit(image, framing[::-1], Image.Resampling.BICUBIC)
    return torch.from_numpy(np.array(image)).view(image.height, image.width, channels).permute(2, 0, 1)


def _in_8_bits(image: Image.Image, *, sixteen: bool) -> Image.Image:
    """Floats and 32-bit integers have no agreed white, so only the usual scales are read, and the rest refused."""
    values = np.asarray(image).astype(np.float64)
    low, high, whole = values.min(), values.max(), bool((values == values.round()).all())
    if image.mode == "F" and high <= 1.001:
        white = 1
    elif high <= 255 and not sixteen and (whole or high > 127):
        white = 255
    else:
        white = 65535
    readable = -0.001 <= low <= high <= 1.001 * white and (white < 65535 or high > 255 or high == 0)
    require(
        readable and (white < 65535 or whole),
        f"its values run from {low:g} to {high:g}, which does not say what is white. Save it in 8 bits.",
    )
    return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
