"""One attack on one batch: checking the input, running the search group by group, and the referee's verdict."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from flashover import randomness
from flashover.attacks.result import AttackResult
from flashover.engine import referee
from flashover.engine.rows import Rows
from flashover.engine.search import Search
from flashover.errors import require
from flashover.goals.classification import Goal
from flashover.metrics import Evidence
from flashover.models import checks, rounding
from flashover.models.isolation import Model, isolated
from flashover.models.memory import group_size
from flashover.models.prepared import PreparedModel
from flashover.threats.space import Space


@dataclass(frozen=True)
class Trial:
    """`Attack` describes the fields, and the arguments of a call."""

    algorithm: Callable[[Search], None]
    space: Space
    extra_margin: float
    seed: int

    def __call__(
        self,
        model: Model | PreparedModel,
        inputs: Tensor,
        labels: Tensor | None,
        targets: Tensor | None,
        indices: Tensor | None = None,
    ) -> AttackResult:
        checks.check_inputs(inputs, self.space.bounds)
        prepared = model if isinstance(model, PreparedModel) else PreparedModel(model)
        with isolated(prepared.model, inputs.device, self.seed):
            samples = self._samples(prepared, inputs.detach().contiguous(), labels, targets, indices)
            return self._result(prepared, inputs.shape, samples, Goal(targets is not None))

    def _samples(
        self,
        model: PreparedModel,
        inputs: Tensor,
        labels: Tensor | None,
        targets: Tensor | None,
        indices: Tensor | None,
    ) -> Rows:
        logits = model.examined_logits(inputs)
        checks.check_logits(logits)
        label = checks.checked_classes(logits.argmax(1) if labels is None else labels, logits, "labels")
        margin = model.required_margin(inputs, logits)
        return Rows(
            clean=inputs.view(len(inputs), -1),
            clean_logits=logits,
            label=label,
            anchor=label if targets is None else checks.checked_classes(targets, logits, "targets"),
            verdict_margin=self.extra_margin + margin,
            scale=rounding.spread(logits).clamp_min(1e3 * margin),
            key=self._keys(inputs, indices),
            position=torch.arange(len(inputs), device=inputs.device),
        )

    def _keys(self, inputs: Tensor, indices: Tensor | None) -> Tensor:
        indices = torch.arange(len(inputs)) if indices is None else indices
        require(len(indices) == len(inputs), f"There are {len(indices)} indices for {len(inputs)} inputs.")
        return randomness.sample_keys(self.seed, indices.to(inputs.device))

    def _result(self, model: PreparedModel, shape: torch.Size, samples: Rows, aim: Goal) -> AttackResult:
        clean_prediction = samples.clean_logits.argmax(1)
        success = aim.met_by(clean_prediction, samples.anchor[:, 0])
        adversarial, prediction = samples.clean.clone(), clean_prediction.clone()
        distance = samples.full(torch.inf)[:, 0].masked_fill_(success, 0)
        queries, notes = torch.ones_like(prediction), list(model.notes)

        doubts: list[str] = []

        def attempt(todo: Tensor, on: PreparedModel, lead: float) -> Tensor:
            """Searches for these samples, and returns those on which the referee overruled the search."""
            rows = samples[todo]
            rows.needed = self.extra_margin + lead * (rows.verdict_margin - self.extra_margin)
            self.algorithm(search := Search(on, rows, shape[1:], self.space, aim))
            verdict = referee.judge(search)
            won, examples = todo[verdict.success], search.best[verdict.success]
            success[won], adversarial[won], prediction[todo] = True, examples, verdict.prediction
            distance[won] = self.space.distance(examples, samples.clean[won])[:, 0]
            queries[todo] += search.calls[:, 0].long()
            notes.extend(search.notes)
            doubts.extend(search.doubts)
            return todo[search.solved & ~verdict.success]

        for group in (~success).nonzero()[:, 0].split(group_size(success.device, shape[1:].numel())):
            if len(group) and len(overruled := attempt(group, model, referee.SAFETY)):
                attempt(overruled, model.plain(), 3 * referee.SAFETY)
        if self.space.eps is None and not success.all():
            doubts.append("Some samples were never fooled. With no budget, that is the attack's failure.")
        return AttackResult(
            adversarial=adversarial.view(shape),
            success=success,
            distance=distance,
            queries=queries * model.draws,
            labels=samples.label[:, 0],
            clean_prediction=clean_prediction,
            adversarial_prediction=prediction,
            clean_correct=clean_prediction == samples.label[:, 0],
            broken=prediction != samples.label[:, 0],
            evidence=Evidence(
                self.space.norm,
                self.space.eps,
                aim.targeted,
                tuple(dict.fromkeys(doubts)),
                max(map(abs, self.space.bounds)),
            ),
            notes=tuple(dict.fromkeys(notes)),
        )
