"""Thirteen losses, each a function of one clip's frames, so that no padding can enter them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from flashover.attacks.speech.decoding import log_likelihood
from flashover.goals.classification import others

Scores = Literal["logits", "probabilities"]
LossName = Literal[
    "max_min",
    "ctc",
    "carlini_wagner",
    "adaptive_kappa",
    "worst_frame",
    "single_path_ctc",
    "log_probabilities",
    "cumulative_log_probabilities",
    "inverted_ctc",
    "greedy_difference",
    "target_against_truth",
    "target_only",
    "weighted_max_min",
]


@dataclass
class Frames:
    """One clip's logits, (frames, symbols), with what they should and should not say."""

    logits: Tensor
    blank: int
    target: list[int]
    truth: list[int]
    align: Callable[[], Tensor]
    on: Scores = "logits"

    @cached_property
    def path(self) -> Tensor:
        return self.align()[:, None]

    @cached_property
    def scores(self) -> Tensor:
        return self.logits if self.on == "logits" else self.logits.softmax(1)

    def lead(self, scores: Tensor) -> Tensor:
        """d: the best other symbol's score minus that of the one wanted."""
        return others(scores, self.path).amax(1, keepdim=True) - scores.gather(1, self.path)

    def ctc(self, tokens: list[int]) -> Tensor:
        return -log_likelihood(self.logits, tokens, self.blank)


def _path_loss(f: Frames, _: float) -> Tensor:
    """−S. CTC held to one alignment, the sum of log-probabilities and their running sum's end are all this."""
    return -f.logits.log_softmax(1).gather(1, f.path).sum()


def _adaptive_kappa(f: Frames, kappa: float) -> Tensor:
    best = others(f.scores, f.path).amax(1, keepdim=True)
    worst = f.scores.scatter(1, f.path, torch.inf).amin(1, keepdim=True)
    # Detached, or the loss could be lowered by flattening the other symbols.
    return torch.maximum(f.lead(f.scores), -kappa * (best - worst).detach()).sum()


def _worst_frame(f: Frames, _: float) -> Tensor:
    """max d, with the gradient of its smooth form. Its own would mend one frame a step, and break others."""
    leads = f.lead(f.scores)
    width = 1.0 if f.on == "logits" else 0.1
    smooth = width * (leads / width).logsumexp((0, 1))
    return smooth + (leads.max() - smooth).detach()


def _weighted_max_min(f: Frames, _: float) -> Tensor:
    probabilities = f.logits.softmax(1)
    return ((1 - probabilities.gather(1, f.path)) * f.lead(probabilities)).sum()


LOSSES: dict[LossName, Callable[[Frames, float], Tensor]] = {
    "max_min": lambda f, _: f.lead(f.scores).sum(),
    "ctc": lambda f, _: f.ctc(f.target),
    "carlini_wagner": lambda f, kappa: f.lead(f.scores).clamp_min(-kappa).sum(),
    "adaptive_kappa": _adaptive_kappa,
    "worst_frame": _worst_frame,
    "single_path_ctc": _path_loss,
    "log_probabilities": _path_loss,
    "cumulative_log_probabilities": _path_loss,
    "inverted_ctc": lambda f, _: -f.ctc(f.truth),
    "greedy_difference": lambda f, kappa: f.logits.log_softmax(1).amax(1).sum() + kappa * _path_loss(f, kappa),
    "target_against_truth": lambda f, _: f.ctc(f.target) - 0.1 * f.ctc(f.truth),
    "target_only": lambda f, _: -f.scores.gather(1, f.path).sum(),
    "weighted_max_min": _weighted_max_min,
}


def default_kappa(loss: LossName, on: Scores) -> float:
    return {"adaptive_kappa": 0.1, "greedy_difference": 2.0}.get(loss, 2.0 if on == "logits" else 0.5)
