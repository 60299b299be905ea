"""What it takes to repeat an evaluation."""

import platform
from typing import Any

import lightning
import torch
from lightning.pytorch import LightningModule, Trainer

from flashover import __version__
from flashover.networks.descriptions import describe
from flashover.runs.outputs import datamodule


def provenance(trainer: Trainer, module: LightningModule, weights: str) -> dict[str, Any]:
    data = datamodule(trainer)
    return {
        "model": describe(getattr(module, "network", module)),
        "weights_digest": weights,
        "checkpoint": trainer.ckpt_path and str(trainer.ckpt_path),
        "epoch": trainer.current_epoch,
        "data": None if data is None else describe(data),
        "devices": f"{trainer.world_size} × {module.device.type}",
        "versions": {
            "flashover": __version__,
            "torch": str(torch.__version__),
            "lightning": lightning.__version__,
            "python": platform.python_version(),
        },
    }
