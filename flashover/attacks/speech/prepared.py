"""A recogniser made ready for attack."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flashover.models import precision, rounding, tuning
from flashover.models.anatomy import dissecting
from flashover.networks.recognisers import Recogniser

log = logging.getLogger(__name__)


class PreparedRecogniser:
    """`judge` is the user's model on one clip; `steer` is the quickest form of it that agrees.

    Args:
        recogniser: The model.
        together: Whether to try running clips as one batch; by default only on an accelerator, where it pays.
    """

    def __init__(self, recogniser: Recogniser, together: bool | None = None) -> None:
        self.model, self.alphabet, self.together = recogniser, recogniser.alphabet, together
        self.on_passes: Callable[[int], object] | None = None
        self._steering: Callable[..., list[Tensor]] | None = None

    def judge(self, waveform: Tensor) -> Tensor:
        with torch.no_grad():
            return self.model([waveform])[0]

    def steer(self, waveforms: Sequence[Tensor], frames: Sequence[int]) -> list[Tensor]:
        if self._steering is None:
            self._steering = self._tuned(max(waveforms, key=len).detach())
        if self.on_passes is not None:
            self.on_passes(len(waveforms))
        return self._steering(waveforms, frames if self.together else None)

    def _tuned(self, waveform: Tensor) -> Callable[..., list[Tensor]]:
        second = waveform[max(0, len(waveform) - self.model.sample_rate) // 2 :][: self.model.sample_rate]
        probes = [second, second[: 2 * len(second) // 3]]
        with dissecting(self.model, 1) as anatomy:
            self.judge(second)
        if self.together is not False and (self.together or waveform.device.type != "cpu"):
            self.together = self._agrees(self.model, probes, together=True, slack=30)
        half = tuning.reduced_precision(waveform.device, anatomy)
        # Gradients through a deep recogniser span more than float16 can hold.
        if half is not None and precision.native_bfloat16(waveform.device):
            copy = tuning.tune(self.model, anatomy, fold=True, channels_last=False, half=torch.bfloat16)
            if self._agrees(copy, probes[:1], together=False, slack=1000):
                return copy
        return self.model

    def _agrees(self, network: Any, probes: list[Tensor], *, together: bool, slack: float) -> bool:
        expected = [self.judge(probe) for probe in probes]
        try:
            with torch.no_grad():
                found = network(probes, [len(logits) for logits in expected] if together else None)
            errors = [
                F.l1_loss(a, b) / rounding.rounding_margin(b).mean() for a, b in zip(found, expected, strict=True)
            ]
        except Exception as error:  # any network may refuse a batch or a half type
            log.debug("A faster form of the recogniser failed: %r", error)
            return False
        return all(error < slack for error in errors)
