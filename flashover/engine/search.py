"""What an attack's algorithm works with: model calls, the best example so far, and the loop."""

import logging
import math
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from flashover import randomness
from flashover.engine.loop import iterate
from flashover.engine.policies import Policy
from flashover.engine.ranking import rank_within
from flashover.engine.referee import SAFETY
from flashover.engine.rows import Samples, Trajectories, choose
from flashover.engine.sampling import measure
from flashover.errors import InputError
from flashover.goals import Goal
from flashover.models.subject import Subject
from flashover.threats import Space
from flashover.threats.vectors import TINY, largest, length

R = TypeVar("R", bound=Trajectories)
# In shares of the scores' scale, and of the margin itself: the aim rises quickly past a plateau, and creeps back.
_AIM_RISE, _AIM_FALL = (0.005, 0.3), 0.001
log = logging.getLogger(__name__)


class Search:
    """One attack on the samples of one batch that are not yet fooled. Every point that the model sees is a candidate.

    Args:
        model: The model under attack.
        samples: The samples, with flat inputs.
        shape: The shape of one input.
        goal: What examples must achieve.
        policy: Where they may lie, and which is the best.
    """

    def __init__(self, model: Subject, samples: Samples, shape: torch.Size, goal: Goal, policy: Policy) -> None:
        self.model, self.samples, self.shape, self.goal, self.policy = model, samples, shape, goal, policy
        self.space: Space = policy.space
        self.calls, self.soundness = samples.full(0), samples.full(0)
        self.submitted = torch.zeros(len(samples), dtype=torch.bool, device=samples.clean.device)
        """The samples whose best point only the referee will try."""
        self.notes: list[str] = []
        self.doubts: list[str] = []
        self._network, self._snapping = model.networks.exact, self.space

    @property
    def best(self) -> Tensor:
        return self.policy.best

    @property
    def cost(self) -> Tensor:
        return self.policy.cost

    @property
    def solved(self) -> Tensor:
        return self.policy.solved

    @property
    def everyone(self) -> Tensor:
        return torch.ones_like(self.submitted)

    @property
    def blind(self) -> Tensor:
        """Samples whose gradients were mostly zero or not finite."""
        return self.soundness[:, 0] < 0

    @property
    def clean_gap(self) -> Tensor:
        """The margin that each clean input lacks."""
        return (self.samples.needed - self.goal.margin(self.samples.clean_logits, self.samples.anchor))[:, 0]

    @property
    def margin_error(self) -> Tensor:
        """About how far reduced precision misjudges each sample's margin."""
        return self.model.networks.resolution * self.samples.scale[:, 0]

    def rows(self, which: Tensor | None = None, stream: int = 0) -> Trajectories:
        """New trajectories at the clean inputs, for a mask or list of samples; by default the unsolved ones.

        Each `stream` has random numbers of its own.
        """
        which = ~self.solved if which is None else which
        slot = which.nonzero()[:, 0] if which.dtype == torch.bool else which
        rows = Trajectories.of(self.samples[slot])
        rows.slot, rows.key = slot, randomness.derive(rows.key, stream)
        rows.x = rows.best = rows.clean
        rows.cost, rows.margin = rows.full(torch.inf), rows.full(-torch.inf)
        return rows

    def reseed(self) -> None:
        """Gives every stream new random numbers, so that a search can be run again."""
        self.samples = self.samples[:]
        self.samples.key = randomness.derive(self.samples.key, -1)

    def restarted(self, rows: Trajectories) -> Trajectories:
        """New trajectories from where `rows` stand, with no memory of a best point."""
        fresh = self.rows(rows.slot)
        fresh.x = rows.x
        return fresh

    def unsolved(self, rows: R) -> R:
        return rows[~self.solved[rows.slot]]

    def rivals(self, count: int, which: Tensor | None = None, stream: int = 0) -> Trajectories:
        """As `rows`, with one row for each of a sample's `count` likeliest wrong classes, as `rival`."""
        rows = self.rows(which, stream)
        ranked = self.goal.rivals(rows.clean_logits, rows.anchor, count)
        each = torch.arange(ranked.numel(), device=ranked.device)
        rows = rows[each // ranked.shape[1]]
        rows.rival, rows.rank = ranked.reshape(-1, 1), each % ranked.shape[1]
        rows.key = randomness.derive(rows.key, rows.rival)
        return rows

    def logits(self, rows: Trajectories, x: Tensor, outside: Tensor | None = None) -> Tensor:
        """Calls the model at `x`, without gradients. `outside` is as for `gradient`."""
        x = self._admitted(rows, x)
        with torch.no_grad():
            scores, _ = self._ask(rows, x)
        self._observe(rows, x, scores, outside)
        return self.steering_part(scores)

    def gradient(
        self, rows: Trajectories, x: Tensor, loss: Callable[[Tensor], Tensor], outside: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Calls the model at `x`; returns `loss` of the scores, and its gradient with non-finite entries zeroed.

        `outside` is a column that marks the points that lie outside the budget, and so are no candidates.
        """
        x = self._admitted(rows, x).detach().requires_grad_()
        scores, asked = self._ask(rows, x)
        value = self.policy.loss(loss, self.steering_part(scores), rows)
        if not value.requires_grad:
            gradient = torch.zeros_like(x)
        elif (x.is_cpu or self._network is self.model.networks.exact) and self.model.diagnosis.precision < 1e-4:
            (gradient,) = torch.autograd.grad(value.sum(), x, materialize_grads=True)
        else:
            gradient = _gradient_in_range(value, scores, x, rows.scale)
        size = length(gradient := rows.masked(gradient))
        # A length over itself is NaN where it is zero or not finite.
        sound = size.div_(size).nan_to_num_(-1)
        rows.soundness = (sound if asked is None else sound * asked[:, None]).add_(rows.soundness)
        self._observe(rows, x.detach(), scores.detach(), outside)
        return value.detach(), gradient.nan_to_num_(0, 0, 0)

    def run(self, step: Callable[[R], None], rows: R, steps: int, *, exact: bool = False, on_grid: bool = False) -> R:
        """Steps each row until it is `done`, `steps` are taken or the policy releases it; then tries where it ended.

        Args:
            step: Advances the rows, by assigning new tensors to their fields.
            rows: Where to start.
            steps: The most steps for a row.
            exact: Keeps to full precision, for steps that must find the boundary itself.
            on_grid: Rounds each point of a minimising search to `levels`. Under a budget, points always are.
        """
        rows = self._run(step, rows, steps, exact, on_grid, capture=False)
        self.try_last(rows)
        return rows

    def replay(
        self, step: Callable[[R], None], rows: R, steps: int, *, exact: bool = False, on_grid: bool = False
    ) -> R:
        """As `run`, as a CUDA graph where that pays, and leaving the last point untried.

        The step must do the same on the host every time: no `item()`, no branch on a tensor, no state but the rows.
        """
        return self._run(step, rows, steps, exact, on_grid, capture=self.model.networks.capturable)

    def evaluate(self, rows: R, *, on_grid: bool = False) -> R:
        """Calls the model once at each row's `x`, in full precision."""

        def step(r: R) -> None:
            self.logits(r, r.x)

        return self.replay(step, rows, 1, exact=True, on_grid=on_grid)

    def try_last(self, rows: Trajectories) -> None:
        """A step ends on a point that the model has not seen."""
        rows = self.restarted(rows if self.space.eps is None else self.unsolved(rows))
        rows.x = self.space.project(rows.x, rows.clean)
        self.evaluate(rows, on_grid=True)

    def submit(self, rows: Trajectories, x: Tensor) -> None:
        """Hands the last points of unsolved samples to the referee, which saves calling the model on them twice."""
        open_rows = ~self.solved[rows.slot]
        slot = rows.slot[open_rows]
        self.best[slot] = rows.confined(self.space.snap(rows.confined(x), rows.clean))[open_rows]
        self.submitted[slot] = True

    def steering_part(self, scores: Tensor) -> Tensor:
        return scores.chunk(2, 1)[0] if self.model.has_two_scores else scores

    def note(self, line: str) -> None:
        if line not in self.notes:
            self.notes.append(line)

    def _run(self, step: Callable[[R], None], rows: R, steps: int, exact: bool, on_grid: bool, capture: bool) -> R:
        if not len(rows) or not steps:
            return rows
        networks = self.model.networks
        # Under a budget most rows may leave at once, so a CPU waits to see. A graph cannot change its network.
        wary = self.best.is_cpu and self.policy.is_judged and self.space.eps is not None
        networks.expect(len(rows) * min(steps, 2 if wary else steps))
        off_grid = self.space.eps is None and self.space.domain.has_grid and not on_grid
        self._snapping = self.space.off_grid() if off_grid else self.space
        rows = rows[:]
        rows.x, rows.calls, rows.soundness = rows.confined(rows.x), rows.full(0), rows.full(0)
        interval = math.gcd(steps, 10 if not self.best.is_cpu else 5 if self.model.diagnosis.anatomy.is_cheap else 1)
        ledger = self.model.ledger

        def choose_network() -> None:
            self._network = networks.exact if exact and self.policy.is_judged else networks.coarse

        def review(live: R, real: Tensor) -> Tensor:
            self.model.count(len(live) * interval)
            released = self.policy.released(live, real, self._confirmed_cost)
            if wary and not released.all():
                networks.expect(0)
                choose_network()
            return released if ledger is None else released | ledger.denied[live.position]

        def stepped(capacity: int) -> R:
            while True:
                choose_network()
                try:
                    return iterate(
                        step,
                        rows,
                        steps,
                        capacity,
                        check_every=interval,
                        review=review,
                        capture=capture,
                        pad=not ledger,
                    )
                except Exception as error:  # a faster form may fail in any way, on a batch that it was not checked on
                    if isinstance(error, InputError) or not networks.retreat(isinstance(error, torch.OutOfMemoryError)):
                        raise
                    log.debug("A faster form of the model was given up: %r", error)

        ended = self.model.batches.run(stepped, len(rows))
        self.calls.index_add_(0, ended.slot, ended.calls)
        self.soundness.index_add_(0, ended.slot, ended.soundness)
        if off_grid:
            return ended
        if self.model.diagnosis.random and self.policy.is_judged:
            # Within a budget, the point that looked best was only the luckiest.
            ended.best = (
                ended.best
                if self.space.eps is None
                else self._admitted(ended, self.space.project(ended.x, ended.clean))
            )
            self.policy.merge(tried := self.unsolved(ended) if self.space.eps else ended, self._confirmed_cost(tried))
        else:
            self.policy.keep(ended, self._confirmed_cost, self.margin_error * (self._network is not networks.exact))
        return ended

    def _ask(self, rows: Trajectories, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """The scores; and, under a limit, a mask of the rows that were asked. The others get their clean scores."""
        inputs, ledger = x.view(-1, *self.shape), self.model.ledger
        if ledger is None:
            return self._network(inputs.clone()), None
        asked = rank_within(rows.position, rows.full(0)) < ledger.left(rows.position)
        ledger.charge(rows.position, asked)
        ledger.denied[rows.position[~asked]] = True
        if asked.all():
            return self._network(inputs.clone()), asked
        scores = torch.cat([rows.clean_logits] * (1 + self.model.has_two_scores), 1)
        return scores.index_put((asked,), self._network(inputs[asked])) if asked.any() else scores, asked

    def _admitted(self, rows: Trajectories, x: Tensor) -> Tensor:
        return rows.confined(self._snapping.snap(rows.confined(x), rows.clean))

    def _observe(self, rows: Trajectories, x: Tensor, scores: Tensor, outside: Tensor | None = None) -> None:
        rows.calls = rows.calls + getattr(self._network, "draws", 1)
        rows.margin = self.goal.margin(self.steering_part(scores), rows.anchor)
        if self.model.has_two_scores and self.policy.is_judged:
            self._move_the_aim(
                rows, self.goal.margin(scores.chunk(2, 1)[1], rows.anchor) > SAFETY * rows.verdict_margin
            )
        cost = self.policy.cost_of(rows, x, rows.margin)
        cost = cost if outside is None else cost.masked_fill(outside, torch.inf)
        rows.best, rows.cost = choose(cost < rows.cost, x, rows.best), torch.minimum(cost, rows.cost)

    def _move_the_aim(self, rows: Trajectories, fooled: Tensor) -> None:
        """Learns which margin of a surrogate fools the whole model. It is passed just when the whole is `fooled`."""
        further = rows.margin + _AIM_RISE[0] * rows.scale + _AIM_RISE[1] * rows.margin.abs()
        missed = torch.where(rows.margin < rows.needed, rows.needed, further)
        rows.needed = torch.where(fooled, rows.needed.minimum(rows.margin) - _AIM_FALL * rows.scale, missed)

    def _confirmed_cost(self, rows: Trajectories) -> Tensor:
        exact, random = self.model.networks.exact, self.model.diagnosis.random
        if not len(rows) or (self._network is exact and not random):
            return rows.cost
        found = measure(self.model, self.goal, rows.best.view(-1, *self.shape), rows.anchor, rows.verdict_margin, exact)
        self.calls.index_add_(0, rows.slot, found.calls)
        rows = rows[:]
        rows.needed = rows.verdict_margin + 1.5 * found.error if random else rows.needed
        return self.policy.cost_of(rows, rows.best, self.goal.margin(found.scores, rows.anchor))


def _gradient_in_range(value: Tensor, scores: Tensor, x: Tensor, scale: Tensor) -> Tensor:
    """The gradient by way of a backward pass that float16 can hold, however far the loss has saturated."""
    (upstream,) = torch.autograd.grad(value.sum(), scores, retain_graph=True, materialize_grads=True)
    steepest, level = largest(upstream.flatten(1)).clamp_min(TINY), 256 / scale
    seed = (upstream.flatten(1) / steepest * level).view_as(upstream)
    return torch.autograd.grad(scores, x, seed, materialize_grads=True)[0] / level * steepest
