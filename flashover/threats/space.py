"""The set of inputs that an attack may return."""

from dataclasses import dataclass, replace

from torch import Tensor

from flashover.metrics.evidence import with_rounding
from flashover.threats.domain import Domain
from flashover.threats.norm import Norm


@dataclass(frozen=True)
class Space:
    """A domain, cut by a ball round each clean input when `eps` is set."""

    norm: Norm
    eps: float | None
    domain: Domain

    @property
    def limit(self) -> float:
        assert self.eps is not None
        return with_rounding(self.eps, self.domain.magnitude)

    def off_grid(self) -> "Space":
        return replace(self, domain=self.domain.off_grid())

    def clip(self, x: Tensor) -> Tensor:
        return self.domain.clip(x)

    def distance(self, x: Tensor, clean: Tensor) -> Tensor:
        return self.norm.size(x - clean)

    def project(self, x: Tensor, clean: Tensor) -> Tensor:
        """Into the ball and the box."""
        if self.eps is None:
            return self.clip(x)
        return self.domain.clip_(clean + self.norm.project(x - clean, self.eps))

    def snap(self, x: Tensor, clean: Tensor) -> Tensor:
        """A grid point near `x` that stays inside the budget."""
        if self.domain.levels is None:
            return x
        return self.domain.round(x) if self.eps is None else self.norm.snap(x, clean, self.domain, self.limit)

    def holds(self, x: Tensor, clean: Tensor) -> Tensor:
        """A column that is true where `x` is in the domain and within the budget."""
        inside = self.domain.holds(x)
        return inside if self.eps is None else inside & (self.distance(x, clean) <= self.limit)
