"""One attack on one batch: checking the input, examining the model, and making the result."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from flashover import randomness
from flashover.attacks.hearing import Hearing
from flashover.attacks.result import AttackResult
from flashover.engine.rows import Samples
from flashover.engine.sampling import measure
from flashover.engine.search import Search
from flashover.errors import require
from flashover.goals import Goal
from flashover.metrics import Evidence
from flashover.models import checks
from flashover.models.isolation import isolated
from flashover.models.ledger import Ledger
from flashover.models.prepared import PreparedModel
from flashover.models.remedies import Remedies
from flashover.models.service import Service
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
    uses_gradients: bool
    max_queries: int | None
    remedies: Callable[[torch.device], Remedies]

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
        if self.max_queries is None:
            return self._hold(prepared, inputs, labels, targets, indices, free, None)
        ledger, asked = Ledger(self.max_queries, inputs), prepared.model
        service = asked if isinstance(asked, Service) else Service(asked, None)
        metered = ledger.metered(asked if isinstance(asked, nn.Module) else service)
        limited = PreparedModel(metered, fast=False)
        limited.on_passes = prepared.on_passes
        with service.saving_on_failure():
            return self._hold(limited, inputs, labels, targets, indices, free, ledger)

    def _hold(
        self,
        prepared: PreparedModel,
        inputs: Tensor,
        labels: Tensor | None,
        targets: Tensor | None,
        indices: Tensor,
        free: Callable[[], Tensor | None],
        ledger: Ledger | None,
    ) -> AttackResult:
        aim = self.goal if targets is None else self.goal.aimed()
        remedies = self.remedies(inputs.device)
        with isolated(prepared.model, inputs.device, self.seed, remedies.surrogate) as generators:
            inputs, samples = inputs.detach().contiguous(), Samples()
            space = self.space.like(inputs, mask := free())
            subject, scores = prepared.examined(inputs, generators, self.goal)
            checks.check_logits(scores)
            samples.clean, anchors = inputs.view(len(inputs), -1), self.goal.anchors(labels, scores, "labels")
            if subject.diagnosis.random:
                require(
                    ledger is None, "The model is random, so one verdict takes hundreds of calls. Drop max_queries."
                )
                scores = measure(subject, self.goal, inputs, anchors, samples.full(0)).scores
                anchors = self.goal.anchors(labels, scores, "labels")
            samples.clean_logits = scores
            samples.anchor = anchors if targets is None else aim.anchors(targets, scores, "targets")
            samples.verdict_margin = self.extra_margin + aim.tolerance(scores, subject.diagnosis.precision)
            samples.key = randomness.sample_keys(self.seed, indices.to(inputs.device))
            samples.position = torch.arange(len(inputs), device=inputs.device)
            if mask is not None:
                samples.free = mask
            hearing = Hearing(self.algorithm, space, aim, self.extra_margin, samples, inputs.shape[1:])
            hearing.notes += subject.diagnosis.notes
            wanted = self.uses_gradients and not hearing.success.all()
            approaches = prepared.approaches(inputs, mask, generators, self.goal, remedies) if wanted else [subject]
            if ledger is not None:
                ledger.examining, approaches = False, [replace(way, ledger=ledger) for way in approaches]
            hearing.hold(approaches)
            return AttackResult(
                adversarial=hearing.examples.view_as(inputs),
                success=hearing.success,
                distance=hearing.distance,
                queries=hearing.queries,
                labels=anchors.squeeze(1),
                clean_prediction=self.goal.predict(scores),
                adversarial_prediction=self.goal.predict(hearing.scores),
                clean_correct=~self.goal.met(scores, anchors)[:, 0],
                broken=self.goal.met(hearing.scores, anchors)[:, 0],
                evidence=replace(
                    self.evidence, targeted=targets is not None, doubts=tuple(dict.fromkeys(hearing.doubts))
                ),
                notes=tuple(dict.fromkeys(hearing.notes)),
                remedies=tuple(hearing.remedies),
            )
