"""Running an algorithm on each approach to a model, group by group, and keeping what the referee accepts."""

from collections.abc import Callable

import torch
from torch import Tensor

from flashover.engine import referee
from flashover.engine.policies import Smallest, WithinBudget
from flashover.engine.rows import Samples
from flashover.engine.sampling import Measured, margin_deviation, measure
from flashover.engine.search import Search
from flashover.goals import Goal
from flashover.models.memory import group_size
from flashover.models.subject import Subject
from flashover.threats import Space

_HIDING = (
    "The model's gradients are missing or misleading, and no surrogate made up for them, so it may be less robust "
    "than it looks. Name a differentiable stand-in as `surrogate`."
)
_OUTSIDE = "The search fooled the model on samples that stand, with examples that lie outside the threat."
_NEVER_FOOLED = "Some samples were never fooled. With no budget, that is the attack's failure."


class Hearing:
    """Holds the best example that the referee has accepted for each sample of a batch."""

    def __init__(
        self,
        algorithm: Callable[[Search], None],
        space: Space,
        goal: Goal,
        extra_margin: float,
        samples: Samples,
        shape: torch.Size,
    ) -> None:
        self._algorithm, self._space, self._goal, self._extra_margin = algorithm, space, goal, extra_margin
        self._samples, self._shape = samples, shape
        self.success = goal.met(samples.clean_logits, samples.anchor)[:, 0]
        self.examples, self.scores = samples.clean.clone(), samples.clean_logits.clone()
        self.distance = samples.full(torch.inf)[:, 0].masked_fill_(self.success, 0)
        self.queries, self.remedies = torch.ones_like(samples.position), [""] * len(samples)
        self.notes: list[str] = []
        self.doubts: list[str] = []
        self._guided = self.success.clone()
        """The samples on which some search had a gradient to trust, or needed none."""
        self._strayed = torch.zeros_like(self.success)

    def hold(self, approaches: list[Subject]) -> None:
        minimising = self._space.eps is None
        for model in approaches:
            todo = (self.distance > 0 if minimising else ~self.success).nonzero()[:, 0]
            if len(todo) and model.surrogate is not None:
                self.notes.append(f"The attack steered by {model.surrogate.description}, and was judged on the whole.")
            for group in todo.split(group_size(todo.device, self._shape.numel())):
                overruled = self._attempt(group, model, referee.SAFETY) if len(group) else group
                # On a random model that may have been bad luck, and a wider lead would loosen the distance.
                if len(overruled) and minimising and model.diagnosis.random:
                    overruled = self._attempt(overruled, model, referee.SAFETY)
                if len(overruled):
                    self._attempt(overruled, model.plain(), 3 * referee.SAFETY)
        if not (self._guided if minimising else self._guided | self.success).all():
            self.doubts.append(_HIDING)
        if (self._strayed & ~self.success).any():
            self.doubts.append(_OUTSIDE)
        if minimising and not self.success.all():
            self.doubts.append(_NEVER_FOOLED)
        if (ledger := approaches[0].ledger) is not None:
            self.queries = ledger.spent
            if (ledger.denied if minimising else ledger.denied & ~self.success).any():
                self.doubts.append(f"The attack was cut short on some samples by max_queries, {ledger.limit}.")

    def _attempt(self, todo: Tensor, model: Subject, lead: float) -> Tensor:
        """Searches for these samples, and returns those on which the referee overruled the search."""
        if (ledger := model.ledger) is not None:
            ledger.denied[todo] |= (spent := ledger.left(todo) < model.has_two_scores)
            if not len(todo := todo[~spent]):
                return todo
            ledger.charge(todo, model.has_two_scores)
        rows = self._as_steered(self._samples[todo], model, lead)
        policy = (Smallest if self._space.eps is None else WithinBudget)(rows, self._space)
        self._algorithm(search := Search(model, rows, self._shape, self._goal, policy))
        self.queries[todo] += search.calls[:, 0].long()
        self._guided[todo] |= ~search.blind & model.trusted
        self.notes += search.notes
        self.doubts += search.doubts

        def try_on_model(samples: Samples, x: Tensor) -> Measured:
            return measure(model, self._goal, x.view(-1, *self._shape), samples.anchor, samples.verdict_margin)

        claims = (search.solved | search.submitted).nonzero()[:, 0]
        examples, claimed = search.best[claims], self._samples[todo[claims]]
        verdict = referee.judge(try_on_model, self._space, self._goal, claimed, examples)
        self.queries[claimed.position] += verdict.calls
        self._strayed[claimed.position] |= search.solved[claims] & ~verdict.valid
        if ledger is not None:
            ledger.charge(claimed.position, verdict.calls)
        distance = self._space.distance(examples, claimed.clean)[:, 0]
        better = (verdict.success & (distance < self.distance[claimed.position])).nonzero()[:, 0]
        won = claimed.position[better]
        self.success[won], self.examples[won], self.scores[won] = True, examples[better], verdict.scores[better]
        self.distance[won] = distance[better]
        for place, blind in zip(won.tolist(), search.blind[claims[better]].tolist(), strict=True):
            self.remedies[place] = "gradient-free search" if blind else "a surrogate" if model.surrogate else ""
        return claimed.position[search.solved[claims] & ~verdict.success]

    def _as_steered(self, rows: Samples, model: Subject, lead: float) -> Samples:
        """The samples with their scores, and the margin to aim for, on the networks that the search will call."""
        inputs = rows.clean.view(-1, *self._shape)

        def steering_scores() -> Tensor:
            return (
                model.scores(inputs, model.networks.coarse).chunk(2, 1)[0]
                if model.has_two_scores
                else model.scores(inputs)
            )

        tolerance = rows.verdict_margin - self._extra_margin
        if model.has_two_scores:
            rows.clean_logits = steering_scores()
            tolerance = self._goal.tolerance(rows.clean_logits, model.diagnosis.precision)
        rows.needed = self._extra_margin + lead * tolerance
        rows.scale = self._goal.scale(rows.clean_logits).maximum(1e3 * self._goal.tolerance(rows.clean_logits, 0))
        if model.diagnosis.random:  # a search must not take its own luck for a success
            draws = [steering_scores() for _ in range(16)]
            rows.needed = rows.needed + lead / 2 * margin_deviation(self._goal, draws, rows.anchor)
        return rows
