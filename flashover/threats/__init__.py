"""What an attack may change: norms, bounds and the grid."""

from flashover.threats.domain import Domain
from flashover.threats.lp import L1, L2, Linf, as_norm
from flashover.threats.norm import Norm
from flashover.threats.space import Space

__all__ = ["L1", "L2", "Domain", "Linf", "Norm", "Space", "as_norm"]
