"""Progress for a log file, which takes no control codes."""

import sys

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar


class EpochLines(ProgressBar):
    """Prints a line after each training epoch, with the figures that a progress bar would show."""

    is_enabled = True

    def disable(self) -> None:
        self.is_enabled = False

    def enable(self) -> None:
        self.is_enabled = True

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.is_enabled:
            figures = "".join(f", {name} {value:.4g}" for name, value in trainer.progress_bar_metrics.items())
            print(f"Epoch {trainer.current_epoch + 1}/{trainer.max_epochs}{figures}", file=sys.stderr, flush=True)
