"""How far apart two scores must be for the difference to be real. All values are columns."""

import torch
from torch import Tensor


def spread(logits: Tensor) -> Tensor:
    """The scale of a row's logits, unmoved by a common offset or by a few masked classes."""
    return (logits.amax(1, keepdim=True) - logits.median(1, keepdim=True).values).nan_to_num(posinf=0)


def rounding_margin(logits: Tensor) -> Tensor:
    """A lead that survives the rounding of another batch size or device."""
    resolution = 2 * torch.finfo(logits.dtype).eps * logits.amax(1, keepdim=True).abs()
    return 1e-4 * spread(logits) + resolution + 1e-5
