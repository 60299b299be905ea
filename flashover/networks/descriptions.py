"""Plain data that says how to build an object, in the command line's `class_path` and `init_args` form."""

import inspect
from collections.abc import Collection
from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import Any

from torch import nn

Description = dict[str, Any]

_GIVEN = "_flashover_description"
_LIBRARIES = ("flashover.", "torch.nn.", "torch.optim.", "torchvision.models.", "torchvision.ops.", "timm.models.")


class _UnknownArgumentError(Exception):
    pass


def class_path(thing: object) -> str:
    return f"{type(thing).__module__}.{type(thing).__qualname__}"


def from_known_library(path: str) -> bool:
    return path.startswith(_LIBRARIES) and "__" not in path


def remember(network: object, builder: Any, arguments: dict[str, Any]) -> None:
    """Tells `describe` the call that made a network of the user's or of another library."""
    path = f"{builder.__module__}.{builder.__qualname__}"
    if not path.startswith("flashover."):
        with suppress(_UnknownArgumentError):
            described = {name: _plain(value, nested=isinstance(value, nn.Module)) for name, value in arguments.items()}
            keep_description(network, {"class_path": path, "init_args": described})


def keep_description(network: object, description: Description) -> None:
    vars(network)[_GIVEN] = description


def describe(thing: object, skip: Collection[str] = ()) -> Description:
    """Reads the constructor's arguments from attributes of the same names; `init_args` is None if one is missing."""
    if _GIVEN in vars(thing):
        return vars(thing)[_GIVEN]
    try:
        return {"class_path": class_path(thing), "init_args": _arguments(thing, skip)}
    except _UnknownArgumentError:
        return {"class_path": class_path(thing), "init_args": None}


def _arguments(thing: object, skip: Collection[str]) -> dict[str, Any]:
    if type(thing) is nn.Sequential:
        return {"layers": {name: describe(layer) for name, layer in thing._modules.items()}}
    path, arguments = class_path(thing), {}
    stock = path.startswith("torch.nn.")
    for name, parameter in constructor_parameters(type(thing)).items():
        variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if name in skip or (stock and (variadic or name in ("device", "dtype") or name.startswith("_"))):
            continue
        if not hasattr(thing, name):
            raise _UnknownArgumentError
        value = getattr(thing, name)
        arguments[name] = (
            value is not None if stock and name == "bias" else _plain(value, path.startswith("flashover."))
        )
    return arguments


def constructor_parameters(kind: Any) -> dict[str, inspect.Parameter]:
    """The parameters of a class or a function. Flashover's classes hand their `**kwargs` to their base."""
    if not isinstance(kind, type):
        return dict(inspect.signature(kind).parameters)
    if kind.__init__ in (object.__init__, nn.Module.__init__):  # type: ignore[misc]
        return {}
    parameters = dict(list(inspect.signature(kind.__init__).parameters.items())[1:])  # type: ignore[misc]
    if "kwargs" in parameters and kind.__module__.startswith("flashover."):
        del parameters["kwargs"]
        owner = next(base for base in kind.__mro__ if "__init__" in vars(base))
        return constructor_parameters(owner.__bases__[0]) | parameters
    return parameters


def _plain(value: object, nested: bool) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Enum):
        raise _UnknownArgumentError
    if isinstance(value, Path):
        return str(value.absolute())
    if isinstance(value, list | tuple):
        return [_plain(item, nested) for item in value]
    if nested and hasattr(value, "__dict__") and not inspect.isroutine(value):
        return describe(value)
    raise _UnknownArgumentError
