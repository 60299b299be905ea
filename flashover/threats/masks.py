"""Which values an attack may change."""

from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor

from flashover.errors import InputError, require
from flashover.threats.features import broadcasts


def read_mask(mask: Any) -> Tensor:
    """From booleans or zeros and ones, or from an image file that is light where a pixel may change."""
    try:
        if isinstance(mask, str | Path):
            with Image.open(mask) as image:
                return pil_to_tensor(image.convert("L"))[0] > 127
        values = torch.as_tensor(mask)
    except (OSError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"The mask cannot be read: {error}") from error
    require(((values == 0) | (values == 1)).all(), "A mask must be true or 1 where a value may change, and else 0.")
    return values.bool()


def for_each_sample(mask: Tensor, inputs: Tensor) -> Tensor:
    """A mask that is shared or has a row for each sample, as (samples, features)."""
    require(
        broadcasts(mask.shape, inputs.shape),
        f"The mask has shape {tuple(mask.shape)}, which does not broadcast to the inputs' {tuple(inputs.shape)}. "
        "A mask for each sample needs as many axes as the inputs.",
    )
    return mask.to(inputs.device).expand(inputs.shape).reshape(len(inputs), -1)


def masks_of_batch(masks: Any, inputs: Tensor) -> Tensor:
    """Each row broadcasts against its own input, so that (samples, height, width) serves for every channel."""
    masks = read_mask(masks).cpu()
    given, missing = tuple(masks.shape), (1,) * (inputs.ndim - masks.ndim)
    masks = masks.reshape(*given[:1], *missing, *given[1:])
    require(
        given[:1] == inputs.shape[:1] and broadcasts(masks.shape, inputs.shape),
        f"The batch's masks have shape {given}, and its inputs {tuple(inputs.shape)}. It needs one for each input.",
    )
    return masks.expand(inputs.shape).clone()
