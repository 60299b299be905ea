"""A `last.ckpt` that is always whole and always the latest."""

from pathlib import Path
from typing import Any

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
