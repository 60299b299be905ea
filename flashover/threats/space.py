"""The set of inputs that an attack may return."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from flashover.errors import require
from flashover.metrics.evidence import with_rounding
from flashover.threats.domain import Domain
from flashover.threats.norm import Norm
from flashover.threats.vectors import soft_threshold

# As a share of the budget. A larger excess is a fault, for the referee to refuse.
_MOST_ROUNDING = 0.01


@dataclass(frozen=True)
class Space:
    """A domain, cut by a ball round each clean input when `eps` is set."""

    norm: Norm
    eps: float | None
    domain: Domain
    whole: tuple[int, ...] = ()
    """The columns that are whole numbers, for `like` to put in the domain."""

    def like(self, inputs: Tensor, free: Tensor | None = None) -> "Space":
        """Ready for these inputs, which are refused if no example near them could count. `free` is their mask."""
        norm, domain, flat = (
            self.norm.like(inputs),
            self.domain.like(inputs, self.whole),
            inputs.reshape(len(inputs), -1),
        )
        norm.check_inputs(inputs, domain)
        if self.whole:
            require(domain.holds(flat).all(), f"The inputs' whole_columns {list(self.whole)} are not whole numbers.")
        elif domain.has_grid and free is not None:
            on_grid = domain.holds(torch.where(free, domain.round(flat), flat))
            require(on_grid.all(), "A mask with `levels` needs inputs that lie on that grid.")
        return replace(self, norm=norm, domain=domain)

    @property
    def magnitude(self) -> float:
        """What sets the rounding of a distance. Features with units of their own must not share the largest's."""
        return 0.0 if self.domain.width.ndim or self.norm.plain is not self.norm else self.domain.magnitude

    @property
    def limit(self) -> float:
        assert self.eps is not None
        return with_rounding(self.eps, self.magnitude)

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
        return self.norm.project_in_box(x, clean, self.domain, self.eps)

    def pulled_in(self, x: Tensor, clean: Tensor) -> Tensor:
        """`x`, less what rounding has put beyond the budget. Many values may all round outward, and that adds up."""
        if self.eps is None or self.domain.has_grid:
            return x
        for _ in range(3):
            distance = self.distance(x, clean)
            beyond = (distance > self.limit) & (distance < (1 + _MOST_ROUNDING) * self.limit)
            if not beyond.any():
                break
            x = torch.where(beyond, clean.lerp(x, self.eps / distance).nextafter(clean), x)
        return x

    def heading(self, gradient: Tensor, x: Tensor) -> Tensor:
        """An ascent's step from `x`, for a step size of one."""
        return self.norm.heading(gradient, x, self.domain, self.eps or self.domain.span)

    def snap(self, x: Tensor, clean: Tensor) -> Tensor:
        """A grid point near `x` that stays inside the budget."""
        if not self.domain.has_grid:
            return x
        return self.domain.round(x) if self.eps is None else self.norm.snap(x, clean, self.domain, self.limit)

    def holds(self, x: Tensor, clean: Tensor) -> Tensor:
        """A column that is true where `x` is in the domain and within the budget."""
        inside = self.domain.holds(x)
        if self.eps is None:
            return inside
        delta = x - clean if self.magnitude else soft_threshold(x - clean, x.abs() * 2**-23)
        return inside & (self.norm.size(delta) <= self.limit)
