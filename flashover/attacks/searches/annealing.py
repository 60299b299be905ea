"""Step sizes that fall with a row's age."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Annealing(NamedTuple):
    """A run of `steps`, whose size goes from `first` to `last`."""

    steps: int
    first: float
    last: float

    def cosine(self, age: Tensor) -> Tensor:
        return self.last + (self.first - self.last) / 2 * (1 + torch.cos(age * (math.pi / max(1, self.steps - 1))))

    def quadratic(self, age: Tensor) -> Tensor:
        """More of the steps are small than on the cosine, which a rugged loss needs to come to rest."""
        return self.last + (self.first - self.last) * (1 - age / max(1, self.steps - 1)) ** 2

    def geometric(self, age: Tensor) -> Tensor:
        return self.first * torch.exp(age * (math.log(self.last / self.first) / max(1, self.steps - 1)))

    def times(self, factor: float, least: int = 2) -> "Annealing":
        """With that many times the steps."""
        return self._replace(steps=max(least, round(self.steps * factor)))
