"""Making a recogniser write a chosen text, or a wrong one."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from flashover.attacks.speech.decoding import Decoder
from flashover.goals import Goal
from flashover.models.rounding import rounding_margin


def error_rates(heard: str, reference: str) -> tuple[float, float]:
    """By words and by characters."""
    from torchmetrics.functional.text import char_error_rate, word_error_rate

    if not reference:
        return float(bool(heard)), float(bool(heard))
    return float(word_error_rate(heard, reference)), float(char_error_rate(heard, reference))


class Reading(ABC):
    """What a recogniser makes of one waveform. `logits` has a row for each frame or token."""

    logits: Tensor

    @abstractmethod
    def spell(self, logits: Tensor) -> str:
        """The text of each row's best symbol."""

    @abstractmethod
    def beam(self, width: int) -> str: ...

    @abstractmethod
    def log_probability(self) -> float:
        """Of the greedy text."""

    def has_cheap_beam(self) -> bool:
        """Whether to report beam search when nobody asked to fool it."""
        return False

    @cached_property
    def greedy(self) -> str:
        return self.spell(self.logits)

    def shaken(self) -> str:
        """With each near-tie broken the other way, as another device might."""
        best = self.logits.argmax(1, keepdim=True)
        return self.spell(self.logits.scatter_add(1, best, -10 * rounding_margin(self.logits)))


@dataclass(frozen=True)
class Transcription(Goal):
    """Write `target` exactly or, with no target, get at least `error_rate` of the words of `truth` wrong.

    Each clip has a goal of its own, which needs no anchor. `words` makes a text comparable with `truth`.
    """

    truth: str
    target: str | None
    words: Callable[[str], str]
    error_rate: float
    decoder: Decoder
    beam_width: int

    def margin(self, scores: Tensor, anchor: Tensor) -> Tensor:
        """A text is written or not, so the score is ±1, and the attack has losses of its own."""
        return scores

    def errors(self, text: str) -> tuple[float, float]:
        return error_rates(self.words(text), self.truth) if self.target is None else error_rates(text, self.target)

    def met_by(self, text: str) -> bool:
        return self.errors(text)[0] >= self.error_rate if self.target is None else text == self.target

    def holds(self, reading: Reading) -> bool:
        if not torch.isfinite(reading.logits).all():
            return False
        if self.decoder != "beam":
            by_greedy = self.met_by(reading.greedy) and self.met_by(reading.shaken())
            if self.decoder == "greedy" or by_greedy == (self.decoder == "either"):
                return by_greedy
        return self.met_by(reading.beam(self.beam_width))
