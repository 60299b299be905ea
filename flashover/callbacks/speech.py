"""Attacking a speech recogniser on its validation and test clips."""

from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer

from flashover.attacks.speech import ClipResult, SpeechAttack
from flashover.attacks.speech.prepared import PreparedRecogniser
from flashover.attacks.speech.referee import FULL_SCALE
from flashover.callbacks.journal import Outcome
from flashover.callbacks.recording import RecordingCallback, Sample
from flashover.digests import digest
from flashover.errors import InputError
from flashover.extras import import_extra
from flashover.files import replacing
from flashover.networks.recognisers import Recogniser
from flashover.reports import plots, speech
from flashover.reports.records import AttackRecords, Record
from flashover.runs.sample_ids import stage_name

_PARTS = ("waveform", "name", "transcript", "target", "problem")


class SpeechAttackCallback(RecordingCallback):
    """Attacks a SpeechVictim, and writes a WAV file for each success beside the records.

    Args:
        attack: The attack.
        name: Names the metrics and the folder of records; by default the attack's loss.
        max_samples: Attacks only the first clips, which are the shortest.
    """

    def __init__(self, attack: SpeechAttack, name: str | None = None, max_samples: int | None = None) -> None:
        super().__init__(name or attack.loss, max_samples, every_n_epochs=1)
        self.attack = attack
        self._model: PreparedRecogniser | None = None

    def blank_records(self, trainer: Trainer) -> AttackRecords:
        settings = {"attack": self.attack.identity()}
        return AttackRecords(self.name, stage_name(trainer), self.attack.norm, kind="speech", settings=settings)

    def begin(self, module: LightningModule) -> None:
        recogniser = getattr(module, "network", None)
        if not isinstance(recogniser, Recogniser):
            raise InputError("A speech attack needs a SpeechVictim as the model.")
        self._model, self._rate, self._device = PreparedRecogniser(recogniser), recogniser.sample_rate, module.device
        self._model.on_passes = self.count_calls

    def end(self) -> None:
        self._model = None

    def split(self, batch: Any) -> list[tuple[str, Any]]:
        contents = [tuple(clip[part] for part in _PARTS) for clip in batch]
        return [(digest(*content), content) for content in contents]

    def is_enough(self, waiting: list[Sample]) -> bool:
        return len(waiting) >= (1 if self._device.type == "cpu" else 32)

    def attack_group(self, samples: list[Sample], exports: Path) -> list[Outcome]:
        assert self._model is not None
        waveforms, _, transcripts, targets, _ = zip(*(sample.content for sample in samples), strict=True)
        results = self.attack(self._model, waveforms, transcripts, targets)
        return [self._outcome(sample, result, exports) for sample, result in zip(samples, results, strict=True)]

    def _outcome(self, sample: Sample, result: ClipResult, exports: Path) -> Outcome:
        clean, name, _, _, problem = sample.content
        if problem or result.problem:
            return Outcome(sample.place, [], (f"{name} was left out: {problem or result.problem}.",))
        file = Path("wav", name).with_suffix(".wav").as_posix() if result.success else ""
        if file:
            with replacing(exports / file) as draft:
                pcm = (result.adversarial * FULL_SCALE).to("cpu", torch.int16).numpy()
                import_extra("soundfile", "speech").write(draft, pcm, self._rate, "PCM_16", format="WAV")
        texts, outcome = (
            (result.truth, result.clean_text, result.text),
            (result.success, result.distance, result.queries),
        )
        record = Record(
            sample.index, *texts, *outcome, result.target, sample.digest, {"clip": name, **result.figures, "file": file}
        )
        return Outcome(sample.place, [record], example=[clean, result.adversarial] if result.success else [])

    def scalars(self, found: AttackRecords) -> dict[str, float]:
        return speech.speech_scalars(found)

    def closing_notes(self, found: AttackRecords, outcomes: list[Outcome]) -> list[str]:
        left_out = sum(not outcome.records for outcome in outcomes)
        return [f"{left_out} of {len(outcomes)} clips were left out."] if left_out else []

    def show(self, found: AttackRecords, examples: list[Outcome], boards: list[Any], step: int) -> None:
        assert found.folder is not None
        tag = f"{found.stage}/{found.name}"
        for board in boards:
            board.add_text(f"{tag}/transcripts", speech.transcript_table(found.records), step)
            for outcome in examples:
                for kind, waveform in zip(("clean", "adversarial"), outcome.example, strict=True):
                    board.add_audio(f"{tag}/{outcome.records[0].extra['clip']}/{kind}", waveform, step, self._rate)
        if examples:
            figure = speech.spectrograms([(o.records[0], o.example[0], o.example[1]) for o in examples[:4]], self._rate)
            plots.publish(figure, found.folder / "examples.png", boards, f"{tag}/spectrograms", step)
