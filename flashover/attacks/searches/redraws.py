"""Random search over a few pixels or a patch, each value at an end of its range (after Croce et al. 2022)."""

import torch
from torch import Tensor

from flashover import randomness
from flashover.attacks.searches.annealing import Annealing
from flashover.engine.rows import Trajectories
from flashover.engine.search import Search
from flashover.threats import Extent
from flashover.threats.counts import Counting

# The share of the pixels that one step draws anew, at first and at last.
_REDRAWN = 0.3, 0.01
# A patch tries another place in this share of the steps.
_MOVES = 0.2
# Its content suits its place, so few moves gain. It must move after this many steps a value without any gain.
_PATIENCE = 1.5
# With no budget, the count doubles after each stretch of this many steps without any success.
_GROW_EVERY = 30


class Draws(Trajectories):
    sites: Tensor
    """Where the changes are. The first `count` are in use."""
    highs: Tensor
    """Of shape (rows, channels, sites): whether a value is at the top of its range."""
    count: Tensor
    highest_margin: Tensor
    stalled: Tensor


def redraw_while_better(search: Search, stages: tuple[int, ...]) -> None:
    """A check on gradients: each stage of that many steps is for the samples on which the last one beat all before."""
    which = ~search.solved & ~search.blind & ("gradient_free" not in search.model.without)
    for steps in stages:
        before = search.cost[:, 0].clone()
        redraw_search(search, search.rows(which, stream=steps), steps)
        which &= (search.cost[:, 0] < before - 0.01 * search.clean_gap) & ~search.solved


def redraw_search(search: Search, start: Trajectories, steps: int) -> None:
    """Keeps each proposal that raises the margin. With no budget, it drops a pixel after each success."""
    norm, domain, eps, device = search.space.norm, search.space.domain, search.space.eps, start.clean.device
    assert isinstance(norm, Counting)
    channels, shares = norm.channels, Annealing(steps, *_REDRAWN)
    total, side = search.shape.numel() // channels, int(eps or 0)
    slots = min(total, side**2 if isinstance(norm, Extent) else total if eps is None else side)
    places = torch.arange(slots, device=device)

    def draw(key: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Sites, ends, and a number in (0, 1) for each slot and one more."""
        numbers = randomness.uniform(key, (channels + 2) * slots + 1)
        spots, highs, chances = numbers.split([slots, channels * slots, slots + 1], 1)
        sites = (spots * total).long().clamp_max(total - 1)
        if isinstance(norm, Extent):
            height, width = norm.sides
            top, left = (
                (spots[:, :1] * (height - side + 1)).long(),
                (spots[:, -1:] * 997 % 1 * (width - side + 1)).long(),
            )
            sites = (top + places // side) * width + left + places % side
        return sites, highs.unflatten(1, (channels, slots)) > 0.5, chances

    def step(r: Draws) -> None:
        sites, highs, chances = draw(randomness.derive(r.key, r.age + 1))
        chances, moves = chances[:, 1:].masked_fill(places >= r.count, 2), chances[:, :1] < _MOVES
        if isinstance(norm, Extent):
            stuck = r.stalled > _PATIENCE * channels * slots
            moves, r.highest_margin = moves | stuck, r.highest_margin.masked_fill(stuck, -torch.inf)
        redrawn = chances <= chances.amin(1, keepdim=True).maximum(shares.geometric(r.age))
        moved, redrawn = (moves, redrawn & ~moves) if isinstance(norm, Extent) else (redrawn, redrawn)
        sites, highs = torch.where(moved, sites, r.sites), torch.where(redrawn[:, None], highs, r.highs)
        # Slots that are not in use write to a spare site.
        at = sites.masked_fill(places >= r.count, total)[:, None].expand_as(highs)
        signs = r.clean.new_zeros(len(r), channels, total + 1).scatter(2, at, 2 * highs.to(r.clean.dtype) - 1)
        signs = signs[..., :total].flatten(1)
        r.x = torch.where(signs == 0, r.clean, torch.where(signs > 0, domain.high, domain.low))
        search.logits(r, r.x)
        better, r.stalled = r.margin >= r.highest_margin, (r.stalled + 1) * (r.margin <= r.highest_margin)
        r.sites, r.highs = torch.where(better, sites, r.sites), torch.where(better[..., None], highs, r.highs)
        r.highest_margin = torch.where(better, r.margin, r.highest_margin)
        if eps is None:
            fooled, lost = r.margin > r.needed, r.cost.isinf() & ((r.age + 1) % _GROW_EVERY == 0)
            r.count = torch.where(fooled, (0.9 * r.count).floor(), torch.where(lost, 2 * r.count, r.count)).clamp(
                1, slots
            )
            r.highest_margin = r.highest_margin.masked_fill(fooled | lost, -torch.inf)

    rows = Draws.of(start)
    rows.sites, rows.highs, _ = draw(rows.key)
    rows.count, rows.highest_margin = rows.full(1 if eps is None else slots), rows.full(-torch.inf)
    rows.stalled = rows.full(0)
    if slots:
        search.replay(step, rows, steps, exact=True, on_grid=True)
