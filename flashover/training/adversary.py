"""Examples to train on, from a network whose weights change between batches."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from flashover.attacks import BudgetAttack
from flashover.engine.policies import RowLoss
from flashover.errors import InputError, require
from flashover.evaluation.batches import Parts
from flashover.evaluation.pixel_view import PixelView
from flashover.models import checks
from flashover.models.fixed_inputs import sharing_groups
from flashover.threats.masks import masks_of_batch


def at_share(attack: BudgetAttack, share: float) -> BudgetAttack:
    """The attack with that share of its budget, for a warm-up."""
    if share >= 1:
        return attack
    return replace(attack, eps=(share * torch.tensor(attack.eps, dtype=torch.float64)).tolist(), levels=None)


class Adversary:
    """Attacks in eval mode, and leaves the network's gradients, modes and BatchNorm statistics as they were.

    Args:
        mean: What the batches have had subtracted from each channel, if they are normalised.
        std: What each channel has been divided by.
    """

    def __init__(self, mean: Sequence[float] | None = None, std: Sequence[float] | None = None) -> None:
        require((mean is None) == (std is None), "Give both mean and std, or neither.")
        self.mean, self.std = mean, std
        self._view: PixelView | None = None
        self._device: torch.device | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_view": None}

    def forget(self) -> None:
        """Lets go of the network and its faster copy."""
        self._view = None

    def examples(self, attack: BudgetAttack, network: nn.Module, batch: Parts, loss: RowLoss | None = None) -> Tensor:
        """In the batch's own units. The random start draws one number from PyTorch's generator."""
        labels, device = _labels(attack, batch), batch.inputs.device
        view = self._view if self._view and self._view.network is network and self._device == device else None
        is_new, view = view is None, view or PixelView(network, self.mean, self.std).to(device)
        pixels, fixed = view.pixels(batch.inputs, attack.bounds), view.fixed_values(batch)
        checks.check_inputs(pixels, attack.bounds)
        if is_new and attack.goal is None:
            view.model.tune_now(pixels)  # at once, so that a resumed run rounds as an unbroken one does
        self._view, self._device = view, device
        view.model.refresh()
        seed = int(torch.randint(2**31, ()))
        masks = None if batch.mask is None else masks_of_batch(batch.mask, pixels)
        if not fixed:
            return view.as_loaded(attack.perturb(view.model, pixels, labels, seed, loss, mask=masks))
        found = torch.empty_like(pixels)
        for group in sharing_groups(fixed):
            view.hold(fixed[group[0]])
            mask = None if masks is None else masks[group]
            found[group] = attack.perturb(view.model, pixels[group], labels[group], seed + group[0], loss, mask=mask)
        return view.as_loaded(found)


def _labels(attack: BudgetAttack, batch: Parts) -> Tensor:
    labels = batch.labels
    if not isinstance(labels, Tensor):
        raise InputError("Adversarial training needs a tensor of labels in each batch.")
    if attack.goal is not None:
        return labels
    whole = not labels.is_floating_point() or bool((labels % 1 == 0).all())
    require(
        labels.numel() == len(batch.inputs) and whole,
        f"The labels have shape {tuple(labels.shape)}, and the attack needs one class index for each input. "
        "Mix or smooth them in `training_step`, after the attack.",
    )
    return labels.long().reshape(-1)
