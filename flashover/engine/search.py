"""What an attack's algorithm works with: model calls, the best example so far, and the loop."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from flashover import randomness
from flashover.engine.graphs import Step
from flashover.engine.loop import iterate
from flashover.engine.ranking import lowest_of_each
from flashover.engine.rows import Rows, choose
from flashover.goals.classification import Goal, others
from flashover.models.prepared import Network, PreparedModel
from flashover.threats import norms
from flashover.threats.space import Space

Loss = Callable[[Tensor], Tensor]


class Search:
    """One attack on the samples of one batch that are not yet fooled.

    Inputs are flat, (rows, features), and anything that is one number a row is a column. Every point that the model
    sees is a candidate. Its score is its distance if it fools the model and infinity if not or, under a budget, the
    margin that it still lacks. The lowest score wins.

    Args:
        model: The model under attack.
        samples: `clean` inputs, their `clean_logits`, the `anchor` class of the goal, the margin `needed`, the
            logits' `scale`, and a random `key`.
        shape: The shape of one input.
        space: Where examples may lie.
        goal: What they must achieve.
        training: For adversarial training, which stops for no success.
        loss: Replaces the loss of every gradient.
    """

    def __init__(
        self,
        model: PreparedModel,
        samples: Rows,
        shape: torch.Size,
        space: Space,
        goal: Goal,
        *,
        training: bool = False,
        loss: Callable[[Tensor, Rows], Tensor] | None = None,
    ) -> None:
        self.model, self.samples, self.shape, self.space, self.goal = model, samples, shape, space, goal
        self.training, self.loss = training, loss
        self.best = samples.clean.clone()
        self.score = samples.full(torch.inf)
        self.calls = samples.full(0)
        self.gradients = samples.full(0)
        self.sound_gradients = samples.full(0)
        self.unjudged = torch.zeros(len(samples), dtype=torch.bool, device=self.best.device)
        self.notes: list[str] = []
        self.doubts: list[str] = []
        self._network: Network = model.exact
        self._space = space
        self._step_calls = self._step_gradients = 0

    @property
    def solved(self) -> Tensor:
        if self.training:
            return ~self.everyone
        return self.score[:, 0] < (torch.inf if self.space.eps is None else 0)

    @property
    def everyone(self) -> Tensor:
        return torch.ones_like(self.unjudged)

    @property
    def blind(self) -> Tensor:
        """Samples whose gradients were mostly zero or not finite."""
        return (2 * self.sound_gradients < self.gradients)[:, 0]

    @property
    def clean_gap(self) -> Tensor:
        """The margin that each clean input lacks."""
        return (self.samples.needed - self.goal.margin(self.samples.clean_logits, self.samples.anchor))[:, 0]

    @property
    def blur(self) -> Tensor:
        """About how far reduced precision misjudges each sample's margin."""
        return self.model.resolution * self.samples.scale[:, 0]

    def rows(self, which: Tensor | None = None, stream: int = 0) -> Rows:
        """New trajectories at the clean inputs, for a mask or list of samples; by default the unsolved ones.

        Each `stream` has random numbers of its own.
        """
        which = ~self.solved if which is None else which
        slot = which.nonzero()[:, 0] if which.dtype == torch.bool else which
        rows = self.samples[slot]
        rows.slot, rows.key = slot, randomness.derive(rows.key, stream)
        rows.x = rows.best = rows.clean
        rows.score, rows.margin = rows.full(torch.inf), rows.full(-torch.inf)
        rows.sound_gradients = rows.full(0)
        return rows

    def restarted(self, rows: Rows) -> Rows:
        """New trajectories from where `rows` stand, with no memory of a best point."""
        fresh = self.rows(rows.slot)
        fresh.x = rows.x
        return fresh

    def rivals(self, count: int, which: Tensor | None = None, stream: int = 0) -> Rows:
        """As `rows`, with one row for each of a sample's `count` likeliest wrong classes, as `rival`."""
        rows = self.rows(which, stream)
        count = 1 if self.goal.targeted else min(count, rows.clean_logits.shape[1] - 1)
        ranked = others(rows.clean_logits, rows.anchor).topk(count).indices
        rows = rows[torch.arange(len(rows), device=ranked.device).repeat_interleave(count)]
        rows.rival, rows.rank = ranked.reshape(-1, 1), torch.arange(len(rows), device=ranked.device) % count
        rows.key = randomness.derive(rows.key, rows.rival)
        return rows

    def logits(self, rows: Rows, x: Tensor) -> Tensor:
        """Calls the model at `x`, without gradients."""
        x = self._space.snap(x, rows.clean)
        with torch.no_grad():
            logits = self._network(x.view(-1, *self.shape).clone())
        self._observe(rows, x, logits)
        return logits

    def gradient(self, rows: Rows, x: Tensor, loss: Loss) -> tuple[Tensor, Tensor]:
        """Calls the model at `x`; returns `loss` of the logits, and its gradient with non-finite entries zeroed."""
        x = self._space.snap(x, rows.clean).detach().requires_grad_()
        logits = self._network(x.view(-1, *self.shape).clone())
        value = loss(logits) if self.loss is None else self.loss(logits, rows)
        gradient = None
        if value.requires_grad:
            # Dividing by the logits' scale keeps a GPU's float16 backward pass in range.
            seed = 256 / rows.scale if x.is_cuda else None
            (gradient,) = torch.autograd.grad((value if seed is None else value * seed).sum(), x, allow_unused=True)
            gradient = gradient if gradient is None or seed is None else gradient / seed
        gradient = torch.zeros_like(x) if gradient is None else gradient
        length = norms.size(gradient, "l2")
        # A length over itself is NaN where it is zero or not finite.
        rows.sound_gradients = length.div_(length).nan_to_num_(0).add_(rows.sound_gradients)
        self._step_gradients += 1
        self._observe(rows, x.detach(), logits.detach())
        return value.detach(), gradient.nan_to_num_(0, 0, 0)

    def run(self, step: Step, rows: Rows, steps: int, *, exact: bool = False, on_grid: bool = False) -> Rows:
        """Steps each row until it is `done`, `steps` are taken or, under a budget, its sample is broken.

        Args:
            step: Advances the rows. It must not make the host wait: no `item()`, no branch on a tensor.
            rows: Where to start.
            steps: The most steps for a row.
            exact: Keeps to full precision, for steps that must find the boundary itself.
            on_grid: Rounds each point of a minimising search to `levels`. Under a budget, points always are.
        """
        if not len(rows) or not steps:
            return rows
        self.model.expect(len(rows) * steps)
        self._network = self.model.exact if exact and not self.training else self.model.coarse
        off_grid = self.space.eps is None and self.space.levels is not None and not on_grid
        self._space = replace(self.space, levels=None) if off_grid else self.space
        rows = rows[:]
        rows.sound_gradients = rows.full(0)
        on_cpu, cheap = self.best.is_cpu, 0 < self.model.anatomy.multiplications < 3e6
        interval = math.gcd(steps, 10 if not on_cpu else 5 if cheap else 1)

        def counted(live: Rows) -> None:
            # A step has no branches, so each makes as many calls as the last.
            self._step_calls = self._step_gradients = 0
            step(live)

        def review(live: Rows, real: Tensor) -> Tensor:
            self.model.count(len(live) * interval)
            return self._broken(live, real)

        capture = self.model.fast and not self.model.random
        stepping = partial(iterate, counted, rows, steps, check_every=interval, review=review, capture=capture)
        rows = self.model.within_memory(lambda: stepping(capacity=self.model.capacity), len(rows))
        ages = rows.age.to(self.calls.dtype)
        self.calls.index_add_(0, rows.slot, ages, alpha=self._step_calls)
        self.gradients.index_add_(0, rows.slot, ages, alpha=self._step_gradients)
        self.sound_gradients.index_add_(0, rows.slot, rows.sound_gradients)
        if not off_grid:
            self._keep_best(rows)
        return rows

    def evaluate(self, rows: Rows, *, on_grid: bool = False) -> Rows:
        """Calls the model once at each row's `x`, in full precision."""

        def step(r: Rows) -> None:
            self.logits(r, r.x)

        return self.run(step, rows, 1, exact=True, on_grid=on_grid)

    def submit(self, rows: Rows, x: Tensor) -> None:
        """Hands the last points of unsolved samples to the referee, which saves calling the model on them twice."""
        open_rows = ~self.solved[rows.slot]
        slot = rows.slot[open_rows]
        self.best[slot] = self.space.snap(x[open_rows], rows.clean[open_rows])
        self.unjudged[slot] = True

    def note(self, line: str) -> None:
        if line not in self.notes:
            self.notes.append(line)

    def _score(self, rows: Rows, x: Tensor, margin: Tensor) -> Tensor:
        if self.space.eps is None:
            return torch.where(margin > rows.needed, self.space.distance(x, rows.clean), torch.inf)
        return (rows.needed - margin).nan_to_num(torch.inf, torch.inf)

    def _observe(self, rows: Rows, x: Tensor, logits: Tensor) -> None:
        self._step_calls += 1
        rows.margin = self.goal.margin(logits, rows.anchor)
        score = self._score(rows, x, rows.margin)
        rows.best = choose(score < rows.score, x, rows.best)
        rows.score = torch.minimum(score, rows.score)

    def _confirmed_score(self, rows: Rows) -> Tensor:
        """The score of each row's best point in full precision."""
        if self._network is self.model.exact:
            return rows.score
        logits = self.model.logits(rows.best.view(-1, *self.shape), self.model.exact)
        self.calls.index_add_(0, rows.slot, rows.full(1))
        return self._score(rows, rows.best, self.goal.margin(logits, rows.anchor))

    def _broken(self, live: Rows, real: Tensor) -> Tensor:
        """Records the samples that `live` has broken within the budget, and says which rows they free."""
        if self.space.eps is None or self.training:
            return torch.zeros_like(real)
        if live.score.min().item() < 0:
            claims = ((live.score[:, 0] < 0) & real & ~self.solved[live.slot]).nonzero()[:, 0]
            if len(claims):
                score = self._confirmed_score(claimed := live[claims])
                live.score.index_copy_(0, claims, score)
                self._merge(claimed, score)
        return self.solved[live.slot]

    def _keep_best(self, rows: Rows) -> None:
        if self.space.eps is not None:
            # A success counts once it is confirmed, and reduced precision may have hidden one in a near miss.
            self._merge(rows, rows.score if self.training else rows.score.clamp_min(0))
            if self.model.resolution and self._network is not self.model.exact and not self.training:
                near = rows[(rows.score[:, 0] < 3 * self.blur[rows.slot]) & ~self.solved[rows.slot]]
                if len(near):
                    self._merge(near, self._confirmed_score(near))
            return
        rows = rows[(rows.score < self.score[rows.slot])[:, 0]]
        if len(rows):
            self._merge(rows, self._confirmed_score(rows))

    def _merge(self, rows: Rows, score: Tensor) -> None:
        winners = (score < self.score[rows.slot])[:, 0].nonzero()[:, 0]
        if len(winners) > 1:
            winners = winners[lowest_of_each(rows.slot[winners], score[winners])]
        slot = rows.slot[winners]
        self.best.index_copy_(0, slot, rows.best.index_select(0, winners))
        self.score.index_copy_(0, slot, score[winners])
