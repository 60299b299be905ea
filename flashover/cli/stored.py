"""Turning what a checkpoint says of its run into options, which those that the user types then override."""

import json
from collections.abc import Collection
from contextlib import nullcontext, suppress
from typing import Any

from lightning.pytorch import LightningDataModule

from flashover.callbacks import AttackCallback
from flashover.errors import InputError, require
from flashover.lightning_modules.base import FlashoverModule
from flashover.networks.admission import Admission
from flashover.networks.checkpoints import outline, stored_part
from flashover.settings import Settings

_RESUMED_TRAINER_OPTIONS = ("max_epochs", "max_steps", "precision", "check_val_every_n_epoch", "gradient_clip_val")


def stored_options(path: str, command: str, typed: Collection[str], trust: Collection[str]) -> list[str]:
    """`typed` names the settings that the user gave, such as `model.network`."""
    checkpoint, admission = outline(path), Admission(trust, for_parser=True)
    require(
        isinstance(checkpoint, dict) and "pytorch-lightning_version" in checkpoint,
        f"{path} is not a Lightning checkpoint. For a file of weights, use --model.network and --model.weights.",
    )
    if "flashover" not in checkpoint:
        require("model" in typed, f"{path} was not written by Flashover, so give --model too.")
        return []
    stored = stored_part(checkpoint, path)
    unused = (*map(str, stored["networks"]), *(() if command == "fit" else ("optimizer", "scheduler")))
    model = admission.vetted(_without(stored["model"], "model", typed, unused), FlashoverModule)
    options: dict[str, Any] = {"model": model}
    for part in {"network", "generator"} & stored["networks"].keys():
        if f"model.{part}" not in typed and (part != "network" or "model.classifier" not in typed):
            builder = "flashover.networks.checkpoints.described_network"
            model["init_args"][part] = {"class_path": builder, "init_args": {"path": path, "part": part}}
    # Data of the user's own class need no trust if they are about to be replaced.
    with suppress(InputError) if "data" in typed else nullcontext():
        if stored["data"] is not None:
            options["data"] = admission.vetted(_without(stored["data"], "data", typed), LightningDataModule)
    run: dict[str, Any] = stored["run"] if command == "fit" else {}
    options |= {f"trainer.{k}": run[k] for k in _RESUMED_TRAINER_OPTIONS if isinstance(run.get(k), int | float | str)}
    if isinstance(run.get("attacks"), list) and "attacks" not in typed:
        options["attacks"] = [admission.vetted(attack, Settings, AttackCallback) for attack in run["attacks"]]
    return [f"--{name}={value if isinstance(value, str) else json.dumps(value)}" for name, value in options.items()]


def stored_data(path: str, trust: Collection[str]) -> list[str]:
    data, admission = stored_part(outline(path), path)["data"], Admission(trust, for_parser=True)
    return [] if data is None else [f"--data={json.dumps(admission.vetted(data, LightningDataModule))}"]


def resumed_settings(config: dict[str, Any]) -> dict[str, Any]:
    """The part of a fit's configuration that its checkpoints keep."""
    trainer = {name: config["trainer"][name] for name in _RESUMED_TRAINER_OPTIONS}
    return {**trainer, "attacks": config["attacks"], "model": config["model"].get("init_args", {})}


def _without(description: Any, option: str, typed: Collection[str], endings: tuple[str, ...] = ()) -> Any:
    """Leaves out the arguments with these endings, and the names and paths that the user has replaced."""
    if not isinstance(description, dict) or not isinstance(description.get("init_args"), dict):
        return description
    stored = description["init_args"]
    replaced = [name for name, value in stored.items() if isinstance(value, str) and f"{option}.{name}" in typed]
    kept = {name: value for name, value in stored.items() if name not in replaced and not str(name).endswith(endings)}
    return {**description, "init_args": kept}
