"""Measuring a model's margin, by a sequential test if the model is random."""

from typing import NamedTuple

import torch
from torch import Tensor

from flashover.goals import Goal
from flashover.models.remedies import Network
from flashover.models.subject import Subject

# The draws in all at each look. A few show a point to be hopeless, but may miss a rare outcome, so they confirm none.
_LOOKS, _FEWEST_TO_CONFIRM = (4, 16, 32, 64, 128, 256, 512), 32
_STANDARD_ERRORS = 3


class Measured(NamedTuple):
    """The mean scores; and, as columns, how far their margin may be off, and the model's passes."""

    scores: Tensor
    error: Tensor
    calls: Tensor


def measure(
    model: Subject, goal: Goal, inputs: Tensor, anchor: Tensor, threshold: Tensor, network: Network | None = None
) -> Measured:
    """A random model is called on each input until its mean's margin is clearly above or below the `threshold`."""
    if not model.diagnosis.random:
        return Measured(model.scores(inputs, network), torch.zeros_like(threshold), torch.ones_like(threshold))
    undecided, draws, found = torch.arange(len(inputs), device=inputs.device), list[Tensor](), None
    for total in _LOOKS:
        draws += [model.scores(inputs[undecided]) for _ in range(total - len(draws))]
        mean = torch.stack(draws).mean(0)
        margin = goal.margin(mean, anchor[undecided]) - threshold[undecided]
        error = _STANDARD_ERRORS * margin_deviation(goal, draws, anchor[undecided]) / total**0.5
        found = found or Measured(mean.clone(), error.clone(), torch.zeros_like(error))
        found.scores[undecided], found.error[undecided], found.calls[undecided] = mean, error, total
        # The deviation of a few draws is itself unsure.
        decided = margin < -3 * error if total < _FEWEST_TO_CONFIRM else margin.abs() > 1.5 * error
        undecided, draws = undecided[~decided[:, 0]], [draw[~decided[:, 0]] for draw in draws]
        if not len(undecided):
            break
    assert found is not None
    return found


def margin_deviation(goal: Goal, draws: list[Tensor], anchor: Tensor) -> Tensor:
    """The standard deviation of one draw's pull on the margin of the mean."""
    mean = torch.stack(draws).mean(0).nan_to_num()
    return 10 * torch.cat([goal.margin(mean.lerp(draw.nan_to_num(), 0.1), anchor) for draw in draws], 1).std(
        1, keepdim=True
    )
