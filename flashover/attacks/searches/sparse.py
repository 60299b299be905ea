"""Changing as few pixels as possible.

A row keeps a running mean of its gradients, which sees each pixel both changed and unchanged, and a value that each
pixel would take. At every step it changes the pixels that promise most by that mean. With no budget, their number falls
with each success.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from flashover import randomness
from flashover.attacks.searches.annealing import Annealing
from flashover.attacks.searches.ascent import goal_loss, rival_margin
from flashover.attacks.searches.redraws import redraw_while_better
from flashover.engine.ranking import rank_within
from flashover.engine.rows import Trajectories
from flashover.engine.search import Search
from flashover.threats import L0
from flashover.threats.vectors import direction


@dataclass(frozen=True)
class SparseSchedule:
    # The rates are the weight of the latest gradient in the mean. Each round of the race keeps that many rivals.
    opening: Annealing = Annealing(40, 0.5, 0.1)
    rivals: int = 9
    rounds: tuple[tuple[Annealing, int], ...] = (Annealing(8, 0.5, 0.2), 3), (Annealing(20, 0.3, 0.1), 1)
    restart: Annealing = Annealing(50, 0.15, 0.03)
    restarts: int = 2
    # Within a budget, more restarts go to the samples that lack less than a share of their margin, which falls.
    audit_restarts: int = 12
    hopeful_below: float = 1.2
    # Gradients may mislead, so random search has the last word: briefly, and at length where it has done better.
    random_steps: tuple[int, int] = 60, 2500
    # The values move by this many times the rate, in shares of their range.
    stride: float = 3
    # Promises are blurred by this share, so that near ties are all tried.
    jitter: float = 0.2
    # Every other step changes twice the pixels, each by up to this share less, to see the slopes on their way.
    faintness: float = 0.8
    # With no budget, every fourth step drops up to this share of them, since fewer sometimes do more.
    leap: float = 0.7
    # Until the first success the count grows by this factor. After each, it is this share of the best.
    growth: float = 1.5
    shrinkage: float = 0.9


_SCHEDULE = SparseSchedule()


class Sparse(Trajectories):
    pull: Tensor
    """The running mean of the gradients."""
    values: Tensor
    count: Tensor
    record: Tensor
    """The fewest changes known to fool the model."""
    nearest: Tensor
    """The highest loss so far at this count."""


def search_sparsely(search: Search, effort: float = 1.0) -> None:
    """Within the search's budget, or for the fewest changes."""
    budgeted = search.space.eps is not None
    opened = _choose_sites(search, _started(search, search.rows()), _SCHEDULE.opening.times(effort), to_rival=False)
    rivals = _started(search, search.rivals(_SCHEDULE.rivals, ~search.solved if budgeted else search.everyone))
    for rates, kept in _SCHEDULE.rounds:
        rivals = _choose_sites(search, rivals, rates.times(effort), to_rival=True)
        rivals = rivals[rank_within(rivals.slot, 100 * rivals.count - (rivals.nearest / rivals.scale).tanh()) < kept]
    for number in range(round(effort * (_SCHEDULE.audit_restarts if budgeted else _SCHEDULE.restarts))):
        to_rival = number % 2 == 0
        rows = (rivals if to_rival else opened)[:]
        if budgeted and number >= _SCHEDULE.restarts:
            rows = rows[(search.cost[:, 0] < _SCHEDULE.hopeful_below / number * search.clean_gap)[rows.slot]]
        rows.key = randomness.derive(rows.key, number)
        rows.pull = direction(search.best[rows.slot] - rows.clean).lerp(rows.pull, 0.7)
        _choose_sites(search, rows, _SCHEDULE.restart, to_rival)
    if budgeted and search.policy.is_judged:
        redraw_while_better(search, _SCHEDULE.random_steps)


def _started(search: Search, start: Trajectories) -> Sparse:
    rows = Sparse.of(start)
    rows.pull, rows.values = torch.zeros_like(rows.clean), rows.clean
    rows.count, rows.nearest = rows.full(1 if search.space.eps is None else search.space.eps), rows.full(-torch.inf)
    return rows


def _choose_sites(search: Search, rows: Sparse, rates: Annealing, to_rival: bool) -> Sparse:
    norm, domain, eps = search.space.norm, search.space.domain, search.space.eps
    assert isinstance(norm, L0)
    loss, sites = (rival_margin if to_rival else goal_loss)(search), search.shape.numel() // norm.channels

    def below(record: Tensor) -> Tensor:
        return (_SCHEDULE.shrinkage * record).ceil().minimum(record - 1).clamp(1, sites)

    def step(r: Sparse) -> None:
        outside = None if eps is None else norm.size(r.x - r.clean) > eps
        value, gradient = search.gradient(r, r.x, lambda scores: loss(scores, r), outside)
        rate, key = rates.geometric(r.age).to(gradient.dtype), randomness.derive(r.key, r.age)
        r.pull, r.nearest = r.pull.lerp(direction(gradient), rate), torch.maximum(r.nearest, value)
        r.values = domain.clip(r.values + _SCHEDULE.stride * rate * domain.width * gradient.sign())
        probing = (r.age % 2 == 0) & (r.age < rates.steps - 2)
        if eps is None:
            r.record = torch.minimum(r.record, r.cost)
            count = torch.where(r.record.isinf(), (_SCHEDULE.growth * r.count).ceil().clamp_max(sites), below(r.record))
            r.nearest, r.count, r.done = r.nearest.masked_fill(count != r.count, -torch.inf), count, r.record <= 1
            count = count * (1 - _SCHEDULE.leap * (r.age % 4 == 1) * randomness.uniform(randomness.derive(key, -1), 1))
        else:
            count = r.count
        noise = randomness.rough_uniform(key, 2 * sites).to(gradient.dtype)
        clean, values = norm.by_site(r.clean), norm.by_site(r.values)
        promise = ((values - clean) * norm.by_site(r.pull)).sum(1) * (1 - _SCHEDULE.jitter * noise[:, :sites])
        ranked = promise.topk(len(places))
        taken = (places < count * (1 + probing)) & (ranked.values > 0)
        chosen = torch.zeros_like(promise, dtype=torch.bool).scatter(1, ranked.indices, taken)
        values = values.lerp(clean, (_SCHEDULE.faintness * probing * noise[:, sites:])[:, None])
        r.x = domain.clip(torch.where(chosen[:, None], values, clean).flatten(1))

    rows = rows[search.cost[rows.slot, 0] > 1] if eps is None else search.unsolved(rows)
    if not len(rows):
        return rows
    rows.record, rows.cost = search.cost[rows.slot], rows.full(torch.inf)
    if eps is None:
        rows.count = torch.where(rows.record.isinf(), rows.count, below(rows.record))
    most = 2 * (float(rows.record.max()) if eps is None else eps)
    places = torch.arange(int(min(sites, most)), device=rows.clean.device)
    return search.replay(step, rows, rates.steps, on_grid=True)
