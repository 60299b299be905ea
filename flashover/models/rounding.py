"""How far apart two scores must be for the difference to be real. All values are columns."""

import torch
from torch import Tensor


def spread(scores: Tensor) -> Tensor:
    """The scale of a row's scores, unmoved by a common offset or by a few masked classes."""
    # On a GPU, median() refuses deterministic mode.
    ranked = scores.flatten(1).topk(scores[0].numel() // 2 + 1).values
    return (ranked[:, :1] - ranked[:, -1:]).nan_to_num(posinf=0)


def rounding_margin(scores: Tensor, precision: float = 0.0) -> Tensor:
    """A lead that survives the rounding of another batch size or device, at the scores' own `precision` or worse."""
    precision = max(precision, torch.finfo(scores.dtype).eps)
    return 1e-4 * spread(scores) + 2 * precision * scores.flatten(1).amax(1, keepdim=True).abs() + 1e-5


def differ(a: Tensor, b: Tensor, precision: float, slack: float = 1) -> bool:
    """Whether two passes disagree by more than `slack` times rounding."""
    return bool(((a - b).flatten(1).abs() > slack * rounding_margin(a, precision)).any())
