"""A clip under attack, and what came of it."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from flashover.attacks.speech import decoding
from flashover.attacks.speech.prepared import PreparedRecogniser
from flashover.attacks.speech.transcription import Transcription, error_rates
from flashover.engine import referee
from flashover.engine.rows import Samples
from flashover.engine.sampling import Measured
from flashover.threats import Domain, Norm, Space

FULL_SCALE = 32768
_SIXTEEN_BITS = Domain(-1.0, 1 - 1 / FULL_SCALE, 2 * FULL_SCALE)


def sixteen_bit(waveform: Tensor) -> Tensor:
    """What a WAV file holds of it."""
    return (waveform * FULL_SCALE).round().clamp(-FULL_SCALE, FULL_SCALE - 1) / FULL_SCALE


def decibels(ratio: Tensor) -> float:
    return 20 * math.log10(ratio) if ratio > 0 else -math.inf


@dataclass
class Clip:
    clean: Tensor
    clean_logits: Tensor
    goal: Transcription

    def tokens(self, text: str | None) -> list[int]:
        return self.goal.alphabet.encode(text or "")


@dataclass(frozen=True)
class ClipResult:
    """One clip's outcome. A clip that held has its clean audio; one that was left out has only its `problem`."""

    problem: str | None = None
    adversarial: Tensor = field(default_factory=lambda: torch.empty(0), repr=False)
    success: bool = False
    distance: float = torch.inf
    queries: int = 0
    truth: str = ""
    target: str | None = None
    clean_text: str = ""
    text: str = ""
    figures: dict[str, float | str | bool] = field(default_factory=dict)
    clean_correct: bool = True
    """Whether the clean clip falls short of the goal."""

    @property
    def broken(self) -> bool:
        return self.success


def verdict(model: PreparedRecogniser, clip: Clip, example: Tensor, calls: int, norm: Norm) -> ClipResult:
    """Has the referee judge `example`, which may be padded, and measures it."""
    goal, sample, example = clip.goal, Samples(), example[None, : len(clip.clean)]
    sample.clean, sample.clean_logits = clip.clean[None], clip.clean_logits[None]
    sample.anchor = sample.verdict_margin = sample.full(0)
    space = Space(norm, None, _SIXTEEN_BITS.like(example))
    found = referee.judge(
        lambda s, x: Measured(model.judge(x[0])[None], s.full(0), s.full(1)), space, goal, sample, example
    )
    success, logits = bool(found.success), found.scores[0]
    adversarial = (example[0] if success else clip.clean).clone()
    delta, texts = adversarial - clip.clean, {"greedy": decoding.greedy(logits, goal.alphabet)}
    if goal.decoder != "greedy" or decoding.has_beam_search():
        texts["beam"] = decoding.beam(logits, goal.alphabet, goal.beam_width)
    by_beam = goal.decoder == "beam" or (goal.decoder == "either" and not goal.met_by(texts["greedy"]))
    text = texts["beam" if by_beam else "greedy"]
    wer, cer = error_rates(text, goal.truth if goal.target is None else goal.target)
    tokens = logits.argmax(1).unique_consecutive()
    figures: dict[str, float | str | bool] = {
        "greedy_success": goal.met_by(texts["greedy"]),
        "beam_success": goal.met_by(texts["beam"]) if "beam" in texts else "",
        "beam_prediction": texts.get("beam", ""),
        "wer": wer,
        "cer": cer,
        "decoder_score": float(
            decoding.log_likelihood(logits, tokens[tokens != goal.alphabet.blank].tolist(), goal.alphabet.blank)
        ),
        "snr_db": -decibels(delta.norm() / clip.clean.norm()),
        "peak_db": decibels(delta.abs().max() / clip.clean.abs().max()),
    }
    return ClipResult(
        adversarial=adversarial,
        success=success,
        distance=float(norm.size(delta[None])) if success else torch.inf,
        queries=calls + 1,
        truth=goal.truth,
        target=goal.target,
        clean_text=decoding.greedy(clip.clean_logits, goal.alphabet),
        text=text,
        figures=figures,
        clean_correct=not goal.holds(clip.clean_logits),
    )
