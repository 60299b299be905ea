"""Adam with separate moments for each row."""

import torch
from torch import Tensor

from flashover.engine.rows import Stepped


class AdamRows(Stepped):
    first_moment: Tensor
    second_moment: Tensor


def reset(rows: AdamRows) -> None:
    rows.first_moment = rows.second_moment = torch.zeros_like(rows.clean)


def moments(rows: AdamRows, gradient: Tensor, betas: tuple[float, float], floor: float) -> tuple[Tensor, Tensor]:
    """Updates the moments. Returns the mean gradient and each pixel's pace, whose product is Adam's step."""
    # These weights give the bias-corrected averages directly.
    first, second = (((1 - beta) / (1 - beta ** (rows.age + 1.0))).to(gradient.dtype) for beta in betas)
    rows.first_moment = rows.first_moment.lerp(gradient, first)
    rows.second_moment = rows.second_moment.lerp(gradient * gradient, second)
    return rows.first_moment, (rows.second_moment + floor**2).rsqrt_()


def descend(rows: AdamRows, point: Tensor, gradient: Tensor, rate: float) -> Tensor:
    return point.addcmul(*moments(rows, gradient, (0.9, 0.999), 1e-8), value=-rate)
