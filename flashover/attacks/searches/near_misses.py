"""A long search for the samples that an audit has almost broken.

Their best example is a local maximum with a margin just short of zero. Annealing with loud noise ends at much the same
maximum every time, so each round shakes a different part of the input, and Adam then settles on the kinks of the
network, where sign steps would only oscillate.
"""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from flashover import randomness
from flashover.attacks.searches import adam
from flashover.attacks.searches.annealing import Annealing
from flashover.attacks.searches.ascent import Noise, rival_margin, start_at_random
from flashover.attacks.searches.cascade import climb
from flashover.attacks.searches.sweeps import Ascent
from flashover.engine.ranking import rank_within
from flashover.engine.rows import Trajectories, choose
from flashover.engine.search import Search
from flashover.threats import Linf


@dataclass(frozen=True)
class NearMissSchedule:
    # For the samples that lack less than this share of the clean input's margin.
    below: float = 0.05
    # A noisy ascent toward each class shows which to aim at. The second best gets one row of each round.
    rivals: int = 9
    race: Ascent = Ascent(50, 1, 0.5, Noise(1.7, inside=True))
    # Each row of a round: the share of the input that is shaken, the cells across an image in which that is chosen
    # (none for single values), and whether the other values start from the best point.
    rows: tuple[tuple[float, int, bool], ...] = (
        (1, 0, False),
        (0.5, 0, False),
        (0.3, 0, True),
        (0.15, 4, True),
        (0.3, 6, True),
        (0.7, 0, False),
    )
    # The noise on the values that are not shaken, as a share of that on the others.
    calm: float = 0.15
    # Most rounds keep the noise inside the budget. Every third lets it out, which suits a smooth model.
    noises: tuple[Noise, ...] = Noise(2.2, inside=True), Noise(1.5), Noise(1.7, inside=True)
    sizes: Annealing = Annealing(300, 1.5, 0.004)
    betas: tuple[float, float] = 0.5, 0.9


_SCHEDULE = NearMissSchedule()


class _Shaken(Trajectories, adam.AdamRows):
    loudness: Tensor


def search_near_misses(search: Search, rounds: int) -> None:
    """The first rounds are the same however many follow."""
    near = (search.cost[:, 0] < _SCHEDULE.below * search.clean_gap) & ~search.solved
    if rounds < 1 or not near.any():
        return
    raced = start_at_random(search, search.rivals(_SCHEDULE.rivals, near))
    raced = climb(search, raced, rival_margin(search), _SCHEDULE.race)
    place = rank_within(raced.slot, -raced.highest_loss)
    for number in range(rounds):
        aims = [search.unsolved(raced[place == (n == len(_SCHEDULE.rows) - 1)]) for n in range(len(_SCHEDULE.rows))]
        if not len(aims[0]):
            return
        starts = [
            _shaken(search, aim, len(aims) * number + n, *row)
            for n, (aim, row) in enumerate(zip(aims, _SCHEDULE.rows, strict=True))
            if len(aim)
        ]
        _anneal(search, _Shaken.join(starts), _SCHEDULE.noises[number % len(_SCHEDULE.noises)])


def _shaken(search: Search, aim: Trajectories, stream: int, share: float, cells: int, from_best: bool) -> _Shaken:
    rows, shape = _Shaken.of(start_at_random(search, search.rows(aim.slot, stream))), search.shape
    key = randomness.derive(rows.key, -1)
    if cells and len(shape) >= 2:
        draws = F.interpolate(randomness.uniform(key, cells**2).view(-1, 1, cells, cells), shape[-2:])
        draws = draws.flatten(1).repeat(1, shape[:-2].numel())
    else:
        draws = randomness.uniform(key, shape.numel())
    chosen = (draws < share).to(rows.x.dtype)
    rows.x = search.space.project(choose(chosen, rows.x, search.best[rows.slot]) if from_best else rows.x, rows.clean)
    rows.rival, rows.loudness = aim.rival, chosen.clamp_min(_SCHEDULE.calm)
    adam.reset(rows)
    return rows


def _anneal(search: Search, rows: _Shaken, noise: Noise) -> None:
    space, lead, sizes = search.space, rival_margin(search), _SCHEDULE.sizes

    def step(r: _Shaken) -> None:
        x, outside = noise.added(space, r, sizes.steps, r.loudness)
        mean, pace = adam.moments(r, search.gradient(r, x, lambda z: lead(z, r), outside)[1], _SCHEDULE.betas, 1e-12)
        heading = mean * pace if isinstance(space.norm, Linf) else space.heading(mean, r.x)
        r.x = space.project(r.x + (space.eps or 0) * sizes.geometric(r.age).to(x.dtype) * heading, r.clean)

    search.replay(step, rows, sizes.steps, exact=True)
