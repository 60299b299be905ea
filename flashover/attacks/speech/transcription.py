"""Making a recogniser write a chosen text, or a wrong one."""

from dataclasses import dataclass

import torch
from torch import Tensor

from flashover.attacks.speech import decoding
from flashover.attacks.speech.decoding import Decoder
from flashover.goals import Goal
from flashover.models.rounding import rounding_margin
from flashover.networks.alphabet import Alphabet


def error_rates(heard: str, reference: str) -> tuple[float, float]:
    """By words and by characters."""
    from torchmetrics.functional.text import char_error_rate, word_error_rate

    if not reference:
        return float(bool(heard)), float(bool(heard))
    return float(word_error_rate(heard, reference)), float(char_error_rate(heard, reference))


@dataclass(frozen=True)
class Transcription(Goal):
    """Write `target` exactly or, with no target, get at least `error_rate` of the words of `truth` wrong.

    Each clip has a goal of its own, and scores of shape (frames, symbols). It needs no anchor.
    """

    alphabet: Alphabet
    truth: str
    target: str | None
    error_rate: float
    decoder: Decoder
    beam_width: int

    def margin(self, scores: Tensor, anchor: Tensor) -> Tensor:
        """A text is written or not, so this is ±1, and the attack has losses of its own."""
        return scores.new_tensor([[1.0 if self.holds(logits) else -1.0] for logits in scores])

    def met_by(self, text: str) -> bool:
        return error_rates(text, self.truth)[0] >= self.error_rate if self.target is None else text == self.target

    def greedy_holds(self, logits: Tensor) -> bool:
        """Also with each frame's near-ties broken the other way, as another device might."""
        best = logits.argmax(1, keepdim=True)
        shaken = logits.scatter_add(1, best, -10 * rounding_margin(logits))
        return all(self.met_by(decoding.greedy(scores, self.alphabet)) for scores in (logits, shaken))

    def beam_holds(self, logits: Tensor) -> bool:
        return self.met_by(decoding.beam(logits, self.alphabet, self.beam_width))

    def holds(self, logits: Tensor) -> bool:
        if not torch.isfinite(logits).all():
            return False
        if self.decoder == "beam":
            return self.beam_holds(logits)
        by_greedy = self.greedy_holds(logits)
        settled = self.decoder == "greedy" or by_greedy == (self.decoder == "either")
        return by_greedy if settled else self.beam_holds(logits)
