"""Adam with separate moments for each row."""

import torch
from torch import Tensor

from flashover.engine.rows import Rows


def reset(rows: Rows) -> None:
    rows.mean = rows.square = torch.zeros_like(rows.clean)


def moments(rows: Rows, gradient: Tensor, betas: tuple[float, float], floor: float) -> tuple[Tensor, Tensor]:
    """Updates the moments. Returns the mean gradient and each pixel's pace, whose product is Adam's step."""
    # These weights give the bias-corrected averages directly.
    first, second = (((1 - beta) / (1 - beta ** (rows.age + 1.0))).to(gradient.dtype) for beta in betas)
    rows.mean = rows.mean.lerp(gradient, first)
    rows.square = rows.square.lerp(gradient * gradient, second)
    return rows.mean, (rows.square + floor**2).rsqrt_()


def descend(rows: Rows, point: Tensor, gradient: Tensor, rate: float) -> Tensor:
    return point.addcmul(*moments(rows, gradient, (0.9, 0.999), 1e-8), value=-rate)
