"""Where a run's results go, and how its ranks share them."""

import atexit
import gc
from collections.abc import Callable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from flashover.errors import InputError
from flashover.files import save_tensors


def log_folder(trainer: Trainer) -> Path:
    """Every rank must call this, since rank 0 tells the others."""
    return Path(trainer.log_dir or trainer.default_root_dir)


def tensorboards(trainer: Trainer) -> list[Any]:
    """The run's TensorBoard writers; none but on rank 0."""
    loggers = trainer.loggers if trainer.is_global_zero else []
    return [logger.experiment for logger in loggers if isinstance(logger, TensorBoardLogger)]


_groups: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def patient_group(trainer: Trainer) -> Any:
    """A process group that outwaits the slowest rank's attack. Call it first while the ranks are in step."""
    if trainer.world_size == 1:
        return None
    world = torch.distributed.group.WORLD
    if world not in _groups:
        _groups[world] = torch.distributed.new_group(backend="gloo", timeout=timedelta(days=7))
        # A group that outlives Lightning's own clean-up can abort the process as Python shuts down.
        atexit.register(_groups.clear)
    return _groups[world]


def part_ways() -> None:
    """Ends the process groups while every rank, and the interpreter that their threads call into, is still there."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.barrier()
        _groups.clear()
        torch.distributed.destroy_process_group()
        gc.collect()


def gathered(items: list[Any], trainer: Trainer) -> list[Any]:
    """Every rank's items, on every rank."""
    if trainer.world_size == 1:
        return items
    shares: list[Any] = [None] * trainer.world_size
    torch.distributed.all_gather_object(shares, items, patient_group(trainer))
    return [item for share in shares for item in share]


def from_rank_zero(work: Callable[[], Any], trainer: Trainer) -> Any:
    """What `work` returns on rank 0, on every rank. If the user is at fault, every rank says so."""
    if trainer.world_size == 1:
        return work()
    outcome = []
    if trainer.is_global_zero:
        try:
            outcome.append(work())
        except InputError as error:
            outcome.append(InputError(str(error)))
    (shared,) = gathered(outcome, trainer)
    if isinstance(shared, InputError):
        raise shared
    return shared


def save_checkpoint(trainer: Trainer, path: Path) -> None:
    """Atomic and, unlike `Trainer.save_checkpoint`, waiting for no other rank, which may be gone."""
    if trainer.is_global_zero and not trainer.fast_dev_run:  # type: ignore[attr-defined]
        save_tensors(trainer._checkpoint_connector.dump_checkpoint(weights_only=False), path)


def log_shared(module: LightningModule, values: Mapping[str, float], shown: tuple[str, ...] = ()) -> None:
    """Logs values that are the same on every rank. Those whose names end as in `shown` go on the progress bar."""
    for name, value in values.items():
        module.log(name, float(value), prog_bar=name.endswith(shown), sync_dist=True, reduce_fx="max")


def datamodule(trainer: Trainer) -> Any:
    return trainer.datamodule  # type: ignore[attr-defined]


def class_names(trainer: Trainer) -> list[str]:
    return list(getattr(datamodule(trainer), "class_names", ()))
