"""Attacking a classifier on its validation and test batches."""

import math
import re
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from flashover import randomness
from flashover.attacks import Attack, AttackResult, FunctionAttack, PreparedModel, SpeechAttack
from flashover.callbacks.journal import Outcome
from flashover.callbacks.png_export import export_pngs
from flashover.callbacks.recording import EXAMPLES_SHOWN, RecordingCallback, Sample
from flashover.callbacks.targets import Target, choose_targets
from flashover.digests import row_digests
from flashover.errors import require
from flashover.models import checks
from flashover.models.memory import group_size
from flashover.networks.normalised import Normalise, Normalised
from flashover.reports import pictures, plots
from flashover.reports.records import AttackRecords, Record
from flashover.runs.batches import inputs_and_labels
from flashover.runs.outputs import class_names
from flashover.runs.sample_ids import stage_name


def default_name(attack: object) -> str:
    attack = attack.function if isinstance(attack, FunctionAttack) else attack
    name = getattr(attack, "__name__", type(attack).__name__)
    return re.sub(r"\W", "", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)).lower()


class AttackCallback(RecordingCallback):
    """Attacks any LightningModule whose forward pass gives logits.

    It logs `<val|test>/<name>/robust_accuracy` and its neighbours, and writes `samples.csv` and pictures to
    `<log directory>/<val|test>/<name>/`.

    Args:
        attack: An attack, or a function `(model, inputs, labels) -> adversarial`.
        name: Names the metrics and the folder of records; by default the attack's class in snake case.
        target: A class, "random", "least_likely", or "all" for every wrong class in turn; untargeted by default.
        eps: For an attack without a budget, the largest distance that counts against robust accuracy.
        max_samples: Attacks only the first samples of each dataloader, however many devices share them.
        every_n_epochs: While fitting, attacks after every n-th epoch, and after the first and the last.
        export_png: Also searches on the 8-bit grid, and saves each example as a PNG file that is judged again.
        mean: What the dataloader has subtracted from each channel, if it normalises.
        std: What it has divided each channel by.
    """

    def __init__(
        self,
        attack: Attack,
        name: str | None = None,
        target: Target = None,
        eps: float | None = None,
        max_samples: int | None = None,
        every_n_epochs: int = 1,
        export_png: bool = False,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
    ) -> None:
        super().__init__(name or default_name(attack), max_samples, every_n_epochs)
        require(not isinstance(attack, SpeechAttack), "A SpeechAttack goes in a SpeechAttackCallback.")
        require(callable(attack) and not isinstance(attack, type), f"{attack!r} is not an attack; build one first.")
        require(
            target is None or isinstance(target, int) or target in ("random", "least_likely", "all"),
            f"target must be a class index, random, least_likely or all, not {target!r}.",
        )
        require((mean is None) == (std is None), "Give both mean and std, or neither.")
        self.attack = attack if isinstance(attack, Attack) else FunctionAttack(attack)
        budget = self.attack.space.eps
        require(
            eps is None or budget is None or eps <= budget,
            f"eps is {eps}, but the attack searches no further than {budget}.",
        )
        self.target, self.eps, self.export_png, self.mean, self.std = target, eps, export_png, mean, std
        self._model: PreparedModel | None = None
        self._normalise: Normalise | None = None

    def blank_records(self, trainer: Trainer) -> AttackRecords:
        options = {name: getattr(self, name) for name in ("target", "export_png", "mean", "std")}
        return AttackRecords(
            name=self.name,
            stage=stage_name(trainer),
            norm=self.attack.space.norm,
            eps=self.attack.space.eps,
            threshold=self.eps,
            settings={"attack": self.attack.identity(), **options},
            class_names=class_names(trainer),
        )

    def begin(self, module: LightningModule) -> None:
        network: nn.Module = module
        if self.mean is not None and self.std is not None:
            network = Normalised(module, self.mean, self.std)
            self._normalise = network.normalise.to(module.device)
        self._model = PreparedModel(network)
        self._model.on_passes = self.count_calls

    def end(self) -> None:
        self._model = None

    def split(self, batch: Any) -> list[tuple[str, Any]]:
        inputs, labels = inputs_and_labels(batch)
        if self._normalise is not None:
            inputs = self._normalise.undo(inputs)
            clipped = inputs.clamp(*self.attack.bounds)
            inputs = torch.where((inputs - clipped).abs() < 1e-5, clipped, inputs)
        checks.check_inputs(inputs, self.attack.bounds)
        self._device = inputs.device
        listed = [None] * len(inputs) if labels is None else torch.as_tensor(labels).squeeze(-1).tolist()
        inputs, listed = inputs.cpu().clone(), listed if isinstance(listed, list) else [listed]
        return list(zip(row_digests(inputs, listed), zip(inputs, listed, strict=True), strict=True))

    def is_enough(self, waiting: list[Sample]) -> bool:
        return len(waiting) >= group_size(self._device, waiting[0].content[0].numel())

    def attack_group(self, samples: list[Sample], exports: Path) -> list[Outcome]:
        by_shape = groupby(samples, lambda sample: sample.content[0].shape)
        return [outcome for _, alike in by_shape for outcome in self._attack(list(alike), exports)]

    def _attack(self, samples: list[Sample], exports: Path) -> list[Outcome]:
        assert self._model is not None
        inputs = torch.stack([sample.content[0] for sample in samples]).to(self._device)
        indices = torch.tensor([sample.index for sample in samples], device=self._device)
        known = samples[0].content[1] is not None
        labels = torch.tensor([sample.content[1] for sample in samples], device=self._device) if known else None
        outcomes = [Outcome(sample.place, []) for sample in samples]
        for rows, targets in self._turns(inputs, labels, indices):
            chosen = inputs[rows]
            result = self.attack(
                self._model, chosen, None if labels is None else labels[rows], targets, indices=indices[rows]
            )
            extras: list[dict[str, Any]] = [{} for _ in range(len(rows))]
            if self.export_png:
                extras = export_pngs(self.attack, self._model, chosen, result, targets, indices[rows], exports)
            shown = 0
            for n, (row, cells) in enumerate(zip(rows.tolist(), _cells(result, targets), strict=True)):
                sample, outcome = samples[row], outcomes[row]
                record = Record(sample.index, **cells, input_digest=sample.digest, extra=extras[n])
                outcome.notes = tuple(dict.fromkeys(outcome.notes + result.notes)) if outcome.notes else result.notes
                if shown < EXAMPLES_SHOWN and record.success and record.distance > 0 and not outcome.example:
                    outcome.example, shown = [sample.content[0], result.adversarial[n]], shown + 1
                outcome.records.append(record)
        return outcomes

    def _turns(self, inputs: Tensor, labels: Tensor | None, indices: Tensor) -> list[tuple[Tensor, Tensor | None]]:
        """The rows to attack together, with their targets."""
        if self.target is None:
            return [(torch.arange(len(inputs), device=inputs.device), None)]
        assert self._model is not None
        logits = self._model.clean_logits(inputs, self.attack.seed)
        labels = checks.checked_classes(logits.argmax(1) if labels is None else labels, logits, "labels")[:, 0]
        targets = choose_targets(self.target, logits, labels, randomness.sample_keys(self.attack.seed, indices))
        # Turning the classes by the index makes the pictures show different targets.
        targets = targets.gather(1, (torch.arange(targets.shape[1]).to(indices) + indices[:, None]) % targets.shape[1])
        rows, turns = (targets != labels[:, None]).nonzero().unbind(1)
        size = max(len(inputs), 64)
        return [(r, targets[r, t]) for r, t in zip(rows.split(size), turns.split(size), strict=True) if len(r)]

    def closing_notes(self, found: AttackRecords, outcomes: list[Outcome]) -> list[str]:
        left_out = sum(not outcome.records for outcome in outcomes)
        return [f"{left_out} samples of the target class itself were left out."] if left_out else []

    def show(self, found: AttackRecords, examples: list[Outcome], boards: list[Any], step: int) -> None:
        assert found.folder is not None
        tag, (low, high) = f"{found.stage}/{found.name}", self.attack.bounds
        distances = [record.distance for record in found.records if math.isfinite(record.distance)]
        for board in boards if distances else []:
            board.add_histogram(f"{tag}/distance", torch.tensor(distances), step)
        figures: dict[str, Any] = {"accuracy_curve": plots.accuracy_curves({found.name: found})}
        if examples and all(pictures.is_picture(outcome.example[0]) for outcome in examples):
            shown = [
                (
                    next(r for r in o.records if r.success and r.distance > 0),
                    *((x - low) / (high - low) for x in o.example),
                )
                for o in examples
            ]
            figures["examples"] = pictures.example_grid(found, shown)  # type: ignore[arg-type]
        if self.target == "all":
            figures["least_distortion"] = plots.pair_heat_map(found)
        for name, figure in figures.items():
            plots.publish(figure, found.folder / f"{name}.png", boards, f"{tag}/{name}", step)


def _cells(result: AttackResult, targets: Tensor | None) -> list[dict[str, Any]]:
    names = ("clean_prediction", "adversarial_prediction", "success", "distance", "queries")
    columns = {"label": result.labels.tolist()} | {name: getattr(result, name).tolist() for name in names}
    if targets is not None:
        columns["target"] = targets.tolist()
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
