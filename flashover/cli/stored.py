"""Turning what a checkpoint says of its run into options, which those that the user types then override."""

import json
import re
from collections.abc import Collection
from contextlib import nullcontext, suppress
from dataclasses import is_dataclass
from typing import Any

from flashover.errors import InputError, require
from flashover.networks.checkpoints import read_tensors, stored_part
from flashover.networks.descriptions import Description, constructor_parameters, resolve
from flashover.settings import Settings

_RESUMED_TRAINER_OPTIONS = ("max_epochs", "max_steps", "precision", "check_val_every_n_epoch", "gradient_clip_val")


def stored_options(path: str, command: str, typed: list[str], trust: Collection[str]) -> list[str]:
    """`typed` names the options that the user gave."""
    checkpoint = read_tensors(path)
    require(
        isinstance(checkpoint, dict) and "pytorch-lightning_version" in checkpoint,
        f"{path} is not a Lightning checkpoint. For a file of weights, use --model.network and --model.weights.",
    )
    if "flashover" not in checkpoint:
        require("--model" in typed or "--config" in typed, f"{path} was not written by Flashover, so give --model too.")
        return []
    stored = stored_part(checkpoint, path)
    arguments = dict(stored["model"]["init_args"] or {})
    networks = [name for name in stored["networks"] if arguments.pop(name, None) and f"--model.{name}" not in typed]
    if "--model.classifier" in typed and "network" in networks:
        networks.remove("network")
    if command != "fit":
        arguments = {name: value for name, value in arguments.items() if not name.endswith(("optimizer", "scheduler"))}
    model = _vetted({"class_path": stored["model"]["class_path"], "init_args": arguments}, trust)
    for name in networks:
        loader = {"path": path, "trust": list(trust), "part": name}
        model["init_args"][name] = {"class_path": "flashover.networks.load_network", "init_args": loader}
    options = {"model": model}
    # Data of the user's own class need no trust if they are about to be replaced.
    with suppress(InputError) if "--data" in typed else nullcontext():
        options |= {} if stored["data"] is None else {"data": _vetted(stored["data"], trust)}
    if command == "fit":
        run = stored["run"]
        options |= {f"trainer.{name}": run[name] for name in _RESUMED_TRAINER_OPTIONS if run.get(name) is not None}
        options |= {"attacks": [_vetted(attack, trust) for attack in run.get("attacks", [])]}
    return [f"--{name}={value if isinstance(value, str) else json.dumps(value)}" for name, value in options.items()]


def stored_data(path: str, trust: Collection[str]) -> list[str]:
    data = stored_part(read_tensors(path), path)["data"]
    return [] if data is None else [f"--data={json.dumps(_vetted(data, trust))}"]


def resumed_settings(config: dict[str, Any]) -> dict[str, Any]:
    """The part of a fit's configuration that its checkpoints keep."""
    trainer = {name: config["trainer"][name] for name in _RESUMED_TRAINER_OPTIONS}
    return {**trainer, "attacks": config["attacks"], "model": config["model"].get("init_args", {})}


def _vetted(description: Description, trust: Collection[str]) -> Any:
    """A copy in which the parser finds nothing to import but the classes that `resolve` allows."""
    require(isinstance(description, dict), "The checkpoint's description of its run is damaged.")
    kind = resolve(description, trust)
    parameters, arguments = constructor_parameters(kind), {}
    for name in getattr(kind, "construction_only", ()):
        parameters.pop(name)
    for name, value in description.get("init_args", {}).items():
        require(name in parameters, f"The checkpoint gives {description['class_path']} an unknown argument, {name}.")
        arguments[name] = _vetted_value(value, str(parameters[name].annotation), trust)
    # The parser takes a plain group of settings without its class.
    is_group = is_dataclass(kind) and not issubclass(kind, Settings)
    return arguments if is_group else {"class_path": description["class_path"], "init_args": arguments}


def _vetted_value(value: Any, annotation: str, trust: Collection[str]) -> Any:
    if isinstance(value, dict):
        return _vetted(value, trust)
    if isinstance(value, list | tuple):
        return [_vetted_value(item, annotation, trust) for item in value]
    # Where an object is expected, the parser would take text for a path to import.
    text_only = re.search(r"\b(str|Literal)\b", annotation) and not re.search(
        r"Callable|Module|Attack|type\[", annotation
    )
    require(
        not isinstance(value, str) or text_only or value in trust,
        f"The checkpoint names {value}; add `--trust {value}`.",
    )
    return value
