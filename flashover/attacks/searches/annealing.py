"""Step sizes that fall with a row's age."""

import math

import torch
from torch import Tensor


def cosine(age: Tensor, steps: int, first: float, last: float) -> Tensor:
    return last + (first - last) / 2 * (1 + torch.cos(age * (math.pi / max(1, steps - 1))))


def geometric(age: Tensor, steps: int, first: float, last: float) -> Tensor:
    return first * torch.exp(age * (math.log(last / first) / max(1, steps - 1)))
