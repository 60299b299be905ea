"""Attacking a speech recogniser, whose samples are clips of any length."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from flashover.attacks.speech import ClipResult, SpeechAttack
from flashover.attacks.speech.attack import prepare
from flashover.attacks.speech.result import FULL_SCALE
from flashover.digests import digest
from flashover.errors import InputError
from flashover.evaluation.attacker import Attacker, Outcome, Sample
from flashover.evaluation.records import Record
from flashover.extras import import_extra
from flashover.files import replacing
from flashover.metrics import Evidence
from flashover.networks.recognisers import SpeechModel

_PARTS = ("name", "transcript", "target", "problem")
_UNFOOLED = "Some clips were never fooled. With no budget, that is the attack's failure."


class SpeechAttacker(Attacker):
    """Writes a WAV file for each success. `network` is a SpeechModel, or holds one as its own `network`."""

    def __init__(
        self,
        attack: SpeechAttack,
        network: nn.Module,
        device: torch.device,
        on_passes: Callable[[int], object] | None = None,
    ) -> None:
        recogniser = network if isinstance(network, SpeechModel) else getattr(network, "network", None)
        if not isinstance(recogniser, SpeechModel):
            raise InputError("A speech attack needs a SpeechVictim as the model.")
        # A clip ends once its noise is quiet enough, so its distance is not the least.
        evidence = Evidence(attack.norm, None, attack.targeted, minimal=False)
        super().__init__(network, device, evidence, {"attack": attack.identity()}, "transcript", (-1.0, 1.0))
        self.method, self.recogniser, self.model = attack, recogniser, prepare(recogniser)
        self.model.on_passes, self.sample_rate = on_passes, recogniser.sample_rate

    def split(self, batch: Any) -> list[tuple[str, Tensor, Any]]:
        clips = [(clip["waveform"].cpu(), tuple(clip[part] for part in _PARTS)) for clip in batch]
        return [(digest(waveform, *about), waveform, about) for waveform, about in clips]

    def attack(self, samples: list[Sample], exports: Path | None) -> list[Outcome]:
        _, transcripts, targets, _ = zip(*(sample.label for sample in samples), strict=True)
        results = self.method(self.model, [sample.inputs.to(self.device) for sample in samples], transcripts, targets)
        return [self._outcome(sample, result, exports) for sample, result in zip(samples, results, strict=True)]

    def group_size(self, sample: Sample) -> int:
        return 32 if self.model.batches(sample.inputs.to(self.device)) else 1

    def output(self, inputs: Tensor) -> Any:
        return self.recogniser([inputs])

    def probe_shape(self, sample: Sample) -> tuple[int, ...]:
        return (self.recogniser.sample_rate // 2,)

    def left_out(self, count: int, total: int) -> str:
        return f"{count} of {total} clips were left out."

    def _outcome(self, sample: Sample, result: ClipResult, exports: Path | None) -> Outcome:
        name, _, _, problem = sample.label
        if problem or result.problem:
            return Outcome(notes=(f"{name} was left out: {problem or result.problem}.",))
        file = Path("wav", name).with_suffix(".wav").as_posix() if result.success and exports else ""
        if file and exports:
            with replacing(exports / file) as draft:
                pcm = (result.adversarial * FULL_SCALE).to("cpu", torch.int16).numpy()
                import_extra("soundfile", "speech").write(draft, pcm, self.sample_rate, "PCM_16", format="WAV")
        record = Record(
            index=sample.index,
            label=result.truth,
            clean_prediction=result.clean_text,
            adversarial_prediction=result.text,
            **{name: getattr(result, name) for name in ("success", "distance", "queries", "clean_correct", "broken")},
            target=result.target,
            input_digest=sample.digest,
            extra={"clip": name, **result.figures, "file": file},
        )
        if not result.success:
            return Outcome([record], doubts=(_UNFOOLED,))
        return Outcome([record], example=[sample.inputs, result.adversarial])
