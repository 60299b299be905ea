"""What Flashover needs of a running Trainer. Every use of Lightning's private names is in this file."""

import os
import signal
import threading
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import yaml
from lightning.fabric.strategies.launchers.subprocess_script import _ChildProcessObserver
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies.launchers import subprocess_script
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.exceptions import SIGTERMException

from flashover.errors import require
from flashover.evaluation.ranks import Ranks
from flashover.files import local_path, new_folder, save_tensors


def set_up(trainer: Trainer) -> None:
    """Every rank must call this from a `setup` hook, where the ranks are in step."""
    local_path(trainer.default_root_dir)
    ranks(trainer)
    # Lightning's own handler broadcasts, which hangs unless every rank happens to be in its handler too.
    trainer._signal_connector._sigterm_notifier_fn = partial(_note_sigterm, trainer)  # type: ignore[method-assign]


def _note_sigterm(trainer: Trainer, number: int, frame: object) -> None:
    if not trainer.received_sigterm and trainer.strategy.launcher is not None:
        # It would kill this rank, perhaps halfway through saving, as soon as another had exited with 143.
        for thread in threading.enumerate():
            if isinstance(thread, _ChildProcessObserver):
                thread._child_processes = []
        trainer.strategy.launcher.kill(signal.SIGTERM)
    trainer._signal_connector.received_sigterm = True


def start_ranks_by(trainer: Trainer, popen: Callable[..., Any]) -> None:
    """Where Lightning starts the other ranks itself, it does so by `popen` in place of `subprocess.Popen`."""
    if isinstance(launcher := trainer.strategy.launcher, subprocess_script._SubprocessScriptLauncher):
        replacing = patch.object(subprocess_script, "subprocess", SimpleNamespace(Popen=popen))
        vars(launcher)["_call_children_scripts"] = replacing(launcher._call_children_scripts)


def stop_on_sigterm(trainer: Trainer) -> None:
    if trainer.received_sigterm:
        raise SIGTERMException(143)


def ranks(trainer: Trainer) -> Ranks:
    return Ranks(trainer.global_rank, trainer.world_size, partial(stop_on_sigterm, trainer))


def fitting(trainer: Trainer) -> bool:
    return trainer.state.fn == TrainerFn.FITTING


def stage_name(trainer: Trainer) -> str:
    return "test" if trainer.testing else "val"


def callbacks(trainer: Trainer) -> list[Callback]:
    return trainer.callbacks  # type: ignore[attr-defined]


def datamodule(trainer: Trainer) -> Any:
    return trainer.datamodule  # type: ignore[attr-defined]


def class_names(trainer: Trainer) -> list[str]:
    return list(getattr(datamodule(trainer), "class_names", ()))


def attach_datamodule(trainer: Trainer, data: LightningDataModule) -> None:
    trainer._data_connector.attach_datamodule(trainer.lightning_module, data)


def evaluation_loaders(trainer: Trainer) -> list[Any]:
    """The dataloaders of the validation or test epoch that is starting."""
    loaders = trainer._evaluation_loop._combined_loader
    return [] if loaders is None else loaders.flattened


def leave_inference_mode(trainer: Trainer) -> None:
    """A tensor that a model caches under inference mode can never take part in a gradient."""
    trainer.validate_loop.inference_mode = trainer.test_loop.inference_mode = False


def require_full_precision_inputs(trainer: Trainer) -> None:
    require(
        trainer.precision not in ("16-true", "bf16-true"),
        f"Precision {trainer.precision} rounds the inputs by more than a perturbation. Use 32-true or a mixed one.",
    )


def swap_training_batches(trainer: Trainer, swap: Callable[[Any], Any]) -> Callable[[], None]:
    """Has `training_step` given `swap(batch)`, until the function that this returns is called.

    No callback's hook can replace a batch. Here `swap` runs outside DDP's forward pass and outside autocast.
    """
    strategy = trainer.strategy
    step = strategy.training_step

    def swapping(batch: Any, *others: Any, **named: Any) -> Any:
        return step(swap(batch), *others, **named)

    def stop() -> None:
        vars(strategy).pop("training_step", None)

    vars(strategy)["training_step"] = swapping
    return stop


def warmed_up(trainer: Trainer, share: float) -> float:
    """How much of a warm-up over that share of the run is done with this step; 1 or more once it is over."""
    if not share:
        return 1.0
    steps = trainer.estimated_stepping_batches
    require(0 < steps < float("inf"), "A warm-up needs a run of known length. Set the Trainer's `max_steps`.")
    return (logging_step(trainer) + 1) / (share * steps)


def batches_done(trainer: Trainer) -> int:
    """Of this training epoch: none at its start, and some after a resume within it."""
    return trainer.fit_loop.epoch_loop.batch_progress.current.ready


def within_epoch(trainer: Trainer) -> bool:
    epochs = trainer.fit_loop.epoch_progress.current
    return epochs.completed < epochs.ready


def logging_step(trainer: Trainer) -> int:
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def logs_this_step(trainer: Trainer) -> bool:
    return trainer._logger_connector.should_update_logs


def log_shared(module: LightningModule, values: Mapping[str, float], shown: tuple[str, ...] = ()) -> None:
    """Logs values that are the same on every rank. Those whose names end as in `shown` go on the progress bar."""
    for name, value in values.items():
        on_bar = name.endswith(shown) or (name.endswith("unreliable") and value > 0)
        module.log(name, float(value), prog_bar=on_bar, sync_dist=True, reduce_fx="max")


def tensorboards(trainer: Trainer) -> list[Any]:
    """The run's TensorBoard writers; none but on rank 0."""
    loggers = trainer.loggers if trainer.is_global_zero else []
    return [logger.experiment for logger in loggers if isinstance(logger, TensorBoardLogger)]


def add_summaries(trainer: Trainer, summaries: tuple[Any, ...]) -> None:
    for board in tensorboards(trainer):
        for summary in summaries:
            board._get_file_writer().add_summary(summary)  # reopens a writer that an earlier stage closed


def log_folder(trainer: Trainer) -> Path:
    """The logger's folder, or the root if it has none on this file system. Every rank must call this."""
    folder = trainer.log_dir
    return Path(folder if folder and "://" not in str(folder) else trainer.default_root_dir)


def new_run_folder(trainer: Trainer, name: str) -> Path:
    """A folder under the log folder that no other run has used. Every rank must call this."""
    wanted = log_folder(trainer) / name
    return trainer.strategy.broadcast(new_folder(wanted) if trainer.is_global_zero else wanted)


def save_checkpoint(trainer: Trainer, path: Path) -> None:
    """Atomic and, unlike `Trainer.save_checkpoint`, waiting for no other rank, which may be gone."""
    if trainer.is_global_zero and not trainer.fast_dev_run:  # type: ignore[attr-defined]
        save_tensors(trainer._checkpoint_connector.dump_checkpoint(weights_only=False), path)


def choose_checkpoint(trainer: Trainer, path: str | None, resumable: bool) -> None:
    """Makes the next run load `path`, or nothing. Only a fit that SLURM has requeued may take up an `hpc_ckpt`."""
    trainer.ckpt_path = path
    requeued = resumable and int(os.environ.get("SLURM_RESTART_COUNT") or 0) > 0
    trainer._checkpoint_connector._user_managed = path is not None or not requeued


def require_chosen_weights(trainer: Trainer) -> None:
    """Under SLURM, Lightning loads any `hpc_ckpt` that lies in the root over the model that it was given."""
    connector = trainer._checkpoint_connector
    unasked = SLURMEnvironment.detect() and not connector._user_managed and not fitting(trainer)
    require(
        not (unasked and trainer.ckpt_path and str(trainer.ckpt_path) == connector._hpc_resume_path),
        f"Lightning has loaded {trainer.ckpt_path}, which an earlier SLURM job left, over the model's weights. Move "
        "it, or use another `default_root_dir`. To evaluate that very file, set `trainer.ckpt_path` to it.",
    )


class AtomicModelCheckpoint(ModelCheckpoint):
    """Saves by `save_checkpoint`, whatever the Trainer's plugins."""

    def _save_checkpoint(self, trainer: Trainer, filepath: str) -> None:
        save_checkpoint(trainer, Path(filepath))
        self._last_global_step_saved = trainer.global_step


class PlainCLI(LightningCLI):
    """Leaves the checkpoint alone while parsing. Lightning would let it override the command line, and import it."""

    def _parse_ckpt_path(self) -> None:
        pass

    def plain_config(self) -> dict[str, Any]:
        assert self.subcommand is not None
        return yaml.safe_load(self._parser(self.subcommand).dump(self.config[self.subcommand], skip_unset=False))
