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
from flashover.evaluation.attacker import Attacker, Outcome, Sample
from flashover.evaluation.batches import BatchKeys
from flashover.evaluation.pixel_view import PixelView
from flashover.evaluation.pixels import pixel_counts
from flashover.evaluation.png_export import export_pngs
from flashover.evaluation.records import Answer, Record
from flashover.evaluation.targets import Target, target_turns
from flashover.goals import Classification, Segmentation
from flashover.goals.classification import are_classes
from flashover.models import checks
from flashover.models.fixed_inputs import FixedValues, sharing_groups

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
        keys: BatchKeys = BatchKeys(),  # noqa: B008 - frozen
        save_examples: bool = False,
        on_passes: Callable[[int], object] | None = None,
    ) -> None:
        options: dict[str, Any] = {"target": target, "export_png": export_png, "mean": mean, "std": std}
        options |= {"save_examples": save_examples, "departures": getattr(attack, "departures", ())}
        settings = {"attack": attack.identity(), "attack_code": _code_digest(attack), **options}
        evidence = replace(attack.evidence, targeted=attack.evidence.targeted or target is not None)
        goal = "" if attack.untargeted_goal == Classification() else repr(attack.goal)
        super().__init__(network, device, evidence, settings, goal, attack.bounds)
        self.method, self.target, self.export_png = attack, target, export_png
        self.keys, self.save_examples = keys, save_examples
        self.view = PixelView(network, mean, std, on_passes).to(device)
        self._probed_with: FixedValues | None = None

    @property
    def model(self) -> PreparedModel:
        return self.view.model

    def split(self, batch: Any) -> Sequence[tuple[Any, ...]]:
        parts = self.keys.parts(batch, self.network)
        inputs = self.view.pixels(parts.inputs, self.bounds)
        checks.check_inputs(inputs, self.bounds)
        samples = split_tensors(inputs, parts.labels)
        if not (values := self.view.fixed_values(parts)):
            return samples
        self._probed_with = self._probed_with or values[0]
        return [(digest(own, fixed.digest), *rest, fixed) for (own, *rest), fixed in zip(samples, values, strict=True)]

    def attack(self, samples: list[Sample], exports: Path | None) -> list[Outcome]:
        by_shape = groupby(samples, lambda sample: sample.inputs.shape)
        return [outcome for _, alike in by_shape for outcome in self._attack_groups(list(alike), exports)]

    def result(self, inputs: Tensor, labels: Tensor | None, targets: Tensor | None, indices: Tensor) -> AttackResult:
        return self.method(self.model, inputs, labels, targets, indices=indices)

    def output(self, inputs: Tensor) -> Any:
        self.view.hold(self._probed_with)
        return self.model.model(inputs[None])

    def probe_context(self) -> list[str]:
        return [] if self._probed_with is None else [self._probed_with.digest]

    def classes(self, sample: Sample) -> int | None:
        if self.goal or self.method.max_queries or sample.label is None or sample.label.ndim:
            return None
        logits = self.model.clean_logits(torch.stack([sample.inputs] * 2).to(self.device))
        return None if are_classes(logits) else logits.shape[1]

    def left_out(self, count: int, total: int) -> str:
        return f"{count} samples of the target class itself were left out."

    def _attack_groups(self, samples: list[Sample], exports: Path | None) -> list[Outcome]:
        if self._probed_with is None:
            return self._attack_alike(samples, exports)
        outcomes: dict[int, Outcome] = {}
        for group in sharing_groups(sample.fixed or FixedValues() for sample in samples):
            self.view.hold(samples[group[0]].fixed)
            outcomes |= zip(group, self._attack_alike([samples[n] for n in group], exports), strict=True)
        return [outcomes[n] for n in range(len(samples))]

    def _attack_alike(self, samples: list[Sample], exports: Path | None) -> list[Outcome]:
        inputs, labels = stacked(samples, self.device)
        indices = torch.tensor([sample.index for sample in samples], device=self.device)
        outcomes = [Outcome() for _ in samples]
        for rows, targets in target_turns(self.target, self.model, inputs, labels, self.method.seed, indices):
            result = self.result(inputs[rows], None if labels is None else labels[rows], targets, indices[rows])
            extras: list[dict[str, Any]] = [{} for _ in range(len(rows))]
            if self.export_png and exports is not None:
                extras = export_pngs(self.method, self.model, inputs[rows], result, targets, indices[rows], exports)
            if isinstance(self.method.goal, Segmentation):
                counts = pixel_counts(self.method, self.model, inputs[rows], result)
                extras = [own | pixels for own, pixels in zip(extras, counts, strict=True)]
            for n, (row, cells) in enumerate(zip(rows.tolist(), _cells(result, targets), strict=True)):
                sample, outcome = samples[row], outcomes[row]
                extras[n] |= {"remedy": result.remedies[n]} if any(result.remedies[n : n + 1]) else {}
                record = Record(sample.index, **cells, input_digest=sample.digest, extra=extras[n])
                outcome.notes = _joined(outcome.notes, result.notes)
                outcome.doubts = _joined(outcome.doubts, result.evidence.doubts)
                if record.success and record.distance > 0 and not outcome.example:
                    outcome.example = [sample.inputs, result.adversarial[n]]
                    if isinstance(self.method.goal, Segmentation):
                        outcome.example += [result.clean_prediction[n], result.adversarial_prediction[n]]
                if self.save_examples:
                    outcome.adversarial.append(result.adversarial[n].to("cpu", copy=True))
                outcome.records.append(record)
        shown = set(map(id, self.most_fragile(outcomes)))
        for outcome in outcomes:
            outcome.example = outcome.example if id(outcome) in shown else []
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
