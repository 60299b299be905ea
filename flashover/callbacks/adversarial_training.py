"""Adversarial training for any LightningModule."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch.nn.functional as F
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from flashover import lightning_adapter as adapter
from flashover.attacks import BudgetAttack
from flashover.errors import require
from flashover.evaluation.batches import BatchKeys, Key, Parts, with_entry
from flashover.networks.outputs import LogitReader
from flashover.training import Adversary, WeightPerturbation
from flashover.training.adversary import at_share


class AdversarialTraining(Callback):
    """Gives `training_step` each batch with its inputs swapped for examples, made on the module's forward pass.

    Args:
        attack: An attack with a budget, such as `PGD(8 / 255, steps=10)`. Every sample gets every step.
        mean: What the dataloader has subtracted from each channel, if it normalises.
        std: What it has divided each channel by.
        warmup: The share of the run over which the budget grows from zero.
        weight_perturbation: γ of adversarial weight perturbation (Wu et al. 2020) on the cross-entropy, such as 0.01.
        input_key: The key or position of the inputs in a batch, where that cannot be told.
        label_key: That of the labels.
        fixed_keys: Those of the further arguments of the forward pass, in order, which are held fixed.
    """

    def __init__(
        self,
        attack: BudgetAttack,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        warmup: float = 0.0,
        weight_perturbation: float | None = None,
        input_key: Key | None = None,
        label_key: Key | None = None,
        fixed_keys: Sequence[Key] | None = None,
    ) -> None:
        require(isinstance(attack, BudgetAttack), "Adversarial training needs an attack with an eps, such as PGD.")
        require(0 <= warmup <= 1, f"warmup is a share of the run between 0 and 1, not {warmup}.")
        require(not weight_perturbation or attack.goal is None, "Weight perturbation needs an attack with no `goal`.")
        self.attack, self.warmup, self.keys = attack, warmup, BatchKeys(input_key, label_key, fixed_keys)
        self._adversary, self._logits = Adversary(mean, std), LogitReader()
        self._weights = WeightPerturbation(weight_perturbation) if weight_perturbation else None
        self._stop_swapping: Callable[[], object] | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            adapter.require_full_precision_inputs(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop_swapping = adapter.swap_training_batches(trainer, partial(self._swapped, trainer, pl_module))

    def on_after_backward(self, *_: Any) -> None:
        if self._weights is not None:
            self._weights.undo()

    # A step may return no loss, and so have no backward pass.
    on_before_optimizer_step = on_train_batch_end = on_after_backward  # type: ignore[assignment]

    def on_train_end(self, *_: Any) -> None:
        self.on_after_backward()
        self._adversary.forget()
        if self._stop_swapping is not None:
            self._stop_swapping()
        self._stop_swapping = None

    on_exception = on_train_end  # type: ignore[assignment]

    def _swapped(self, trainer: Trainer, module: LightningModule, batch: Any) -> Any:
        parts, attack = self.keys.parts(batch, module), at_share(self.attack, adapter.warmed_up(trainer, self.warmup))
        examples = self._adversary.examples(attack, module, parts)
        if self._weights is not None:
            self._weights.apply(module, partial(self._loss, module, parts, examples))
        return with_entry(batch, parts.input_key, examples)

    def _loss(self, module: LightningModule, parts: Parts, examples: Tensor) -> Tensor:
        def called(x: Tensor) -> Any:
            return module(x, **parts.fixed) if parts.keyword is None else module(**parts.fixed, **{parts.keyword: x})

        assert parts.labels is not None
        return F.cross_entropy(self._logits(called, examples), parts.labels.long().reshape(-1))
