"""A `last.ckpt` that is always whole and always the latest."""

from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.utilities.exceptions import SIGTERMException

from flashover.files import new_folder, save_tensors
from flashover.runs.outputs import log_folder, save_checkpoint


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes a sibling file and renames it, so that a kill or a full disk leaves the previous checkpoint whole."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if "://" in str(path):
            super().save_checkpoint(checkpoint, path, storage_options)
        else:
            save_tensors(checkpoint, Path(path))


class LastCheckpoint(Checkpoint):
    """Saves `checkpoints/last.ckpt` under the log directory after every epoch, and on SIGTERM."""

    path: Path | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            wanted = log_folder(trainer) / "checkpoints"
            taken = trainer.is_global_zero and (wanted / "last.ckpt").exists()
            self.path = trainer.strategy.broadcast(new_folder(wanted) if taken else wanted) / "last.ckpt"
            self._saved = False

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._saved:
            self._save(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        epochs = trainer.fit_loop.epoch_progress.current
        if isinstance(exception, SIGTERMException) and epochs.completed < epochs.ready:
            self._save(trainer)

    def _save(self, trainer: Trainer) -> None:
        assert self.path is not None
        save_checkpoint(trainer, self.path)
        self._saved = True
