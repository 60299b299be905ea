"""A `last.ckpt` that is always whole and always the latest, and a `best.ckpt` that is the most robust."""

from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.utilities.exceptions import SIGTERMException

from flashover import lightning_adapter as adapter
from flashover.files import save_tensors


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes a sibling file and renames it, so that a kill or a full disk leaves the previous checkpoint whole."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if "://" in str(path):
            super().save_checkpoint(checkpoint, path, storage_options)
        else:
            save_tensors(checkpoint, Path(path))


class LastCheckpoint(Checkpoint):
    """Saves `checkpoints/last.ckpt` under the log directory after every epoch, and on SIGTERM."""

    def __init__(self) -> None:
        self.path: Path | None = None
        self._saved = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            adapter.set_up(trainer)
            self.path, self._saved = adapter.new_run_folder(trainer, "checkpoints") / "last.ckpt", False

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._saved:
            self._save(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if isinstance(exception, SIGTERMException) and adapter.fitting(trainer) and adapter.within_epoch(trainer):
            self._save(trainer)

    def _save(self, trainer: Trainer) -> None:
        assert self.path is not None
        adapter.save_checkpoint(trainer, self.path)
        self._saved = True


class MostRobustCheckpoint(adapter.AtomicModelCheckpoint):
    """Monitors a robust accuracy, and saves `best.ckpt` at each new high that rests on no failed attack."""

    def __init__(self, folder: Path) -> None:
        options: dict[str, Any] = {"save_on_train_epoch_end": False, "enable_version_counter": False}
        super().__init__(folder, "best", "val/robust_accuracy", mode="max", **options)
        self.dirpath = folder  # as given, where Lightning makes it absolute

    def check_monitor_top_k(self, trainer: Trainer, current: torch.Tensor | None = None) -> bool:
        unreliable = trainer.callback_metrics.get(str(self.monitor).replace("accuracy", "accuracy_unreliable"))
        if current is None or unreliable:
            return False
        return self.best_model_score is None or float(current) > float(self.best_model_score)

    def state_dict(self) -> dict[str, Any]:
        """A Victim stores the best figure itself, since Lightning would forget it in a resumed run's new folder."""
        return {}
