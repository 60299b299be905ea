"""The set of inputs that an attack may return."""

from dataclasses import dataclass

import torch
from torch import Tensor

from flashover.threats import norms
from flashover.threats.norms import Norm


@dataclass(frozen=True)
class Space:
    """A box, cut by a ball round each clean input when `eps` is set, and by a grid when `levels` is."""

    norm: Norm
    eps: float | None
    bounds: tuple[float, float]
    levels: int | None

    @property
    def width(self) -> float:
        return self.bounds[1] - self.bounds[0]

    def clip(self, x: Tensor) -> Tensor:
        return x.clamp(*self.bounds)

    def distance(self, x: Tensor, clean: Tensor) -> Tensor:
        return norms.size(x - clean, self.norm)

    def project(self, x: Tensor, clean: Tensor) -> Tensor:
        """Into the ball and the box."""
        assert self.eps is not None
        return norms.project(x - clean, self.eps, self.norm).add_(clean).clamp_(*self.bounds)

    def round(self, x: Tensor) -> Tensor:
        """The nearest grid point, bit for bit what reading an image file gives."""
        assert self.levels is not None
        top, low = self.levels - 1, self.bounds[0]
        return ((x - low) * (top / self.width)).round().clamp(0, top) / top * self.width + low

    def snap(self, x: Tensor, clean: Tensor) -> Tensor:
        """A grid point near `x` that stays inside the budget."""
        if self.levels is None:
            return x
        rounded = self.round(x)
        if self.eps is None:
            return rounded
        limit, delta = norms.with_rounding(self.eps, self.bounds), x - clean
        if self.norm == "linf":
            too_far = (rounded - clean).abs() > limit
            return self.round(rounded - too_far * (rounded - clean).sign() * (self.width / (self.levels - 1)))
        scale = torch.zeros_like(clean[:, :1])
        for halving in range(9):
            trial = scale + 0.5**halving
            scale = torch.where(self.distance(self.round(clean + trial * delta), clean) <= limit, trial, scale)
        return self.round(clean + scale * delta)

    def holds(self, x: Tensor, clean: Tensor) -> Tensor:
        """A column that is true where `x` is finite, in the box, within the budget and on the grid."""
        inside = (self.clip(x) == x).all(1, keepdim=True)
        if self.eps is not None:
            inside &= self.distance(x, clean) <= norms.with_rounding(self.eps, self.bounds)
        if self.levels is not None:
            inside &= self.distance(self.round(x), x) == 0
        return inside
