"""The Square attack (Andriushchenko et al. 2020)."""

from dataclasses import dataclass

from flashover.attacks.base import BudgetAttack
from flashover.attacks.searches.squares import square_search
from flashover.engine.search import Search
from flashover.threats import Linf


@dataclass(frozen=True)
class Square(BudgetAttack):
    """Random search on the model's scores alone, which misleading gradients cannot stop.

    In L∞ it follows the paper, but takes the opposite of a proposal that would change little, where the paper draws
    again. In other norms it starts from stripes and not from a grid of bumps, uses a smoother bump, and shrinks its
    squares as a run of at least 5,000 queries would. `AutoAttack` runs the authors' own code.

    Args:
        queries: The most model calls for a sample.
        first_share: The share of the image that the first squares cover.
    """

    queries: int = 5000
    first_share: float = 0.8

    uses_gradients = False
    positive = ("queries", "first_share")

    @property
    def departures(self) -> tuple[str, ...]:
        if isinstance(self.space.norm, Linf):
            return ("takes the opposite of a proposal that would change little, in place of drawing another",)
        return ("starts from stripes and not from a grid of bumps, and uses a smoother bump",)

    def search(self, search: Search) -> None:
        square_search(search, search.rows(), self.queries, self.first_share, paced=True)
