"""Random search that rewrites one square of the perturbation at a time (Andriushchenko et al. 2020)."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from flashover import randomness
from flashover.engine.rows import Trajectories, choose
from flashover.engine.search import Search
from flashover.threats import Linf, Norm
from flashover.threats.vectors import TINY, direction, length


@dataclass(frozen=True)
class SquareSchedule:
    # The paper halves a square's area after these numbers of steps out of 10,000.
    halvings: tuple[int, ...] = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
    # Unless told otherwise, squares shrink as slowly as in a run of this many steps.
    horizon: int = 5000
    # With no budget, the radius starts at a share of the widest, grows until a success, and shrinks with each.
    first_radius: float = 0.02
    grow_every: int = 50
    growth: float = 1.5
    shrinkage: float = 0.95


SCHEDULE = SquareSchedule()


class SquareRows(Trajectories):
    pattern: Tensor
    """The shape of the perturbation."""
    radius: Tensor
    highest_margin: Tensor


class Squares(ABC):
    """Proposes changes to each row's `pattern`. Inputs that are not images count as images of one row."""

    least_side: int
    keeps_pace: bool
    """Whether a short run gains by shrinking its squares sooner."""

    def __init__(self, search: Search, steps: int, first_share: float, paced: bool) -> None:
        shape, device, self.norm = tuple(search.shape), search.best.device, search.space.norm.plain
        self.height, self.width = shape[-2:] if len(shape) >= 2 else (1, math.prod(shape))
        self.channels = math.prod(shape) // (self.height * self.width)
        horizon = steps if paced and self.keeps_pace else max(steps, SCHEDULE.horizon)
        halvings = torch.bucketize(torch.arange(steps) * (10_000 / horizon), torch.tensor(SCHEDULE.halvings) + 0.5)
        area = first_share / 2**halvings * self.height * self.width
        tall = area.sqrt().round().clamp(self.least_side).clamp_max(self.height)
        wide = torch.where(tall < self.height, tall, (area / tall).round()).clamp(1, self.width)
        self.tall, self.wide = tall.to(device), wide.to(device)
        self.down, self.across = torch.arange(self.height, device=device), torch.arange(self.width, device=device)

    @abstractmethod
    def pattern_of(self, delta: Tensor) -> Tensor:
        """For a perturbation that has been divided by its radius."""

    @abstractmethod
    def rewritten(self, pattern: Tensor, age: Tensor, draws: Tensor, signs: Tensor) -> Tensor:
        """Flat, from images."""

    def of_size_one(self, pattern: Tensor) -> Tensor:
        return pattern

    def stripes(self, rows: Trajectories) -> Tensor:
        """Vertical ones, to which convolutional networks are sensitive."""
        stripes = (randomness.uniform(rows.key, self.channels * self.width) - 0.5).sign().to(rows.clean.dtype)
        return stripes.view(len(rows), self.channels, 1, self.width).expand(-1, -1, self.height, -1).flatten(1)

    def propose(self, rows: SquareRows) -> Tensor:
        draws = randomness.uniform(randomness.derive(rows.key, rows.age + 2**20), 6 + self.channels)
        pattern = rows.pattern.view(-1, self.channels, self.height, self.width)
        return self.rewritten(pattern, rows.age, draws, (draws[:, 6:, None, None] - 0.5).sign().to(pattern.dtype))

    def _square(self, age: Tensor, draws: Tensor, like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """A random square's mask, and each row's and column's place in it, where −1 and 1 are its edges."""
        places = []
        for axis, sides, draw in ((self.down, self.tall, draws[:, :1]), (self.across, self.wide, draws[:, 1:])):
            side = sides[age]
            places.append((2 * (axis - (draw * (len(axis) - side + 1)).floor()) + 1) / side - 1)
        down, across = places[0][:, None, :, None], places[1][:, None, None, :]
        moving = (age > 0)[..., None, None]  # the first step only tries the pattern as it stands
        return ((down.abs() < 1) & moving).to(like.dtype) * (across.abs() < 1).to(like.dtype), down, across


class SignSquares(Squares):
    """For L∞: fills a square with one sign for each channel."""

    least_side, keeps_pace = 1, True

    def pattern_of(self, delta: Tensor) -> Tensor:
        return delta.clamp(-1, 1)

    def rewritten(self, pattern: Tensor, age: Tensor, draws: Tensor, signs: Tensor) -> Tensor:
        inside = self._square(age, draws[:, 0:2], pattern)[0]
        # Where the square already looks like this the proposal would change little, so take its opposite.
        agrees = ((pattern * inside).sum((2, 3), keepdim=True) * signs).sum(1, keepdim=True) > 0
        return pattern.lerp(torch.where(agrees, -signs, signs), inside).flatten(1)


class BumpSquares(Squares):
    """For other norms: a second square and any unused budget feed a two-lobed bump in the first."""

    least_side, keeps_pace = 3, False

    def pattern_of(self, delta: Tensor) -> Tensor:
        return direction(delta)

    def of_size_one(self, pattern: Tensor) -> Tensor:
        return self.norm.unit(pattern)

    def rewritten(self, pattern: Tensor, age: Tensor, draws: Tensor, signs: Tensor) -> Tensor:
        inside, down, across = self._square(age, draws[:, 0:2], pattern)
        both = torch.maximum(inside, self._square(age, draws[:, 2:4], pattern)[0])
        bump = _bump(down, across, draws[:, 4, None, None, None] < 0.5).to(pattern.dtype) * inside
        filling = _unit_planes(signs * _unit_planes(bump) + _unit_planes(pattern * inside))
        unused = (1 - length(pattern.flatten(1)) ** 2).clamp_min(0)[..., None, None] / self.channels
        mass = ((pattern * both).square().sum((2, 3), keepdim=True) + unused).sqrt()
        return direction((pattern * (1 - both) + mass * filling).flatten(1))


_SQUARES: dict[type[Norm], type[Squares]] = {Linf: SignSquares}


def _bump(down: Tensor, across: Tensor, upright: Tensor) -> Tensor:
    def lobes(split: Tensor, other: Tensor) -> Tensor:
        from_centre = torch.maximum((2 * split.abs() - 1).abs(), other.abs())
        return torch.where(split < 0, -1, 1) / (from_centre + 0.25)

    return torch.where(upright, lobes(down, across), lobes(across, down))


def _unit_planes(planes: Tensor) -> Tensor:
    return planes / torch.linalg.vector_norm(planes, dim=(2, 3), keepdim=True).clamp_min(TINY)


def square_search(
    search: Search,
    start: Trajectories,
    steps: int,
    first_share: float = 0.8,
    *,
    shaped_like: Tensor | None = None,
    paced: bool = False,
) -> SquareRows:
    """Keeps each proposal that raises the margin. With no budget, it searches for the radius too.

    It starts from stripes, or from perturbations `shaped_like` these at radius one. If `paced`, the squares shrink
    over this run's own steps.
    """
    space, rows = search.space, SquareRows.of(start)
    squares = _SQUARES.get(type(space.norm.plain), BumpSquares)(search, steps, first_share, paced)

    def step(r: SquareRows) -> None:
        proposal = squares.propose(r)
        r.x = space.domain.clip_(
            r.clean.addcmul(r.radius, space.norm.stretched(squares.of_size_one(r.masked(proposal))))
        )
        search.logits(r, r.x)
        better = r.margin >= r.highest_margin
        r.pattern, r.highest_margin = (
            choose(better, proposal, r.pattern),
            torch.where(better, r.margin, r.highest_margin),
        )
        if space.eps is None:
            fooled, lost = r.highest_margin > r.needed, r.cost.isinf() & ((r.age + 1) % SCHEDULE.grow_every == 0)
            factor = torch.where(fooled, SCHEDULE.shrinkage, torch.where(lost, SCHEDULE.growth, 1.0))
            r.radius = (r.radius * factor).minimum(widest)
            r.highest_margin = r.highest_margin.masked_fill(fooled | lost, -torch.inf)

    widest = space.norm.size(space.domain.width.expand(1, rows.clean.shape[1]))
    rows.key = randomness.derive(rows.key, steps)
    rows.pattern = squares.pattern_of(squares.stripes(rows) if shaped_like is None else space.norm.shares(shaped_like))
    rows.highest_margin = rows.full(-torch.inf)
    rows.radius = rows.full(SCHEDULE.first_radius) * widest if space.eps is None else rows.full(space.eps)
    # Single squares move the margin by less than reduced precision can tell.
    return search.replay(step, rows, steps, exact=True)
