"""The values that an input may take."""

import math

import torch
from torch import Tensor

from flashover.errors import require
from flashover.threats.features import broadcasts, columns, for_each_feature
from flashover.threats.vectors import TINY, largest


class Domain:
    """A box, and perhaps a grid within it.

    Args:
        low: The lowest of all values, or of each feature.
        high: The highest, likewise.
        levels: The number of evenly spaced values from low to high, if no others are allowed.
        whole: A mask of the features that are whole numbers.
    """

    def __init__(
        self, low: Tensor | float, high: Tensor | float, levels: int | None = None, whole: Tensor | None = None
    ) -> None:
        self.low, self.high = (
            bound if isinstance(bound, Tensor) else torch.tensor(bound, dtype=torch.float64) for bound in (low, high)
        )
        require(
            broadcasts(self.low.shape, self.high.shape) or broadcasts(self.high.shape, self.low.shape),
            "The low and the high bounds differ in shape.",
        )
        if whole is not None:
            self.low, self.high = self.low.ceil().where(whole, self.low), self.high.floor().where(whole, self.high)
        self.low, self.high = torch.broadcast_tensors(self.low, self.high)
        self.levels, self.whole, self.width = levels, whole, self.high - self.low
        self.has_grid = levels is not None or whole is not None
        lowest, highest = float(self.low.min()), float(self.high.max())
        self.span = float(self.width.max())
        """The widest range of any feature."""
        self.magnitude = max(-lowest, highest)
        require(0 < self.span < math.inf and self.width.min() >= 0, "bounds must be a finite (low, high).")
        require(levels is None or levels >= 2, f"levels must be 2 or more, not {levels}.")
        # A tensor, since a GPU divides by a number through its reciprocal, which misses half of a file's levels.
        self._top = self.low.new_tensor((levels or 2) - 1)
        self.spacing = self.width / self._top if whole is None else whole.to(self.width.dtype)
        self._limits = (self.low, self.high) if self.width.ndim else (lowest, highest)  # numbers are quicker
        self._is_unit = not self.width.ndim and (lowest, highest) == (0, 1)

    def like(self, inputs: Tensor, whole: tuple[int, ...] = ()) -> "Domain":
        """For flat inputs, on their device and in their type. The columns `whole` hold whole numbers."""
        if not self.width.ndim and not whole:
            return Domain(self.low.to(inputs), self.high.to(inputs), self.levels)
        low, high = (for_each_feature(bound, inputs, "bounds") for bound in (self.low, self.high))
        return Domain(low, high, self.levels, columns(whole, inputs, "whole_columns") if whole else None)

    @property
    def level(self) -> float:
        """The widest gap of the grid."""
        return 1.0 if self.levels is None else self.span / self.levels

    def off_grid(self) -> "Domain":
        return Domain(self.low, self.high) if self.has_grid else self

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
        if self.whole is not None:
            return self.clip_(torch.where(self.whole, x.round(), x))
        return self.at((self.share(x).clamp(0, 1) * self._top).round_() / self._top)

    def holds(self, x: Tensor) -> Tensor:
        """A column that is true where `x` is finite, in the box and on the grid."""
        inside = (self.clip(x) == x).all(1, keepdim=True)
        if self.whole is not None:
            return inside & (self.round(x) == x).all(1, keepdim=True)
        return inside if self.levels is None else inside & (largest(self.round(x) - x) <= self.magnitude * 2**-22)
