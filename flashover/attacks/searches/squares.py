"""Random search that rewrites one square of the perturbation at a time (Andriushchenko et al. 2020)."""

import math

import torch
from torch import Tensor

from flashover import randomness
from flashover.engine.rows import Rows, choose
from flashover.engine.search import Search
from flashover.threats.norms import TINY, size, unit

# The paper halves a square's area after these numbers of steps out of 10,000.
_HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
# Unless told otherwise, squares shrink as slowly as in a run of this many steps.
HORIZON = 5000


class Squares:
    """Proposes changes to a `pattern`, the perturbation divided by its radius. Other shapes count as one-row images."""

    def __init__(self, search: Search, steps: int, first_share: float, horizon: int) -> None:
        shape, device = tuple(search.shape), search.best.device
        self.height, self.width = shape[-2:] if len(shape) >= 2 else (1, math.prod(shape))
        self.channels = math.prod(shape) // (self.height * self.width)
        self.linf = search.space.norm == "linf"
        halvings = torch.bucketize(torch.arange(steps) * (10_000 / max(steps, horizon)), torch.tensor(_HALVINGS) + 0.5)
        area = first_share / 2**halvings * self.height * self.width
        tall = area.sqrt().round().clamp(1 if self.linf else 3).clamp_max(self.height)
        wide = torch.where(tall < self.height, tall, (area / tall).round()).clamp(1, self.width)
        self.tall, self.wide = tall.to(device), wide.to(device)
        self.down, self.across = torch.arange(self.height, device=device), torch.arange(self.width, device=device)

    def start(self, rows: Rows) -> Tensor:
        """Vertical stripes, to which convolutional networks are sensitive."""
        stripes = (randomness.uniform(rows.key, self.channels * self.width) - 0.5).sign()
        stripes = stripes.view(-1, self.channels, 1, self.width).expand(-1, -1, self.height, -1).flatten(1)
        return (stripes if self.linf else unit(stripes, "l2")).to(rows.clean.dtype)

    def propose(self, rows: Rows) -> Tensor:
        draws = randomness.uniform(randomness.derive(rows.key, rows.age + 2**20), 6 + self.channels)
        pattern = rows.pattern.view(-1, self.channels, self.height, self.width)
        signs = (draws[:, 6:, None, None] - 0.5).sign().to(pattern.dtype)
        down, across = self._offsets(rows.age, draws[:, 0:2])
        moving = (rows.age > 0)[..., None, None]  # the first step only tries the pattern as it stands
        inside = _window(down, across, pattern, moving)
        if self.linf:
            # Where the square already looks like this the proposal would change little, so take its opposite.
            agrees = ((pattern * inside).sum((2, 3), keepdim=True) * signs).sum(1, keepdim=True) > 0
            return pattern.lerp(torch.where(agrees, -signs, signs), inside).flatten(1)
        both = torch.maximum(inside, _window(*self._offsets(rows.age, draws[:, 2:4]), pattern, moving))
        # The second square and any unused budget feed a two-lobed bump in the first.
        bump = _bump(down, across, draws[:, 4, None, None, None] < 0.5).to(pattern.dtype) * inside
        filling = _unit_planes(signs * _unit_planes(bump) + _unit_planes(pattern * inside))
        unused = (1 - size(rows.pattern, "l2") ** 2).clamp_min(0)[..., None, None] / self.channels
        mass = ((pattern * both).square().sum((2, 3), keepdim=True) + unused).sqrt()
        return unit((pattern * (1 - both) + mass * filling).flatten(1), "l2")

    def _offsets(self, age: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's and column's place in a random square, where −1 and 1 are its edges."""
        places = []
        for axis, side, draw in (
            (self.down, self.tall[age], draws[:, :1]),
            (self.across, self.wide[age], draws[:, 1:]),
        ):
            corner = (draw * (len(axis) - side + 1)).floor()
            places.append((2 * (axis - corner) + 1) / side - 1)
        return places[0][:, None, :, None], places[1][:, None, None, :]


def _window(down: Tensor, across: Tensor, like: Tensor, shown: Tensor) -> Tensor:
    return ((down.abs() < 1) & shown).to(like.dtype) * (across.abs() < 1).to(like.dtype)


def _bump(down: Tensor, across: Tensor, upright: Tensor) -> Tensor:
    def lobes(split: Tensor, other: Tensor) -> Tensor:
        from_centre = torch.maximum((2 * split.abs() - 1).abs(), other.abs())
        return torch.where(split < 0, -1, 1) / (from_centre + 0.25)

    return torch.where(upright, lobes(down, across), lobes(across, down))


def _unit_planes(planes: Tensor) -> Tensor:
    return planes / torch.linalg.vector_norm(planes, dim=(2, 3), keepdim=True).clamp_min(TINY)


def square_search(
    search: Search, rows: Rows, steps: int, first_share: float = 0.8, *, resume: bool = False, horizon: int = HORIZON
) -> Rows:
    """Keeps each proposal that raises the margin. With no budget, the radius grows until a success and then shrinks.

    With `resume`, the search goes on from each row's `pattern`. The squares shrink as in a run of `horizon` steps.
    """
    if not len(rows):
        return rows
    space, squares = search.space, Squares(search, steps, first_share, horizon)
    widest = space.width * (1 if squares.linf else rows.clean.shape[1] ** 0.5)

    def step(r: Rows) -> None:
        proposal = squares.propose(r)
        r.x = r.clean.addcmul(r.radius, proposal).clamp_(*space.bounds)
        search.logits(r, r.x)
        better = r.margin >= r.peak
        r.pattern, r.peak = choose(better, proposal, r.pattern), torch.where(better, r.margin, r.peak)
        if space.eps is None:
            fooled, lost = r.peak > r.needed, r.score.isinf() & (r.age % 50 == 49)
            r.radius = (r.radius * torch.where(fooled, 0.95, torch.where(lost, 1.5, 1.0))).clamp_max(widest)
            r.peak = r.peak.masked_fill(fooled | lost, -torch.inf)

    rows = rows[:]
    rows.key = randomness.derive(rows.key, steps)
    if not resume:
        rows.pattern = squares.start(rows)
    rows.peak, rows.radius = rows.full(-torch.inf), rows.full(0.02 * widest if space.eps is None else space.eps)
    # Single squares move the margin by less than reduced precision can tell.
    return search.run(step, rows, steps, exact=True)
