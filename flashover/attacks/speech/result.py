"""A clip under attack, and what came of it."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from flashover.attacks.speech import decoding
from flashover.attacks.speech.prepared import PreparedRecogniser
from flashover.attacks.speech.referee import SpeechGoal, decibels, error_rates
from flashover.threats import norms
from flashover.threats.norms import Norm


@dataclass
class Clip:
    clean: Tensor
    clean_logits: Tensor
    goal: SpeechGoal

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


def verdict(model: PreparedRecogniser, clip: Clip, example: Tensor, calls: int, norm: Norm) -> ClipResult:
    """Judges `example`, which may be padded, and measures it."""
    goal, adversarial = clip.goal, example[: len(clip.clean)].clone()
    logits, delta = model.judge(adversarial), adversarial - clip.clean
    success = goal.holds(logits)
    texts = {
        "greedy": decoding.greedy(logits, goal.alphabet),
        "beam": decoding.beam(logits, goal.alphabet, goal.beam_width),
    }
    by_beam = goal.decoder == "beam" or (goal.decoder == "either" and not goal.met_by(texts["greedy"]))
    text = texts["beam" if by_beam else "greedy"]
    wer, cer = error_rates(text, goal.truth if goal.target is None else goal.target)
    tokens = logits.argmax(1).unique_consecutive()
    figures: dict[str, float | str | bool] = {
        "greedy_success": goal.met_by(texts["greedy"]),
        "beam_success": goal.met_by(texts["beam"]),
        "beam_prediction": texts["beam"],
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
        distance=float(norms.size(delta[None], norm)) if success else torch.inf,
        queries=calls + 1,
        truth=goal.truth,
        target=goal.target,
        clean_text=decoding.greedy(clip.clean_logits, goal.alphabet),
        text=text,
        figures=figures,
    )
