"""One attack on one batch: checking the input, running the search group by group, and the referee's verdict."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from flashover import randomness
from flashover.attacks.result import AttackResult
from flashover.engine import referee
from flashover.engine.policies import Smallest, WithinBudget
from flashover.engine.rows import Samples
from flashover.engine.sampling import margin_deviation, measure
from flashover.engine.search import Search
from flashover.errors import require
from flashover.goals import Goal
from flashover.metrics import Evidence
from flashover.models import checks
from flashover.models.isolation import isolated
from flashover.models.memory import group_size
from flashover.models.prepared import PreparedModel
from flashover.models.subject import Subject
from flashover.networks.outputs import Model
from flashover.threats import Space


@dataclass(frozen=True)
class Trial:
    """`Attack` describes the fields, and the arguments of a call."""

    algorithm: Callable[[Search], None]
    space: Space
    goal: Goal
    evidence: Evidence
    extra_margin: float
    seed: int

    def __call__(
        self,
        model: Model | PreparedModel,
        inputs: Tensor,
        labels: Tensor | None,
        targets: Tensor | None,
        indices: Tensor | None = None,
        free: Callable[[], Tensor | None] = lambda: None,
    ) -> AttackResult:
        checks.check_inputs(inputs, (self.space.domain.low.tolist(), self.space.domain.high.tolist()))
        indices = torch.arange(len(inputs)) if indices is None else indices
        require(len(indices) == len(inputs), f"There are {len(indices)} indices for {len(inputs)} inputs.")
        prepared = model if isinstance(model, PreparedModel) else PreparedModel(model)
        aim = self.goal if targets is None else self.goal.aimed()
        with isolated(prepared.model, inputs.device, self.seed) as generators:
            inputs, samples = inputs.detach().contiguous(), Samples()
            space = self.space.like(inputs, mask := free())
            subject, scores = prepared.examined(inputs, generators, self.goal)
            checks.check_logits(scores)
            given, labels = labels, self.goal.anchors(labels, scores, "labels")
            if subject.diagnosis.random:
                scores = measure(
                    subject, self.goal, inputs, labels, torch.zeros_like(inputs.view(len(inputs), -1)[:, :1])
                ).scores
                labels = self.goal.anchors(given, scores, "labels")
            samples.clean, samples.clean_logits = inputs.view(len(inputs), -1), scores
            samples.anchor = labels if targets is None else aim.anchors(targets, scores, "targets")
            margin = aim.tolerance(scores, subject.diagnosis.precision)
            samples.verdict_margin, samples.scale = (
                self.extra_margin + margin,
                aim.scale(scores).clamp_min(1e3 * margin),
            )
            samples.key = randomness.sample_keys(self.seed, indices.to(inputs.device))
            samples.position = torch.arange(len(inputs), device=inputs.device)
            if mask is not None:
                samples.free = mask
            aimed = replace(self, goal=aim, space=space)
            hearing = Hearing(aimed, samples, inputs.shape[1:])
            hearing.hold(subject)
            return hearing.result(self.goal, labels, targeted=targets is not None)


class Hearing:
    """The examples that the referee has accepted so far, one for each sample of a batch."""

    def __init__(self, trial: Trial, samples: Samples, shape: torch.Size) -> None:
        self.trial, self.samples, self.shape = trial, samples, shape
        self.success = trial.goal.met(samples.clean_logits, samples.anchor)[:, 0]
        self.examples, self.scores = samples.clean.clone(), samples.clean_logits.clone()
        self.distance = samples.full(torch.inf)[:, 0].masked_fill_(self.success, 0)
        self.queries = torch.ones_like(samples.position)
        self.notes: list[str] = []
        self.doubts: list[str] = []

    def hold(self, model: Subject) -> None:
        self.notes += model.diagnosis.notes
        for group in (~self.success).nonzero()[:, 0].split(group_size(self.success.device, self.shape.numel())):
            if len(group) and len(overruled := self._attempt(group, model, referee.SAFETY)):
                self._attempt(overruled, model.plain(), 3 * referee.SAFETY)
        if self.trial.space.eps is None and not self.success.all():
            self.doubts.append("Some samples were never fooled. With no budget, that is the attack's failure.")

    def _attempt(self, todo: Tensor, model: Subject, lead: float) -> Tensor:
        """Searches for these samples, and returns those on which the referee overruled the search."""
        trial, space, rows = self.trial, self.trial.space, self.samples[todo]
        rows.needed = trial.extra_margin + lead * (rows.verdict_margin - trial.extra_margin)
        if model.diagnosis.random:  # a search must not take its own luck for a success
            draws = [model.scores(rows.clean.view(-1, *self.shape)) for _ in range(16)]
            rows.needed = rows.needed + lead / 2 * margin_deviation(trial.goal, draws, rows.anchor)
        policy = (Smallest if space.eps is None else WithinBudget)(rows, space)
        trial.algorithm(search := Search(model, rows, self.shape, trial.goal, policy))
        claims = (search.solved | search.submitted).nonzero()[:, 0]
        examples, claimed = search.best[claims], todo[claims]
        verdict = referee.judge(
            lambda s, x: measure(model, trial.goal, x.view(-1, *self.shape), s.anchor, s.verdict_margin),
            space,
            trial.goal,
            rows[claims],
            examples,
        )
        won, examples = claimed[verdict.success], examples[verdict.success]
        self.success[won], self.examples[won], self.scores[won] = True, examples, verdict.scores[verdict.success]
        self.distance[won] = space.distance(examples, self.samples.clean[won])[:, 0]
        self.queries[todo] += search.calls[:, 0].long()
        self.queries[claimed] += verdict.calls
        self.notes += search.notes
        self.doubts += search.doubts
        return claimed[search.solved[claims] & ~verdict.success]

    def result(self, goal: Goal, labels: Tensor, targeted: bool) -> AttackResult:
        """`goal` is the untargeted one, by which the model is right or wrong."""
        clean_scores = self.samples.clean_logits
        return AttackResult(
            adversarial=self.examples.view(-1, *self.shape),
            success=self.success,
            distance=self.distance,
            queries=self.queries,
            labels=labels.squeeze(1),
            clean_prediction=goal.predict(clean_scores),
            adversarial_prediction=goal.predict(self.scores),
            clean_correct=~goal.met(clean_scores, labels)[:, 0],
            broken=goal.met(self.scores, labels)[:, 0],
            evidence=replace(self.trial.evidence, targeted=targeted, doubts=tuple(dict.fromkeys(self.doubts))),
            notes=tuple(dict.fromkeys(self.notes)),
        )
