"""Choosing the class that each sample is pushed toward."""

from typing import Literal

import torch
from torch import Tensor

from flashover import randomness
from flashover.errors import require

Target = int | Literal["random", "least_likely", "all"] | None


def choose_targets(target: Target, logits: Tensor, labels: Tensor, keys: Tensor) -> Tensor:
    """One column of targets for each turn. A target equal to the label means that the sample sits that turn out."""
    classes, labels = logits.shape[1], labels[:, None]
    if target == "all":
        return (labels + torch.arange(1, classes, device=labels.device)) % classes
    if target == "least_likely":
        return logits.nan_to_num().scatter(1, labels, torch.inf).argmin(1, keepdim=True)
    if target == "random":
        return (labels + 1 + (randomness.uniform(randomness.derive(keys, -3), 1) * (classes - 1)).long()) % classes
    assert isinstance(target, int)
    require(0 <= target < classes, f"The target is {target}, but the model's classes are 0 to {classes - 1}.")
    return torch.full_like(labels, target)
