"""What an attack may change: norms, bounds, masks and the grid."""

from flashover.threats.counts import L0, Extent, L0Values
from flashover.threats.domain import Domain
from flashover.threats.lp import L1, L2, Linf, as_norm
from flashover.threats.norm import Norm
from flashover.threats.scaled import Scaled
from flashover.threats.space import Space

__all__ = ["L0", "L1", "L2", "Domain", "Extent", "L0Values", "Linf", "Norm", "Scaled", "Space", "as_norm"]
