"""A square of any content, anywhere on the image."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from flashover import randomness
from flashover.attacks.base import Attack
from flashover.attacks.searches.annealing import Annealing
from flashover.attacks.searches.ascent import goal_loss, rival_margin
from flashover.attacks.searches.redraws import redraw_while_better
from flashover.engine.policies import RowLoss
from flashover.engine.ranking import rank_within
from flashover.engine.rows import Trajectories
from flashover.engine.search import Search
from flashover.errors import require
from flashover.threats import Extent, Space
from flashover.threats.vectors import direction


@dataclass(frozen=True)
class PatchSchedule:
    """Step sizes are shares of the inputs' range. Each round of a race keeps that many rows of a sample."""

    # Most images fall at the place that the clean gradient points to.
    opening: Annealing = Annealing(10, 1, 0.2)
    # The rest try that many places, each at least half a side from the likelier ones.
    places: int = 16
    place_rounds: tuple[tuple[Annealing, int], ...] = (Annealing(4, 1, 0.4), 4), (Annealing(10, 0.6, 0.1), 1)
    # Samples that have closed this share of their margin go on near their best place, toward several classes.
    hopeful_below: float = 0.6
    rivals: int = 3
    nudges: int = 4
    rival_rounds: tuple[tuple[Annealing, int], ...] = (Annealing(6, 1, 0.3), 2), (Annealing(30, 0.6, 0.03), 1)
    momentum: float = 0.5
    # Gradients may mislead, so random search has the last word: briefly, and at length where it has done better.
    random_steps: tuple[int, int] = 40, 2000


_SCHEDULE = PatchSchedule()


class _Patches(Trajectories):
    corner: Tensor
    """The top row and the left column."""
    window: Tensor
    momentum: Tensor
    highest_loss: Tensor


@dataclass(frozen=True)
class Patch(Attack):
    """Searches each image for the place and the content of one square. A distance is the side of the square.

    Args:
        size: The side of the square, in pixels.
        effort: Scales the number of places and steps.
    """

    size: int
    effort: float = 1.0

    positive = ("size", "effort")

    def __post_init__(self) -> None:
        super().__post_init__()
        require(isinstance(self.size, int), f"size is a number of pixels, not {self.size}.")

    @property
    def space(self) -> Space:
        return Space(Extent(), float(self.size), self.domain, self.whole_columns)

    def search(self, search: Search) -> None:
        sides = tuple(search.shape[-2:])
        require(self.size <= min(sides), f"A patch of {self.size} pixels a side does not fit images of {sides}.")
        places = self._promising_places(search, max(2, round(_SCHEDULE.places * self.effort)))
        self._race(search, places[places.rank == 0], goal_loss(search), ((_SCHEDULE.opening, 1),))
        best = self._race(search, places, goal_loss(search), _SCHEDULE.place_rounds)
        best = best[(search.cost[:, 0] < _SCHEDULE.hopeful_below * self.effort * search.clean_gap)[best.slot]]
        self._race(search, self._nudged(search, best), rival_margin(search), _SCHEDULE.rival_rounds)
        redraw_while_better(search, _SCHEDULE.random_steps)

    def _promising_places(self, search: Search, count: int) -> _Patches:
        """By what the clean gradient promises for each square; where it is zero, at random."""
        domain, sides, loss = search.space.domain, search.shape[-2:], goal_loss(search)

        def step(r: _Patches) -> None:
            r.momentum = direction(search.gradient(r, r.x, lambda scores: loss(scores, r))[1])

        rows = search.replay(step, _Patches.of(search.rows()), 1)
        gain = (torch.where(rows.momentum > 0, domain.high, domain.low) - rows.clean) * rows.momentum
        gain = rows.masked(gain + 1e-6 * randomness.uniform(rows.key, gain.shape[1]))
        promise = F.avg_pool2d(gain.view(len(rows), -1, *sides).sum(1, keepdim=True), self.size, 1)[:, 0]
        down, across = (torch.arange(n, device=gain.device) for n in promise.shape[1:])
        corners = []
        for _ in range(count):
            flat = promise.flatten(1).argmax(1, keepdim=True)
            corners.append(corner := torch.cat([flat // len(across), flat % len(across)], 1))
            near = [
                2 * (axis - at).abs() <= self.size for axis, at in zip((down, across), corner.split(1, 1), strict=True)
            ]
            promise = torch.where(near[0][:, :, None] & near[1][:, None], promise / 1e3, promise)
        each = torch.arange(len(rows) * count, device=gain.device)
        rows = rows[each // count]
        rows.rank = each % count
        return self._placed(search, rows, torch.stack(corners, 1).flatten(0, 1))

    def _nudged(self, search: Search, best: _Patches) -> _Patches:
        """Rows for each rival: at the best place, and a little to the side of it."""
        corners = best.corner.new_zeros(len(search.samples), 2).index_copy(0, best.slot, best.corner)
        rows = _Patches.of(search.rivals(_SCHEDULE.rivals, best.slot))
        each = torch.arange(len(rows) * _SCHEDULE.nudges, device=corners.device)
        rows, number = rows[each // _SCHEDULE.nudges], each[:, None] % _SCHEDULE.nudges
        nudge = (2 * randomness.uniform(randomness.derive(rows.key, number), 2) - 1) * max(1.5, self.size / 2)
        rows.momentum = torch.zeros_like(rows.clean)
        return self._placed(search, rows, corners[rows.slot] + nudge.round().long() * (number > 0))

    def _placed(self, search: Search, rows: _Patches, corner: Tensor) -> _Patches:
        """With the square filled as `momentum` suggests."""
        sides, domain = search.shape[-2:], search.space.domain
        starts = [at.clamp(0, side - self.size) for at, side in zip(corner.split(1, 1), sides, strict=True)]
        offsets = (torch.arange(side, device=at.device) - at for at, side in zip(starts, sides, strict=True))
        down, across = ((offset >= 0) & (offset < self.size) for offset in offsets)
        rows.corner = torch.cat(starts, 1)
        rows.window = (down[:, :, None] & across[:, None]).flatten(1).repeat(1, search.shape.numel() // sides.numel())
        rows.x = domain.clip(rows.clean + rows.window * rows.momentum.sign() * domain.width)
        return rows

    def _race(
        self, search: Search, rows: _Patches, loss: RowLoss, rounds: tuple[tuple[Annealing, int], ...]
    ) -> _Patches:
        for sizes, kept in rounds:
            rows = self._ascend(search, search.unsolved(rows), loss, sizes.times(self.effort**0.5))
            rows = rows[rank_within(rows.slot, -rows.highest_loss) < kept]
        return search.unsolved(rows)

    def _ascend(self, search: Search, rows: _Patches, loss: RowLoss, sizes: Annealing) -> _Patches:
        domain = search.space.domain

        def step(r: _Patches) -> None:
            value, gradient = search.gradient(r, r.x, lambda scores: loss(scores, r))
            r.highest_loss = torch.maximum(r.highest_loss, value)
            r.momentum = direction(gradient * r.window).lerp(r.momentum * r.window, _SCHEDULE.momentum)
            r.x = domain.clip(r.x + r.momentum.sign() * sizes.cosine(r.age) * domain.width)

        rows.highest_loss = rows.full(-torch.inf)
        return search.replay(step, rows, sizes.steps)
