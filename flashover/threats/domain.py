"""The values that an input may take."""

import math

import torch
from torch import Tensor

from flashover.errors import require
from flashover.threats.vectors import TINY, largest


class Domain:
    """A box, and perhaps a grid within it. A value that must not change has the same low and high.

    Args:
        low: The lowest of all values, or of each feature.
        high: The highest, likewise.
        levels: The number of evenly spaced values from low to high, if no others are allowed.
    """

    def __init__(self, low: Tensor | float, high: Tensor | float, levels: int | None = None) -> None:
        self.low, self.high = (
            bound if isinstance(bound, Tensor) else torch.tensor(bound, dtype=torch.float64) for bound in (low, high)
        )
        self.levels, self.width = levels, self.high - self.low
        lowest, highest = float(self.low.min()), float(self.high.max())
        self.span = float(self.width.max())
        """The widest range of any feature."""
        self.magnitude = max(-lowest, highest)
        require(0 < self.span < math.inf and self.width.min() >= 0, "bounds must be a finite (low, high).")
        require(levels is None or levels >= 2, f"levels must be 2 or more, not {levels}.")
        # A tensor, since a GPU divides by a number through its reciprocal, which misses half of a file's levels.
        self._top = self.low.new_tensor((levels or 2) - 1)
        self.spacing = self.width / self._top
        self._limits = (self.low, self.high) if self.width.ndim else (lowest, highest)  # numbers are quicker
        self._is_unit = not self.width.ndim and (lowest, highest) == (0, 1)

    def like(self, inputs: Tensor) -> "Domain":
        """On the inputs' device and in their type."""
        return Domain(self.low.to(inputs), self.high.to(inputs), self.levels)

    def off_grid(self) -> "Domain":
        return self if self.levels is None else Domain(self.low, self.high)

    def clip(self, x: Tensor) -> Tensor:
        return x.clamp(*self._limits)  # type: ignore[arg-type]

    def clip_(self, x: Tensor) -> Tensor:
        return x.clamp_(*self._limits)  # type: ignore[arg-type]

    def share(self, x: Tensor) -> Tensor:
        """Where each value lies in its range, from 0 to 1."""
        return x if self._is_unit else (x - self.low) / self.width.clamp_min(TINY)

    def at(self, share: Tensor) -> Tensor:
        """The inverse of `share`."""
        return share if self._is_unit else self.clip_(share * self.width + self.low)

    def round(self, x: Tensor) -> Tensor:
        """The nearest point of the grid, bit for bit what reading an image file gives."""
        return self.at((self.share(x).clamp(0, 1) * self._top).round_() / self._top)

    def holds(self, x: Tensor) -> Tensor:
        """A column that is true where `x` is finite, in the box and on the grid."""
        inside = (self.clip(x) == x).all(1, keepdim=True)
        return inside if self.levels is None else inside & (largest(self.round(x) - x) <= self.magnitude * 2**-22)
