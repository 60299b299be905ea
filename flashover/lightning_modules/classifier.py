"""A LightningModule whose forward pass is a classifier's."""

from typing import Any

import torch
from torch import Tensor, nn

from flashover.attacks import Attack
from flashover.errors import InputError
from flashover.lightning_modules.base import FlashoverModule
from flashover.models import checks
from flashover.models.isolation import isolated
from flashover.networks.outputs import logits_in
from flashover.runs.batches import inputs_and_labels
from flashover.runs.sample_ids import Identified


class ClassifierModule(FlashoverModule):
    """Gives attacks the logits of `network`, and checks each batch against it."""

    def __init__(self, network: nn.Module, mixed_precision: bool) -> None:
        super().__init__(mixed_precision)
        self.network = network
        self._classes: int | None = None

    def forward(self, inputs: Tensor) -> Tensor:
        return logits_in(self.network(inputs), len(inputs))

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

    def add_robustness(
        self, loader: int, name: str, attack: Attack, inputs: Tensor, labels: Tensor, ids: Identified, limit: int
    ) -> None:
        """Adds to the mean `name` whether each of the epoch's first `limit` samples withstands the attack."""
        counts = (ids.counts & (ids.place < limit)).to(self.device)
        holds = torch.zeros_like(counts)
        if counts.any():
            holds[counts] = ~attack(
                self.network, inputs[counts], labels[counts], indices=ids.indices[counts.cpu()]
            ).success
        self.add_to_means(loader, counts, **{name: holds})
