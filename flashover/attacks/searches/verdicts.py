"""Finding small perturbations from verdicts alone: fooled or not.

A row keeps an estimate of the boundary's normal, and the radius at which the boundary lies that way. Each query tilts
the estimate at random. If it fools the model the tilt is added and the radius shrinks; if not, the tilt is taken away
and the radius grows. So about half of the queries succeed, each yields a whole bit, and few go on bisection.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from flashover import randomness
from flashover.engine.rows import Trajectories, choose
from flashover.engine.search import Search
from flashover.threats import L2, Linf, Norm
from flashover.threats.vectors import TINY, direction, dot

Prior = Callable[[Trajectories, Tensor], Tensor]
"""Guesses, at no cost in queries, the gradient of the margin at some points."""


@dataclass(frozen=True)
class VerdictSchedule:
    # Random directions race for the first success: the radius grows until there is one, and falls with each.
    race: int = 40
    first_radius: float = 0.025
    growth: float = 1.4
    shrinkage: float = 0.8
    # The race's winner counts as this many answers, and no estimate as more than `memory`, since boundaries curve.
    head_start: float = 15
    memory: float = 2000
    # The length of a tilt, and how fast the radius follows the answers.
    tilt: float = 0.45
    tracking: float = 2.0
    least_tracking: float = 0.003
    # How far tilts favour the places where the estimate is large already.
    focus: float = 1.0
    # The share of each halving of the resolution in the tilts, over that of the one before. Coarse and fine noise take
    # turns in the race, and the tilts follow the winner, since undefended deep networks have the finer gradients.
    coarseness: tuple[float, float] = 0.7, 0.45
    race_coarseness: tuple[float, float] = 1.5, 0.4
    finest: float = 0.8
    # Networks trained on photos see fine detail in brightness, and colour only coarsely: this is the share of colour at
    # the finest resolutions. The undefended ones hardly see coarse brightness, so fine noise loses this share of it.
    colour: tuple[float, ...] = 0.2, 0.5
    dimming: float = 0.6
    # In L∞, values of the estimate above this many times their mean size use the whole radius.
    softness: tuple[float, float] = 1.0, 0.15
    rounds: int = 8
    bisections: int = 10
    # What an audit spends on each sample of a model that only names classes.
    audit_queries: int = 5000
    # A prior's guess is tried alone, and then mixed into the estimate in these proportions. That is done once, at the
    # start: later guesses repeat what the estimate has learnt, and cost more queries than they save.
    blends: tuple[float, ...] = (1.0, 0.5, 0.25)


_SCHEDULE = VerdictSchedule()


class Rays(Trajectories):
    normal: Tensor
    """The estimate, of length one."""
    answers: Tensor
    """How many answers it is worth."""
    radius: Tensor
    found: Tensor
    """Whether the model has been fooled at all."""
    low: Tensor
    high: Tensor
    focus: Tensor
    coarseness: Tensor


def _shape_linf(normal: Tensor, softness: float) -> Tensor:
    return (normal / (softness * normal.abs().mean(1, keepdim=True)).clamp_min(TINY)).clamp(-1, 1)


SHAPES: dict[type[Norm], Callable[[Tensor, float], Tensor]] = {
    L2: lambda normal, _: direction(normal),
    Linf: _shape_linf,
}
"""The perturbation of size one that an estimate of the normal calls for."""


def _with_photographic_spectrum(noise: Tensor, level: int, coarseness: Tensor) -> Tensor:
    """For white noise in three colours, at `level` halvings of the resolution."""
    grey = noise.mean(1, keepdim=True)
    noise = grey.lerp(noise, _SCHEDULE.colour[level]) if level < len(_SCHEDULE.colour) else noise
    coarse_grey = _SCHEDULE.dimming * grey if level else F.avg_pool2d(grey, 3, 1, 1)
    return noise - (coarseness < _SCHEDULE.coarseness[0]) * coarse_grey


def search_by_verdicts(search: Search, start: Trajectories, queries: int, prior: Prior | None = None) -> None:
    """Spends up to `queries` on each row. Under a budget, a row stops once it fools the model within that.

    It then asks about points outside the budget too, and those are no candidates.
    """
    if len(start):
        if (ledger := search.model.ledger) is not None:
            queries = max(1, min(queries, int(ledger.left(start.position).max())))
        _VerdictSearch(search, prior).run(Rays.of(start), queries)


def audit_by_verdicts(search: Search) -> None:
    search.note("The model returns only classes, so it met LabelOnly's search, which finds less than gradients would.")
    search_by_verdicts(search, search.rows(), _SCHEDULE.audit_queries)


class _VerdictSearch:
    def __init__(self, search: Search, prior: Prior | None) -> None:
        self.search, self.prior, self.space = search, prior, search.space
        self.shape = self.space.norm.plain.look_up(SHAPES, "A search by verdicts")
        self.widest = 2 * self.space.norm.size(self.space.domain.width.expand(1, search.shape.numel()))
        self.softness, self.left = _SCHEDULE.softness[0], 0

    def run(self, rows: Rays, queries: int) -> None:
        self.left = queries
        rows.normal, rows.found = torch.zeros_like(rows.clean), rows.full(0).bool()
        rows.radius, rows.answers = rows.full(_SCHEDULE.first_radius) * self.widest, rows.full(_SCHEDULE.head_start)
        rows.low = rows.high = rows.radius
        rows.focus, rows.coarseness = torch.ones_like(rows.clean), rows.full(_SCHEDULE.coarseness[0])
        rows = self._race(rows, min(_SCHEDULE.race, max(1, queries // 4)))
        if self.prior is not None:
            rows = self._consult(rows, self.prior)
        first, last = _SCHEDULE.softness
        for remaining in range(_SCHEDULE.rounds, 0, -1):
            self.softness = last * (first / last) ** ((remaining - 1) / (_SCHEDULE.rounds - 1))
            steps = max(0, self.left - _SCHEDULE.bisections) // remaining
            if not rows.found.all():
                left, lost = self.left, self._race(rows[~rows.found[:, 0]], steps)
                self.left = left
                rows = Rays.join([self._track(rows[rows.found[:, 0]], steps), lost])
            else:
                rows = self._track(rows, steps)
        self._bisect(rows, self.left)

    def _steps(self, step: Callable[[Rays], None], rows: Rays, steps: int) -> Rays:
        steps = min(steps, self.left)
        self.left -= steps
        rows = rows if self.space.eps is None else self.search.unsolved(rows)
        rows.key = randomness.derive(rows.key, self.left)
        return self.search.replay(step, rows, steps, exact=True, on_grid=True)

    def _point(self, r: Rays, normal: Tensor, radius: Tensor) -> Tensor:
        return self.space.clip(r.clean.addcmul(radius, self.space.norm.stretched(self.shape(normal, self.softness))))

    def _fools(self, r: Rays, normal: Tensor, radius: Tensor) -> Tensor:
        r.x = self._point(r, normal, radius)
        self.search.logits(r, r.x, None if self.space.eps is None else radius > self.space.eps)
        return r.margin > r.needed

    def _race(self, rows: Rays, steps: int) -> Rays:
        def step(r: Rays) -> None:
            coarse = r.age % 2 == 0
            proposal = direction(self._noise(r, torch.where(coarse, *_SCHEDULE.race_coarseness)))
            radius = torch.where(r.found, _SCHEDULE.shrinkage * r.radius, r.radius)
            fooled = self._fools(r, proposal, radius)
            r.normal, r.found = choose(fooled, proposal, r.normal), r.found | fooled
            r.coarseness = torch.where(fooled, torch.where(coarse, *_SCHEDULE.coarseness), r.coarseness)
            grown = (_SCHEDULE.growth * r.radius).minimum(self.widest)
            r.radius = torch.where(fooled, radius, torch.where(r.found, r.radius, grown))

        return self._steps(step, rows, steps)

    def _track(self, rows: Rays, steps: int) -> Rays:
        def step(r: Rays) -> None:
            tilt = self._noise(r, r.coarseness).mul_(r.focus)
            tilt = direction(tilt.addcmul_(dot(tilt, r.normal), r.normal, value=-1))
            answer = 2 * self._fools(r, r.normal.add(tilt, alpha=_SCHEDULE.tilt), r.radius).to(tilt.dtype) - 1
            r.normal = direction(r.normal.addcmul(answer * r.answers.rsqrt(), tilt))
            # `low` is the recent answers' mean: a run of one kind shows that the radius is far off.
            r.low = r.low.lerp(answer, 0.15)
            pace = (_SCHEDULE.tracking / r.answers).clamp_min(_SCHEDULE.least_tracking) + 0.05 * r.low**6
            r.radius = (r.radius * torch.exp(-answer * pace)).minimum(self.widest)
            r.answers = (r.answers + 1).clamp_max(_SCHEDULE.memory)

        rows.low, rows.focus = rows.full(0), self._focus(rows)
        return self._steps(step, rows, steps)

    def _bisect(self, rows: Rays, steps: int) -> Rays:
        def step(r: Rays) -> None:
            middle = (r.low + r.high) / 2
            fooled = self._fools(r, r.normal, middle)
            r.low, r.high = torch.where(fooled, r.low, middle), torch.where(fooled, middle, r.high)

        rows.low, rows.high = 0.5 * rows.radius, 1.3 * rows.radius
        return self._steps(step, rows, min(steps, 2 * _SCHEDULE.bisections))

    def _consult(self, rows: Rays, prior: Prior) -> Rays:
        """Takes up the prior's guesses where they bring the boundary nearer."""

        def step(r: Rays) -> None:
            # `focus` holds the proposal, and `low` the share of the radius to try it at.
            fooled = self._fools(r, r.focus, r.low * r.radius)
            r.normal, r.found = choose(fooled, r.focus, r.normal), r.found | fooled
            r.radius = torch.where(fooled, r.low * r.radius, r.radius)
            r.low = torch.where(fooled, r.low, r.low.sqrt())

        for blend in (1e3, *_SCHEDULE.blends):
            at = self._point(rows, rows.normal, rows.radius)
            guess = direction(rows.masked(prior(rows, rows.clean if blend > 1 else at)))
            rows.focus, rows.low = direction(rows.normal + blend * guess), rows.full(0.6 if blend > 1 else 0.9)
            rows = self._steps(step, rows, 8 if blend > 1 else 3)
        return rows

    def _focus(self, rows: Rays) -> Tensor:
        """A gradient is large in the same places as its estimate, which shows them sooner than their signs."""
        if len(self.search.shape) < 2 or not len(rows):
            return torch.ones_like(rows.clean)
        planes = rows.normal.view(len(rows), -1, *self.search.shape[-2:])
        power = F.avg_pool2d(planes.square().mean(1, keepdim=True), 5, 1, 2, count_include_pad=False)
        power = power / power.mean((2, 3), keepdim=True).clamp_min(TINY)
        down, across = (torch.hann_window(n + 2, False, device=power.device)[1:-1] for n in power.shape[2:])
        power = power * torch.outer(down, across).sqrt()  # the edges of an image matter least
        return ((power + 0.2) ** (_SCHEDULE.focus / 2)).expand_as(planes).flatten(1)

    def _noise(self, rows: Rays, coarseness: Tensor) -> Tensor:
        """For images, a sum over resolutions, with the spectrum that gradients tend to have."""
        key, shape = randomness.derive(rows.key, rows.age), self.search.shape
        if len(shape) < 2:
            return rows.masked(randomness.normal(key, shape.numel()).to(rows.clean.dtype))
        height, width = shape[-2:]
        channels, noise = shape.numel() // (height * width), None
        for level in range(max(height, width).bit_length() - 2, -1, -1) or (0,):
            size = -(-height >> level), -(-width >> level)
            drawn = randomness.rough_uniform(randomness.derive(key, level), channels * size[0] * size[1]) - 0.5
            drawn = drawn.view(-1, channels, *size).to(rows.clean.dtype)
            drawn = _with_photographic_spectrum(drawn, level, coarseness[..., None, None]) if channels == 3 else drawn
            share = coarseness[..., None, None] ** level * (_SCHEDULE.finest if level == 0 else 1)
            noise = drawn * share if noise is None else F.interpolate(noise, size, mode="bilinear").add_(drawn * share)
        assert noise is not None
        return rows.masked(noise.flatten(1))
