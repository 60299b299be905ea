"""Flashover's additions to jsonargparse: fractions, short errors, and networks that remember their arguments."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import jsonargparse
import yaml
from lightning.pytorch.cli import LightningArgumentParser
from torch import nn

from flashover import networks
from flashover.errors import InputError, require
from flashover.networks.descriptions import remember
from flashover.settings import Settings

_FRACTION = re.compile(r"\s*(\d+\.?\d*)\s*/\s*(\d*[1-9]\d*\.?\d*)\s*")
_UNION_NOISE = re.compile(
    r"Does not validate against|Subtypes:|Errors:|Given value"
    r"|Expected a <class '(NoneType|list)|.* does not correspond to a subclass"
)
# In these, 2026/10 is a folder.
TEXT_OPTION = re.compile(
    r"(root|path|dir|name|config|pool|victim|classifier|weights|version|cache|out|target|classes)$"
)


def spelled_out(option: str, value: Any) -> Any:
    """`value`, with each 8/255 in it worked out, and Flashover's networks told from their namesakes elsewhere."""
    if isinstance(value, dict):
        return {key: spelled_out(str(key), item) for key, item in value.items()}
    if isinstance(value, list):
        return [spelled_out(option, item) for item in value]
    if option.endswith(("class_path", "network", "generator")) and value in networks.__all__:
        return f"flashover.networks.{value}"
    if re.search(r"(^|[.-])norm$", option) and isinstance(value, str) and re.fullmatch(r"L(?i:inf|\d)", value):
        return value.lower()
    match = _FRACTION.fullmatch(value) if isinstance(value, str) and not TEXT_OPTION.search(option) else None
    return float(match[1]) / float(match[2]) if match else value


def options(arguments: list[str]) -> Iterator[tuple[str, str | None]]:
    """Each option and its value, whether they were joined by `=` or by a space."""
    remaining = list(arguments)
    while remaining:
        option, joined, value = remaining.pop(0).partition("=")
        if joined:
            yield option, value
        elif option.startswith("-") and remaining and not re.match(r"--|-[a-z]$", remaining[0]):
            yield option, remaining.pop(0)
        else:
            yield option, None


class Parser(LightningArgumentParser):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{"parser_mode": "flashover", **kwargs})

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        # A union's failure lists every alternative that was tried; only the particular reasons help.
        lines = [line.strip(" -") for line in message.splitlines()]
        reasons = [line for line in lines if line and not _UNION_NOISE.match(line)]
        raise InputError(" ".join(dict.fromkeys(reasons))[:450]) from None


def _load(text: str) -> Any:
    loaded = jsonargparse.get_loader("yaml")(text)
    return spelled_out("", loaded) if isinstance(loaded, dict | list) else loaded


def read_config(source: str) -> dict[str, Any]:
    """A config file, or one written out on the command line."""
    try:
        config = _load(source if source.startswith("{") else Path(source).read_text(encoding="utf-8-sig"))
    except (yaml.YAMLError, UnicodeDecodeError) as error:
        raise InputError(f"{source} is not YAML in UTF-8: {' '.join(str(error).split())}") from error
    require(isinstance(config, dict), f"{source} holds no settings.")
    require(isinstance(config.get("trainer", {}), dict | str), f"In {source}, `trainer` must hold settings.")
    return config


def _instantiate(class_type: Any, *args: Any, **kwargs: Any) -> Any:
    built = class_type(*args, **kwargs)
    remember(built, class_type, kwargs)
    return built


jsonargparse.set_loader("flashover", _load, exceptions=(yaml.YAMLError,))
jsonargparse.set_dumper("flashover", lambda data: yaml.safe_dump(data, sort_keys=False))
jsonargparse.set_parsing_settings(subclasses_enabled=[Settings])
jsonargparse.add_instantiator(_instantiate, nn.Module)
