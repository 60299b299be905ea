"""The remedy for samples on which gradients say nothing."""

from torch import Tensor

from flashover.attacks.searches.redraws import redraw_search
from flashover.attacks.searches.squares import square_search
from flashover.engine.search import Search
from flashover.threats.counts import Counting

_STEPS = 2500


def search_without_gradients(search: Search, which: Tensor, reason: str) -> None:
    if which.any() and "gradient_free" not in search.model.without:
        search.note(f"{reason}, so those also had a gradient-free search.")
        random_search = redraw_search if isinstance(search.space.norm, Counting) else square_search
        random_search(search, search.rows(which, stream=-1), _STEPS)


def rescue_blind(search: Search) -> None:
    """For the samples whose gradients were mostly zero or not finite, unless already broken within a budget."""
    blind = search.blind if search.space.eps is None else search.blind & ~search.solved
    search_without_gradients(search, blind, "Some samples had zero or NaN gradients")
