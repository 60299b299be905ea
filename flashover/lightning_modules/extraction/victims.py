"""Finding the victim, and what can be told of it without asking it anything."""

import functools
import inspect
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from flashover.digests import digest, network_digest
from flashover.errors import InputError, require
from flashover.networks.sources import is_in_python_file, open_model


def load_victim(source: str | Path | Callable[..., Any]) -> Callable[..., Any]:
    """From a checkpoint, a hub name, `file.py:Name@weights`, or the import path of a function."""
    if callable(source):
        return source
    name = str(source)
    if (
        Path(name).exists()
        or is_in_python_file(name)
        or name.endswith((".ckpt", ".pt"))
        or not name.replace(".", "").replace(":", "").isidentifier()
    ):
        return open_model(name)
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"The victim {name} is neither a checkpoint nor a function that can be imported: {error}"
        ) from error
    require(callable(found) and not isinstance(found, type), f"The victim {name} is not a function.")
    return found


def victim_digest(victim: Callable[..., Any]) -> str:
    """A network is known by its weights; a function by its name, and by the networks and text that it closes over."""
    if isinstance(victim, nn.Module):
        return network_digest(victim)
    if isinstance(victim, functools.partial):
        name, held, used = victim_digest(victim.func), [*victim.args, *victim.keywords.values()], []
    elif inspect.isfunction(victim):
        scope = inspect.getclosurevars(victim)
        name, held, used = (
            f"{victim.__module__}.{victim.__qualname__}",
            [*scope.nonlocals.values()],
            [*scope.globals.values()],
        )
    else:
        owner = getattr(victim, "__self__", victim)
        name = f"{type(owner).__module__}.{type(owner).__qualname__}.{getattr(victim, '__name__', '')}"
        held, used = [*getattr(owner, "__dict__", {}).values()], []
    networks = sorted(network_digest(value) for value in held + used if isinstance(value, nn.Module))
    return digest(name, networks, [value for value in held if isinstance(value, str)])


def lambda_digest(victim: Callable[..., Any]) -> str:
    """A lambda has no name, so is also known by the names and constants in it. Anything else gives ""."""
    if not inspect.isfunction(victim) or victim.__name__ != "<lambda>":
        return ""
    code, scope = victim.__code__, inspect.getclosurevars(victim).nonlocals
    held = [*code.co_consts, *(victim.__defaults__ or ()), *scope.values()]
    return digest(code.co_names, code.co_freevars, [value for value in held if isinstance(value, str | int | float)])
