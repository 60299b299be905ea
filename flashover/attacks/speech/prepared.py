"""A CTC recogniser made ready for attack."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flashover.attacks.speech import decoding, shortcuts
from flashover.attacks.speech.alignments import Alignment, align, spelled_out
from flashover.attacks.speech.listener import Clip, Listener
from flashover.attacks.speech.losses import Frames, Scores
from flashover.attacks.speech.transcription import Reading
from flashover.errors import require
from flashover.models import precision, rounding, tuning
from flashover.models.anatomy import dissecting
from flashover.networks.alphabet import Alphabet
from flashover.networks.recognisers import HubRecogniser, Recogniser

log = logging.getLogger(__name__)


@dataclass
class _CtcReading(Reading):
    logits: Tensor
    alphabet: Alphabet

    def spell(self, logits: Tensor) -> str:
        return self.alphabet.best_path(logits)

    def beam(self, width: int) -> str:
        return decoding.beam(self.logits, self.alphabet, width)

    def has_cheap_beam(self) -> bool:
        return decoding.has_beam_search()

    def log_probability(self) -> float:
        tokens, blank = self.logits.argmax(1).unique_consecutive(), self.alphabet.blank
        return float(decoding.log_likelihood(self.logits, tokens[tokens != blank].tolist(), blank))


class PreparedRecogniser(Listener):
    """`judge` is the user's model on one clip; `steer` is the quickest form of it that agrees.

    Args:
        recogniser: The model.
        together: Whether to try running clips as one batch; by default only on an accelerator, where it pays.
    """

    def __init__(self, recogniser: Recogniser, together: bool | None = None) -> None:
        super().__init__(recogniser, together)
        self.alphabet = recogniser.alphabet
        self._steering: Callable[..., list[Tensor]] | None = None

    def judge(self, waveform: Tensor) -> Tensor:
        with torch.no_grad():
            return self.model([waveform])[0]

    def read(self, waveform: Tensor) -> Reading:
        return _CtcReading(self.judge(waveform), self.alphabet)

    def fitted(self, target: str) -> str:
        return self.alphabet.fitted(target)

    def aim(self, target: str | None, clean: Reading) -> tuple[list[int], int]:
        alphabet, frames = self.alphabet, len(clean.logits)
        unknown, tokens = alphabet.unknown(target or ""), alphabet.encode(target or "")
        require(not unknown, f"its target has {unknown!r}, outside the model's alphabet")
        needed = len(spelled_out(tokens, alphabet.blank))
        require(needed <= frames, f"its target needs {needed} frames, and it has {frames}")
        # Recognisers close their last word with a space, and are easier to steer if they may.
        if tokens and alphabet.space is not None and needed < frames:
            tokens.append(alphabet.space)
        return tokens, frames

    def frames(self, clip: Clip, logits: Tensor, alignment: Alignment, on: Scores) -> Frames:
        blank, truth = self.alphabet.blank, self.alphabet.encode(clip.goal.truth)
        return Frames(logits, blank, clip.tokens, truth, lambda: align(alignment, logits, clip.tokens, blank), on)

    def promising(self, clip: Clip, logits: Tensor) -> bool:
        return clip.goal.holds(_CtcReading(logits, self.alphabet))

    def batches(self, waveform: Tensor) -> bool:
        return self.together is not False and bool(self.together or not waveform.is_cpu)

    def steer(self, waveforms: Sequence[Tensor], clips: Sequence[Clip]) -> list[Tensor]:
        if self._steering is None:
            self._steering = self._tuned(max(waveforms, key=len).detach())
        return self._steering(waveforms, [clip.rows for clip in clips] if self.together else None)

    def _tuned(self, waveform: Tensor) -> Callable[..., list[Tensor]]:
        second = waveform[max(0, len(waveform) - self.model.sample_rate) // 2 :][: self.model.sample_rate]
        probes, alone = [second, second[: 2 * len(second) // 3]], not self.batches(waveform)
        with dissecting(self.model, 1) as anatomy:
            self.judge(second)
        if not alone:
            self.together = self._agrees(lambda: self.model, probes, together=True, slack=30) is not None
        steering, half = self._damped(), tuning.reduced_precision(waveform.device, anatomy)
        quick, x86 = None, waveform.is_cpu and "AVX" in torch.backends.cpu.get_cpu_capability()
        # Gradients through a deep recogniser span more than float16 can hold.
        if half is not None and precision.native_bfloat16(waveform.device):
            copy = tuning.tune(steering, anatomy, fold=True, channels_last=False, half=torch.bfloat16)
            quick = self._agrees(lambda: copy, probes[:1], together=False, slack=1000)
        elif alone and x86 and steering is not self.model:
            quick = self._agrees(self._eight_bit, probes[:1], together=False, slack=30)
        return steering if quick is None else quick

    def _damped(self) -> torch.nn.Module:
        if not isinstance(self.model, HubRecogniser):
            return self.model
        shortcuts.damp(twin := tuning.frozen_twin(self.model), self.shortcuts)
        return twin

    def _eight_bit(self) -> torch.nn.Module:
        shortcuts.quicken(twin := self._damped(), self.shortcuts)
        return twin

    def _agrees(self, build: Callable[[], Any], probes: list[Tensor], *, together: bool, slack: float) -> Any:
        """The network that `build` gives, if it gives the model's logits."""
        expected = [self.judge(probe) for probe in probes]
        try:
            with torch.no_grad():
                found = (network := build())(probes, [len(logits) for logits in expected] if together else None)
            errors = [
                F.l1_loss(a, b) / rounding.rounding_margin(b).mean() for a, b in zip(found, expected, strict=True)
            ]
        except Exception as error:  # any network may refuse a batch or another type
            log.debug("A faster form of the recogniser failed: %r", error)
            return None
        return network if all(error < slack for error in errors) else None
