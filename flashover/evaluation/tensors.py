"""Attacking a model whose samples are tensors of one shape: images, tables, series."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from flashover.attacks import Attack, AttackResult, PreparedModel
from flashover.digests import digest, row_digests
from flashover.errors import require
from flashover.evaluation.attacker import EXAMPLES_SHOWN, Attacker, Outcome, Sample
from flashover.evaluation.batches import inputs_and_labels
from flashover.evaluation.png_export import export_pngs
from flashover.evaluation.records import Answer, Record
from flashover.evaluation.targets import Target, target_turns
from flashover.goals import Classification
from flashover.models import checks
from flashover.networks.normalised import Normalised

# A longer label or prediction, such as a map of pixels, is recorded as its digest.
_LONGEST_ROW = 100


class TensorAttacker(Attacker):
    """`AttackCallback` describes the arguments."""

    def __init__(
        self,
        attack: Attack,
        network: nn.Module,
        device: torch.device,
        *,
        target: Target = None,
        export_png: bool = False,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        on_passes: Callable[[int], object] | None = None,
    ) -> None:
        options = {"target": target, "export_png": export_png, "mean": mean, "std": std}
        settings = {"attack": attack.identity(), "attack_code": _code_digest(attack), **options}
        evidence = replace(attack.evidence, targeted=attack.evidence.targeted or target is not None)
        goal = "" if attack.untargeted_goal == Classification() else repr(attack.goal)
        super().__init__(network, device, evidence, settings, goal, attack.bounds)
        self.method, self.target, self.export_png = attack, target, export_png
        self.normalised = None if mean is None or std is None else Normalised(network, mean, std).to(device)
        self.model = PreparedModel(self.normalised or network)
        self.model.on_passes = on_passes

    def split(self, batch: Any) -> list[tuple[str, Tensor, Any]]:
        inputs, labels = inputs_and_labels(batch)
        if self.normalised is not None:
            inputs = self.normalised.normalise.undo(inputs.to(self.device))
            clipped = inputs.clamp(*(torch.as_tensor(bound).to(inputs) for bound in self.bounds))
            inputs = torch.where((inputs - clipped).abs() < 1e-5, clipped, inputs)
        checks.check_inputs(inputs, self.bounds)
        return split_tensors(inputs, labels)

    def attack(self, samples: list[Sample], exports: Path | None) -> list[Outcome]:
        by_shape = groupby(samples, lambda sample: sample.inputs.shape)
        return [outcome for _, alike in by_shape for outcome in self._attack_alike(list(alike), exports)]

    def result(self, inputs: Tensor, labels: Tensor | None, targets: Tensor | None, indices: Tensor) -> AttackResult:
        return self.method(self.model, inputs, labels, targets, indices=indices)

    def output(self, inputs: Tensor) -> Any:
        return (self.normalised or self.network)(inputs[None])

    def classes(self, sample: Sample) -> int | None:
        if self.goal or sample.label is None or sample.label.ndim:
            return None
        return max(2, self.model.clean_logits(torch.stack([sample.inputs] * 2).to(self.device)).shape[1])

    def left_out(self, count: int, total: int) -> str:
        return f"{count} samples of the target class itself were left out."

    def _attack_alike(self, samples: list[Sample], exports: Path | None) -> list[Outcome]:
        inputs, labels = stacked(samples, self.device)
        indices = torch.tensor([sample.index for sample in samples], device=self.device)
        outcomes = [Outcome() for _ in samples]
        for rows, targets in target_turns(self.target, self.model, inputs, labels, self.method.seed, indices):
            result = self.result(inputs[rows], None if labels is None else labels[rows], targets, indices[rows])
            extras: list[dict[str, Any]] = [{} for _ in range(len(rows))]
            if self.export_png and exports is not None:
                extras = export_pngs(self.method, self.model, inputs[rows], result, targets, indices[rows], exports)
            shown = 0
            for n, (row, cells) in enumerate(zip(rows.tolist(), _cells(result, targets), strict=True)):
                sample, outcome = samples[row], outcomes[row]
                record = Record(sample.index, **cells, input_digest=sample.digest, extra=extras[n])
                outcome.notes = _joined(outcome.notes, result.notes)
                outcome.doubts = _joined(outcome.doubts, result.evidence.doubts)
                if shown < EXAMPLES_SHOWN and record.success and record.distance > 0 and not outcome.example:
                    outcome.example, shown = [sample.inputs, result.adversarial[n]], shown + 1
                outcome.records.append(record)
        return outcomes


def split_tensors(inputs: Tensor, labels: Tensor | None) -> list[tuple[str, Tensor, Any]]:
    inputs, own = inputs.detach().cpu().clone(), [None] * len(inputs)
    if labels is None:
        return list(zip(row_digests(inputs, own), inputs, own, strict=True))
    labels = torch.as_tensor(labels).detach().cpu().clone()
    labels = labels.flatten() if labels.numel() == len(inputs) else labels
    require(len(labels) == len(inputs), f"A batch has {len(inputs)} inputs and {len(labels)} labels.")
    return list(zip(row_digests(inputs, _answers(labels)), inputs, labels, strict=True))


def stacked(samples: Sequence[Sample], device: torch.device) -> tuple[Tensor, Tensor | None]:
    labels = None if samples[0].label is None else torch.stack([sample.label for sample in samples]).to(device)
    return torch.stack([sample.inputs for sample in samples]).to(device), labels


def _code_digest(attack: Attack) -> str | None:
    """Tells an edited attack or goal of the user's from the one that was cut short. The release tells Flashover's."""
    sources = []
    for code in (getattr(attack, "function", type(attack)), type(attack.untargeted_goal)):
        with suppress(OSError, TypeError):  # typed at a prompt, or not written in Python
            sources += [] if getattr(code, "__module__", "").startswith("flashover.") else [inspect.getsource(code)]
    return digest(*sources) if sources else None


def _joined(first: tuple[str, ...], second: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(first + second)) if first else second


def _answers(column: Tensor) -> list[Answer]:
    if column[0].numel() > _LONGEST_ROW:
        return [digest(row) for row in column.cpu()]
    column = column.long() if column.dtype == torch.bool else column
    return (column if column.ndim == 1 else column.flatten(1)).tolist()


def _cells(result: AttackResult, targets: Tensor | None) -> Iterator[dict[str, Any]]:
    names = ("success", "distance", "queries", "clean_correct", "broken")
    columns = {name: getattr(result, name).tolist() for name in names}
    columns |= {name: _answers(getattr(result, name)) for name in ("clean_prediction", "adversarial_prediction")}
    columns |= {"label": _answers(result.labels)} | ({} if targets is None else {"target": _answers(targets)})
    return (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))
