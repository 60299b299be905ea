"""The one place that decides whether an example counts."""

from typing import NamedTuple

import torch
from torch import Tensor

from flashover.engine.search import Search

# A search aims for this multiple of the margin that the referee asks, so that rounding cannot lose it the verdict.
SAFETY = 1.6


class Verdict(NamedTuple):
    success: Tensor
    prediction: Tensor


def judge(search: Search) -> Verdict:
    """Tries the best example of each sample on the user's own model, in full precision."""
    samples = search.samples
    valid = search.space.holds(search.best, samples.clean)[:, 0]
    claims = (valid & (search.solved | search.unjudged)).nonzero()[:, 0]
    success, prediction = torch.zeros_like(valid), samples.clean_logits.argmax(1)
    if len(claims):
        logits = search.model.logits(search.best[claims].view(-1, *search.shape))
        search.calls[claims] += 1
        margin = search.goal.margin(logits, samples.anchor[claims])
        success[claims] = (margin >= samples.verdict_margin[claims])[:, 0]
        prediction[claims] = torch.where(success[claims], logits.argmax(1), prediction[claims])
    return Verdict(success, prediction)
