"""From what the user typed to what the parser is given."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from flashover.cli import parsing
from flashover.cli.recipes import config_file
from flashover.cli.stored import stored_options
from flashover.networks.sources import is_in_python_file


def expanded(command: str, arguments: list[str]) -> tuple[list[str], set[str]]:
    """The arguments as the parser needs them, and what they give a checkpoint leave to import.

    The checkpoint's settings come first, recipes become paths, and 8/255 a number.
    """
    given, settings = [], list[tuple[str, Any]]()
    for option, value in parsing.options(arguments):
        if option in ("-c", "--config") and value:
            value = value if value.startswith("{") else str(config_file(value))
            settings += _flattened("", config := parsing.read_config(value))
            # The parser would read a file in the system's encoding.
            if _open_network(config) or not (value.startswith("{") or Path(value).read_bytes().isascii()):
                value = yaml.safe_dump(config, sort_keys=False)
        else:
            settings += _flattened(option.lstrip("-"), value)
            if option in ("--model.network", "--model.init_args.network") and _open_network(own := {"network": value}):
                value = json.dumps(own["network"])
        given.append(option if value is None else f"{option}={parsing.spelled_out(option, value)}")
    trust = {value for name, value in settings if isinstance(value, str) and _names_a_class(name, value)}
    typed = {name for name, _ in settings} | {"attacks" for name, _ in settings if name.startswith("attacks")}
    checkpoint = dict(setting for setting in settings if setting[1]).get("ckpt_path")
    first = [] if checkpoint is None else stored_options(str(checkpoint), command, typed, trust)
    default_model = [] if first or "model" in typed else ["--model=flashover.lightning_modules.Victim"]
    return [command, *default_model, *first, *given], trust


def _open_network(settings: Any) -> bool:
    """Turns a network that the user named as `file.py:Name` into a call that opens it, and says if there was one."""
    if not isinstance(settings, dict):
        return False
    if isinstance(source := settings.get("network"), str) and is_in_python_file(source):
        settings["network"] = {"class_path": "flashover.networks.sources.open_model", "init_args": {"source": source}}
        return True
    return any(_open_network(settings.get(level)) for level in ("model", "init_args"))


def _flattened(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Each value in a config under the name of its option, such as `model.network`."""
    if isinstance(value, dict | list) and value:
        for key, item in value.items() if isinstance(value, dict) else (("", item) for item in value):
            yield from _flattened(f"{name}.{key}".strip("."), item)
    else:
        yield re.sub(r"\.(init_args|class_path)|\+", "", name), value


def _names_a_class(name: str, value: str) -> bool:
    """A file's name never counts, since whoever sent the file chose it."""
    return name == "trust" or bool(re.fullmatch(r"\w+(\.\w+)+", value) and not parsing.TEXT_OPTION.search(name))
