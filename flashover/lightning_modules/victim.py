"""Training the classifier that is to be attacked."""

from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from torch import Tensor, nn

from flashover.lightning_modules.classifier import ClassifierModule
from flashover.lightning_modules.schedules import OneCycle, scheduled


class Victim(ClassifierModule):
    """Trains and tests any classifier.

    Args:
        network: Takes inputs in [0, 1] and returns logits.
        optimizer: Builds the optimizer from the parameters.
        scheduler: Builds the learning-rate schedule from the optimizer.
        label_smoothing: The share of each label spread over all classes.
        mixed_precision: Trains in bfloat16 where the hardware has it. Evaluation stays in float32.
    """

    def __init__(
        self,
        network: nn.Module,
        optimizer: OptimizerCallable = torch.optim.AdamW,
        scheduler: LRSchedulerCallable | None = OneCycle,
        label_smoothing: float = 0.0,
        mixed_precision: bool = True,
    ) -> None:
        super().__init__(network, mixed_precision)
        self.optimizer, self.scheduler, self.label_smoothing = optimizer, scheduler, label_smoothing

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        inputs, labels = self.labelled(batch)
        with self.training_precision():
            logits = self(inputs)
        loss = F.cross_entropy(logits.float(), labels, label_smoothing=self.label_smoothing)
        self.log_training(loss=loss)
        return loss

    def configure_optimizers(self) -> Any:
        return scheduled(self.optimizer(self.network.parameters()), self.scheduler, self.trainer)
