"""Attacking a model whose samples are tensors of one shape: images, tables, series."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from flashover.attacks import Attack, AttackResult, PreparedModel
from flashover.digests import digest, row_digests
from flashover.errors import require
from flashover.evaluation.attacker import Attacker, Outcome, Sample
from flashover.evaluation.batches import MASK_NAME, BatchKeys
from flashover.evaluation.pixel_view import PixelView
from flashover.evaluation.pixels import pixel_counts
from flashover.evaluation.png_export import export_pngs
from flashover.evaluation.records import Answer, Record
from flashover.evaluation.targets import Target, target_turns
from flashover.goals import Classification, Segmentation
from flashover.goals.classification import are_classes
from flashover.metrics.evidence import MASKED
from flashover.models import checks
from flashover.models.fixed_inputs import FixedValues, sharing_groups
from flashover.models.isolation import isolated
from flashover.networks.outputs import Reader, in_parts
from flashover.threats.masks import masks_of_batch, read_mask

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
        self.limited = attack.max_queries is not None
        # Choosing a target takes one of the sample's queries.
        self._spent_first = int(self.limited and target is not None)
        self.method = replace(attack, max_queries=(attack.max_queries or 0) - 1) if self._spent_first else attack
        self.target, self.export_png = target, export_png
        self.keys, self.save_examples = keys, save_examples
        self.view = PixelView(network, mean, std, on_passes).to(device)
        self._probed_with: FixedValues | None = None
        self._masked: bool | None = None

    @property
    def model(self) -> PreparedModel:
        return self.view.model

    def split(self, batch: Any) -> Sequence[tuple[Any, ...]]:
        parts = self.keys.parts(batch, self.network)
        inputs = self.view.pixels(parts.inputs, self.bounds)
        checks.check_inputs(inputs, self.bounds)
        samples: list[tuple[Any, ...]] = list(split_tensors(inputs, parts.labels))
        if values := self.view.fixed_values(parts):
            self._probed_with = self._probed_with or values[0]
            samples = [(digest(own, v.digest), *rest, v) for (own, *rest), v in zip(samples, values, strict=True)]
        self._note_masks(parts.mask is not None, inputs)
        if parts.mask is None:
            return samples
        masks = masks_of_batch(parts.mask, inputs)
        return [(digest(s[0], mask), *(*s, None)[1:4], mask) for s, mask in zip(samples, masks, strict=True)]

    def _note_masks(self, masked: bool, inputs: Tensor) -> None:
        if self._masked is None:
            shared = () if self.method.mask is None else read_mask(self.method.mask).shape
            require(
                len(shared) < inputs.ndim or shared[:1] == (1,),
                f"An attack's `mask` is shared by all samples. Put one for each in the batch, as `{MASK_NAME}`.",
            )
            if masked:
                self.evidence = replace(self.evidence, norm=f"{self.evidence.norm}{MASKED}each")
        require(self._masked in (None, masked), "Only some of the batches have a mask.")
        self._masked = masked

    def attack(self, samples: list[Sample], exports: Path | None) -> list[Outcome]:
        by_shape = groupby(samples, lambda sample: sample.inputs.shape)
        return [outcome for _, alike in by_shape for outcome in self._attack_groups(list(alike), exports)]

    def result(
        self, inputs: Tensor, labels: Tensor | None, targets: Tensor | None, indices: Tensor, mask: Tensor | None
    ) -> AttackResult:
        return self.method(self.model, inputs, labels, targets, indices=indices, mask=mask)

    def output(self, inputs: Tensor) -> Any:
        self.view.hold(self._probed_with)
        return self.model.model(inputs[None])

    def answers_as_before(self, outcomes: Sequence[Outcome]) -> bool:
        goal = self.method.untargeted_goal

        def repeated(outcome: Outcome) -> bool:
            now = _answers(goal.predict(self._ask(goal.reader(), torch.stack(outcome.example[:2]).to(self.device))))
            return now == [outcome.shown.clean_prediction, outcome.shown.adversarial_prediction]

        # An outcome does not keep its further inputs.
        return bool(outcomes) and self._probed_with is None and all(map(repeated, outcomes))

    def _ask(self, read: Reader, inputs: Tensor) -> Tensor:
        """Exactly one call for each input, with no examination of the model."""
        with isolated(self.model.model, self.device, self.method.seed), torch.no_grad():
            return in_parts(partial(read, self.model.model), inputs)

    def _turns(self, inputs: Tensor, labels: Tensor | None, indices: Tensor) -> list[tuple[Tensor, Tensor | None]]:
        if self.target is None:
            return [(torch.arange(len(inputs), device=self.device), None)]
        seed, read = self.method.seed, self.method.untargeted_goal.reader()
        logits = self._ask(read, inputs) if self.limited else self.model.clean_logits(inputs, seed)
        if are_classes(logits):
            require(isinstance(self.target, int), "The model returns only classes, so `target` must be a class index.")
            classes = max(int(self.target), int(logits.max()), 0 if labels is None else int(labels.max())) + 1
            logits = (logits == torch.arange(classes, device=self.device)).float()
        return target_turns(self.target, logits, labels, seed, indices)

    def probe_context(self) -> list[str]:
        return [] if self._probed_with is None else [self._probed_with.digest]

    def classes(self, sample: Sample) -> int | None:
        if self.goal or self.limited or sample.label is None or sample.label.ndim:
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
        masks = [sample.mask for sample in samples if sample.mask is not None]
        for rows, targets in self._turns(inputs, labels, indices):
            clean, mask = inputs[rows], torch.stack(masks).to(self.device)[rows] if masks else None
            result = self.result(clean, None if labels is None else labels[rows], targets, indices[rows], mask)
            result = replace(result, queries=result.queries + self._spent_first)
            extras: list[dict[str, Any]] = [{} for _ in range(len(rows))]
            if self.export_png and exports is not None:
                extras = export_pngs(self.method, self.model, clean, result, targets, indices[rows], mask, exports)
            if isinstance(self.method.goal, Segmentation):
                counts = pixel_counts(self.method, self.model, clean, result, mask)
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
