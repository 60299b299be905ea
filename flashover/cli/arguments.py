"""From what the user typed to what the parser is given."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from flashover.cli import parsing
from flashover.cli.recipes import config_file
from flashover.cli.stored import stored_options


def expanded(command: str, arguments: list[str]) -> tuple[list[str], set[str]]:
    """The arguments as the parser needs them, and what they give a checkpoint leave to import.

    The checkpoint's settings come first, recipes become paths, and 8/255 a number.
    """
    given, settings = [], list[tuple[str, Any]]()
    for option, value in parsing.options(arguments):
        if option in ("-c", "--config") and value:
            value = value if value.startswith("{") else str(config_file(value))
            settings += _flattened("", config := parsing.read_config(value))
            if not value.startswith("{") and not Path(value).read_bytes().isascii():
                value = yaml.safe_dump(config, sort_keys=False)  # the parser would read it in the system's encoding
        else:
            settings += _flattened(option.lstrip("-"), value)
        given.append(option if value is None else f"{option}={parsing.spelled_out(option, value)}")
    trust = {value for name, value in settings if isinstance(value, str) and _names_a_class(name, value)}
    typed = {name for name, _ in settings} | {"attacks" for name, _ in settings if name.startswith("attacks")}
    checkpoint = dict(setting for setting in settings if setting[1]).get("ckpt_path")
    first = [] if checkpoint is None else stored_options(str(checkpoint), command, typed, trust)
    default_model = [] if first or "model" in typed else ["--model=flashover.lightning_modules.Victim"]
    return [command, *default_model, *first, *given], trust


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
