"""A share of samples, with its confidence interval."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

_Z95 = 1.959963984540054


@dataclass(frozen=True)
class Proportion:
    """`count` out of `total` independent samples. It is not `reliable` if a failed attack may have inflated it.

    >>> print(Proportion(81, 263))
    30.8% (25.5–36.6%, n=263)
    >>> print(Proportion.of([True, True], reliable=False))
    100.0% (34.2–100.0%, n=2) UNRELIABLE
    """

    count: int
    total: int
    reliable: bool = True

    @classmethod
    def of(cls, flags: Iterable[bool], reliable: bool = True) -> "Proportion":
        listed = list(flags)
        return cls(sum(listed), len(listed), reliable)

    @property
    def value(self) -> float:
        """The share, from 0 to 1."""
        return self.count / self.total if self.total else math.nan

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval, which is valid even at 0% and 100%."""
        if not self.total:
            return 0.0, 1.0
        weight = self.total + _Z95**2
        centre = (self.count + _Z95**2 / 2) / weight
        half = _Z95 * math.sqrt(self.count * (1 - self.value) + _Z95**2 / 4) / weight
        return max(0.0, centre - half), min(1.0, centre + half)

    @property
    def mark(self) -> str:
        """What must follow the figure wherever it is shown."""
        return "" if self.reliable else " UNRELIABLE"

    def __str__(self) -> str:
        low, high = self.interval
        return f"{self.value:.1%} ({100 * low:.1f}–{high:.1%}, n={self.total}){self.mark}"
