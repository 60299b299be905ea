"""The one place that decides whether an example counts."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from flashover.engine.rows import Samples
from flashover.engine.sampling import Measured
from flashover.goals import Goal
from flashover.threats import Space

# A search aims for this multiple of the margin that the referee asks, so that rounding cannot lose it the verdict.
SAFETY = 1.6


class Verdict(NamedTuple):
    """Whether each example obeys the threat, and counts; its scores if so, or the clean input's; and the passes."""

    valid: Tensor
    success: Tensor
    scores: Tensor
    calls: Tensor


def judge(
    try_on_model: Callable[[Samples, Tensor], Measured], space: Space, goal: Goal, samples: Samples, examples: Tensor
) -> Verdict:
    """Tries flat examples on what must be the user's own model in full precision."""
    valid = space.holds(examples, samples.clean)[:, 0]
    if samples.free is not None:
        valid &= (samples.confined(examples) == examples).all(1)
    success, scores, calls = torch.zeros_like(valid), samples.clean_logits.clone(), samples.full(0)
    if valid.any():
        found = try_on_model(tried := samples[valid], examples[valid])
        met = goal.met(found.scores, tried.anchor, tried.verdict_margin + found.error)[:, 0]
        success[valid], calls[valid] = met, found.calls
        scores[success] = found.scores[met]
    return Verdict(valid, success, scores, calls[:, 0].long())
