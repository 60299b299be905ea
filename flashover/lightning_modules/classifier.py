"""A LightningModule whose forward pass is a classifier's."""

from typing import Any

import torch
from torch import Tensor, nn

from flashover import lightning_adapter as adapter
from flashover.errors import InputError
from flashover.evaluation.attacker import Attacker
from flashover.evaluation.batches import inputs_and_labels
from flashover.evaluation.evaluator import Evaluator
from flashover.evaluation.summary import summarise
from flashover.lightning_modules.base import FlashoverModule
from flashover.models import checks
from flashover.models.isolation import isolated
from flashover.networks.outputs import LogitReader


class ClassifierModule(FlashoverModule):
    """Gives attacks the logits of `network`, and checks each batch against it."""

    gives_logits_of_network = True

    def __init__(self, network: nn.Module, mixed_precision: bool) -> None:
        super().__init__(mixed_precision)
        self.network = network
        self._logits = LogitReader(strict=False)
        self._classes: int | None = None
        self._evaluators: list[Evaluator] = []

    def forward(self, inputs: Tensor) -> Tensor:
        return self._logits(self.network, inputs)

    def classes(self, inputs: Tensor) -> int:
        """The number of outputs, found by a first pass that also shows whether the network fits the data."""
        if self._classes is None:
            with isolated(self.network, inputs.device, 0), torch.no_grad(), checks.fitting(inputs):
                self._classes = self(inputs[:2].clone()).shape[1]
        return self._classes

    def labelled(self, batch: Any) -> tuple[Tensor, Tensor]:
        """The batch's inputs and labels, checked against the network."""
        inputs, labels = inputs_and_labels(batch)
        if labels is None:
            raise InputError("The data have no labels, which training and accuracy need.")
        classes = self.classes(inputs)
        # On a GPU a check makes the host wait, so training makes it in its first epoch only.
        if not self.training or self.current_epoch == 0:
            checks.check_finite(inputs)
            checks.checked_classes(labels, inputs.new_empty(1, 1).expand(len(inputs), classes), "labels")
        return inputs, labels.long().view(-1)

    def start_evaluators(self, attacker: Attacker, max_samples: int | None = None) -> None:
        """One for each dataloader of the epoch that is starting."""
        ranks, loaders = adapter.ranks(self.trainer), adapter.evaluation_loaders(self.trainer)
        self._evaluators = [Evaluator(attacker, loader, ranks=ranks, max_samples=max_samples) for loader in loaders]

    def robust_figures(self, name: str) -> dict[str, float]:
        """Ends the evaluators, and gives each one's robust accuracy, and whether it is unreliable."""
        figures, evaluators, self._evaluators = dict[str, float](), self._evaluators, []
        for number, evaluator in enumerate(evaluators):
            robust, suffix = summarise(evaluator.conclude()).robust_accuracy, self.suffix(number)
            figures |= {f"{name}{suffix}": robust.value, f"{name}_unreliable{suffix}": float(not robust.reliable)}
        return figures
