"""The Square attack (Andriushchenko et al. 2020)."""

from dataclasses import dataclass

from flashover.attacks.base import BudgetAttack
from flashover.attacks.searches.squares import square_search
from flashover.engine.search import Search


@dataclass(frozen=True)
class Square(BudgetAttack):
    """Random search on the model's scores alone, which misleading gradients cannot stop.

    Args:
        queries: The most model calls for a sample.
        first_share: The share of the image that the first squares cover.
    """

    queries: int = 5000
    first_share: float = 0.8

    uses_gradients = False
    positive = ("queries", "first_share")

    def search(self, search: Search) -> None:
        square_search(search, search.rows(), self.queries, self.first_share, paced=True)
