"""A share of samples, with its confidence interval."""

import math
from dataclasses import dataclass

_Z95 = 1.959963984540054


@dataclass(frozen=True)
class Proportion:
    """`count` out of `total` independent samples.

    >>> print(Proportion(81, 263))
    30.8% (25.5–36.6%, n=263)
    """

    count: int
    total: int

    @property
    def value(self) -> float:
        return self.count / self.total if self.total else math.nan

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval, which stays honest at 0% and 100%."""
        if not self.total:
            return 0.0, 1.0
        weight = self.total + _Z95**2
        centre = (self.count + _Z95**2 / 2) / weight
        half = _Z95 * math.sqrt(self.count * (1 - self.value) + _Z95**2 / 4) / weight
        return max(0.0, centre - half), min(1.0, centre + half)

    def brief(self) -> str:
        low, high = self.interval
        return f"{self.value:.1%} ({100 * low:.1f}–{high:.1%})"

    def __str__(self) -> str:
        return f"{self.brief()[:-1]}, n={self.total})"
