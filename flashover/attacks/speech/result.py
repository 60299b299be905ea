"""What came of attacking a clip."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from flashover.attacks.speech.listener import Clip, Listener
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


def verdict(model: Listener, clip: Clip, example: Tensor, calls: int, norm: Norm) -> ClipResult:
    """Has the referee judge `example`, which may be padded, and measures it."""
    goal, sample, example = clip.goal, Samples(), example[None, : len(clip.clean)]
    sample.clean, reading = clip.clean[None], model.read(example[0])
    sample.anchor = sample.verdict_margin = sample.clean_logits = sample.full(0)
    heard = Measured(sample.full(1 if goal.holds(reading) else -1), sample.full(0), sample.full(1))
    space = Space(norm, None, _SIXTEEN_BITS.like(example))
    success = bool(referee.judge(lambda *_: heard, space, goal, sample, example).success)
    adversarial = (example[0] if success else clip.clean).clone()
    reading = reading if torch.equal(adversarial, example[0]) else model.read(adversarial)
    delta, texts = adversarial - clip.clean, {"greedy": reading.greedy}
    if goal.decoder != "greedy" or reading.has_cheap_beam():
        texts["beam"] = reading.beam(goal.beam_width)
    by_beam = goal.decoder == "beam" or (goal.decoder == "either" and not goal.met_by(texts["greedy"]))
    text = texts["beam" if by_beam else "greedy"]
    wer, cer = goal.errors(text)
    figures: dict[str, float | str | bool] = {
        "greedy_success": goal.met_by(texts["greedy"]),
        "beam_success": goal.met_by(texts["beam"]) if "beam" in texts else "",
        "beam_prediction": texts.get("beam", ""),
        "wer": wer,
        "cer": cer,
        "decoder_score": reading.log_probability(),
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
        clean_text=clip.clean_text,
        text=text,
        figures=figures,
        clean_correct=clip.clean_correct,
    )
