"""Plain data that says how to build an object, in the command line's `class_path` and `init_args` form."""

import importlib
import inspect
from collections import OrderedDict
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from enum import Enum
from pathlib import Path
from typing import Any

from torch import nn

from flashover.errors import InputError, require

Description = dict[str, Any]

_GIVEN = "_flashover_description"
_LIBRARIES = ("flashover.", "torch.nn.", "torch.optim.", "torchvision.models.", "torchvision.ops.", "timm.models.")
_trusted: ContextVar[frozenset[str]] = ContextVar("trusted", default=frozenset())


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
            vars(network)[_GIVEN] = {"class_path": path, "init_args": described}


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
    if type(thing).__init__ is nn.Module.__init__:
        return {}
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


def constructor_parameters(kind: type) -> dict[str, inspect.Parameter]:
    """The constructor's parameters. Flashover's classes hand their `**kwargs` to their base."""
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


def _is_description(value: object) -> bool:
    return isinstance(value, dict) and "class_path" in value


@contextmanager
def trusting(paths: Collection[str]) -> Iterator[None]:
    """Lets every checkpoint that is opened meanwhile import these classes, which the user has named."""
    token = _trusted.set(frozenset(paths))
    try:
        yield
    finally:
        _trusted.reset(token)


def resolve(description: Description, trust: Collection[str]) -> type:
    """The class that a stored description names, if it is safe to import and can be built."""
    path, trust = str(description["class_path"]), {*trust, *_trusted.get()}
    require(
        path in trust or from_known_library(path),
        f"The checkpoint names the class {path}, which is not imported unless you name it too: "
        f"`--trust {path}` on the command line, or `trust=[{path!r}]` in Python.",
    )
    require(
        description.get("init_args", {}) is not None,
        f"The checkpoint cannot say how its {path} was built. Build one and pass it: "
        "`--model.network` on the command line, or `network=` in Python.",
    )
    module, _, name = path.rpartition(".")
    try:
        found = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise InputError(f"The checkpoint's class {path} cannot be imported: {error}") from error
    # A library's module also holds whatever it has imported, and functions that can run anything.
    defined_there = isinstance(found, type) and from_known_library(f"{found.__module__}.")
    require(path in trust or defined_there, f"The checkpoint names {path}, which is not a class of that library.")
    return found  # type: ignore[no-any-return]


def build(description: Description, trust: Collection[str] = (), **overrides: Any) -> Any:
    """The object that a stored description stands for."""
    kind = resolve(description, trust)
    stored = description.get("init_args", {}) | getattr(kind, "rebuilt_with", {})
    stored = {name: value for name, value in stored.items() if name not in getattr(kind, "construction_only", ())}
    arguments = {name: _built(value, trust) for name, value in stored.items() if name not in overrides}
    if kind is nn.Sequential:
        return nn.Sequential(OrderedDict(arguments["layers"]))
    for name, parameter in constructor_parameters(kind).items():
        if isinstance(arguments.get(name), str) and "Path" in f"{parameter.annotation} {type(parameter.default)}":
            arguments[name] = Path(arguments[name])
    thing = kind(**arguments, **overrides)
    if not description["class_path"].startswith("flashover.") and not overrides:
        vars(thing)[_GIVEN] = description
    return thing


def _built(value: Any, trust: Collection[str]) -> Any:
    if _is_description(value):
        return build(value, trust)
    if isinstance(value, dict):
        return {name: _built(item, trust) for name, item in value.items()}
    return [_built(item, trust) for item in value] if isinstance(value, list) else value
