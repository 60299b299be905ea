"""A run's settings for TensorBoard's table of hyperparameters."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch.utils.tensorboard.summary import hparams

from flashover import lightning_adapter as adapter
from flashover.evaluation.names import arguments, class_name
from flashover.networks.descriptions import Description, describe
from flashover.settings import Settings


def log_hyperparameters(
    trainer: Trainer, module: LightningModule, attacks: Mapping[str, Settings], model: Description | None = None
) -> None:
    """Call it from `setup`: TensorBoard reads only a run's first table, and Lightning writes one just after."""
    if not adapter.tensorboards(trainer):
        return
    data, stage = adapter.datamodule(trainer), adapter.stage_name(trainer)
    described = {name: attack.identity() for name, attack in attacks.items()}
    described |= {"model": model or describe(getattr(module, "network", module))}
    described |= {} if data is None else {"data": describe(data)}
    table = {**getattr(data, "hparams", {}), **module.hparams}
    for name, description in described.items():
        table |= _flat(name, description)
    plain = {str(name): v if type(v) in (bool, int, float, str) else str(v) for name, v in table.items()}
    figures = ("clean_accuracy", "robust_accuracy", "median_distance")
    metrics = [f"{stage}/{name}/{figure}" for name in attacks for figure in figures]
    metrics = ["hp_metric", *(metrics or ["val/accuracy", "val/robust_accuracy"])]
    adapter.add_summaries(trainer, hparams(plain, dict.fromkeys(metrics, 0.0)))


def _flat(name: str, value: Any) -> dict[str, Any]:
    if not (isinstance(value, dict) and "class_path" in value):
        return {} if value is None or isinstance(value, dict) else {name: value}
    inner = (_flat(f"{name}/{key}", part) for key, part in arguments(value).items())
    return {name: class_name(value)} | {key: part for each in inner for key, part in each.items()}
