"""What a checkpoint, which anyone may have written, is allowed to ask for.

A class is admitted only where its kind is expected: a network as a network, an optimizer as an optimizer. Text is
admitted only where it is known to be no import path, command line or remote name. The user can name exceptions.
"""

import collections.abc
import pkgutil
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import is_dataclass
from inspect import Parameter
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from torch import nn

from flashover.errors import InputError, require
from flashover.networks.descriptions import Description, constructor_parameters, from_known_library
from flashover.settings import Settings

_NETWORK_HOMES = ("flashover.networks.", "torch.nn.modules.", "torchvision.models.", "torchvision.ops.", "timm.models.")
_OTHER_HOMES = ("flashover.", "torch.optim.")
# A pickle can repeat one value a billion times in a few bytes.
_MOST_VALUES = 200_000
_DAMAGED = "The checkpoint's description of its run is damaged."

_WORD = re.compile(r"[\w-]*").fullmatch
is_local = re.compile(r"(?![/\\]{2}|.*://).*").fullmatch  # neither a network share nor a URL
_SAFE_TEXT: dict[str, Callable[[str], object]] = {
    **dict.fromkeys(("classes", "victim_name"), lambda text: True),
    **dict.fromkeys(("model_name", "data_name", "input_key", "label_key", "fixed_keys"), lambda text: True),
    **dict.fromkeys(("root", "pool", "checkpoint", "cache"), is_local),
}
# Folders that get written to, with what shows that one is in that use already. Any other gives way to the default.
_WRITTEN_FOLDERS = {"cache": "*/answers-*.pt"}

_trusted: ContextVar[frozenset[str]] = ContextVar("trusted", default=frozenset())


@contextmanager
def trusting(names: Collection[str]) -> Iterator[None]:
    """Lets every checkpoint that is opened meanwhile use these classes and names, which the user has given."""
    token = _trusted.set(frozenset(names))
    try:
        yield
    finally:
        _trusted.reset(token)


def admits(found: object, kinds: Collection[type]) -> bool:
    """Whether a checkpoint may name `found`, untrusted, where one of `kinds` is expected."""
    return (
        isinstance(found, type)
        and getattr(found, "rebuildable", True)
        and any(
            kind in found.__mro__ and found.__module__.startswith(_NETWORK_HOMES if kind is nn.Module else _OTHER_HOMES)
            for kind in kinds
        )
    )


def subclasses(kind: type) -> set[type]:
    return {kind}.union(*map(subclasses, kind.__subclasses__()))


class Admission:
    """Checks descriptions before anything is built from them.

    Args:
        trust: The class paths and names that the user has given.
        for_parser: The descriptions go to the command line's parser, which imports text where it expects an object.
    """

    def __init__(self, trust: Collection[str] = (), *, for_parser: bool = False) -> None:
        self.trust, self.for_parser = {*trust, *_trusted.get()}, for_parser
        self._values = 0

    def vetted(self, description: Any, *kinds: type) -> Description:
        """A copy that holds only what is admitted, with each class at the path where it is today."""
        try:
            return self._description(description, kinds)
        except RecursionError:
            raise InputError(_DAMAGED) from None

    def _description(self, description: Any, kinds: Collection[type]) -> Description:
        require(isinstance(description, dict) and isinstance(description.get("class_path"), str), _DAMAGED)
        path, stored = description["class_path"], description.get("init_args", {})
        found = self._resolved(path, kinds)
        require(
            stored is not None,
            f"The checkpoint cannot say how its {path} was built. Build one and pass it: "
            "`--model.network` on the command line, or `network=` in Python.",
        )
        require(isinstance(stored, dict), _DAMAGED)
        if found is nn.Sequential:
            require(isinstance(stored.get("layers"), dict), _DAMAGED)
            require(all(isinstance(layer, dict) for layer in stored["layers"].values()), _DAMAGED)
            layer = Parameter("layer", Parameter.KEYWORD_ONLY)
            arguments = {"layers": {name: self._value(v, found, layer) for name, v in stored["layers"].items()}}
        else:
            arguments = dict(self._arguments(found, stored))
        if found.__module__.startswith("flashover."):
            path = f"{found.__module__}.{found.__qualname__}"
        # The parser takes a plain group of settings without its class.
        is_group = self.for_parser and is_dataclass(found) and not admits(found, [Settings]) and path not in self.trust
        return arguments if is_group else {"class_path": path, "init_args": arguments}

    def _resolved(self, path: str, kinds: Collection[type]) -> Any:
        require(
            path in self.trust or from_known_library(path),
            f"The checkpoint names the class {path}, which is not imported {_unless_named(path)}",
        )
        try:
            found = pkgutil.resolve_name(path)
        except (ImportError, AttributeError, ValueError) as error:
            moved = _of_the_same_name(path, kinds)
            if len(moved) != 1:
                raise InputError(f"The checkpoint's class {path} cannot be imported: {error}") from error
            (found,) = moved
        # Trust widens where a class may come from, never what it may stand in for. A function may build a network.
        fits = bool(set(kinds) & set(found.__mro__)) if isinstance(found, type) else nn.Module in kinds
        foreign = callable(found) and not str(getattr(found, "__module__", "")).startswith("flashover.")
        require(
            admits(found, kinds) or (path in self.trust and fits and foreign),
            f"The checkpoint names {path}, which is not a class of the kind that belongs there."
            + (f" It is not called {_unless_named(path)}" if fits and foreign else ""),
        )
        return found

    def _arguments(self, found: Any, stored: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        parameters = constructor_parameters(found)
        open_ended = not self.for_parser and any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        written = _WRITTEN_FOLDERS | getattr(found, "written_folders", {})
        for name, value in stored.items():
            require(
                name in parameters or (open_ended and isinstance(name, str) and name.isidentifier()),
                f"The checkpoint gives {found.__name__} an unknown argument, {name}.",
            )
            unused_folder = _is_ours(found) and name in written and value and not _holds(value, written[name])
            if name not in getattr(found, "construction_only", ()) and not unused_folder:
                yield name, self._value(value, found, parameters.get(name, Parameter(name, Parameter.KEYWORD_ONLY)))

    def _value(self, value: Any, owner: Any, parameter: Parameter) -> Any:
        self._values += 1
        require(self._values <= _MOST_VALUES, f"The checkpoint's description holds over {_MOST_VALUES:,} values.")
        if isinstance(value, list | tuple):
            return [self._value(item, owner, parameter) for item in value]
        if isinstance(value, dict):
            return self._object(value, owner, parameter)
        if isinstance(value, str) and value not in self.trust and not self._is_safe(value, owner, parameter):
            raise InputError(
                f"The checkpoint gives {owner.__name__} the {parameter.name} {value}, "
                f"which is not used {_unless_named(value)}"
            )
        require(value is None or isinstance(value, bool | int | float | str), _DAMAGED)
        return value

    def _object(self, value: dict[str, Any], owner: Any, parameter: Parameter) -> Description:
        kinds = _expected_kinds(parameter.annotation)
        if nn.Module not in kinds:
            kinds += [Settings] if _is_ours(owner) else [Settings, nn.Module]
        if self.for_parser:  # it would build a network with no regard to its size, and download its weights
            kinds = [kind for kind in kinds if nn.Module not in kind.__mro__]
        groups = [kind for kind in kinds if is_dataclass(kind) and Settings not in kind.__mro__]
        if "class_path" not in value and groups:
            value = {"class_path": f"{groups[0].__module__}.{groups[0].__qualname__}", "init_args": value}
        return self._description(value, kinds)

    def _is_safe(self, text: str, owner: Any, parameter: Parameter) -> bool:
        if _is_ours(owner):
            choices = [choice for choice in (parameter.default, *_leaves(parameter.annotation)) if type(choice) is str]
            check = (_SAFE_TEXT | getattr(owner, "safe_text", {})).get(parameter.name)
            if parameter.name == "name" and not issubclass(owner, nn.Module):
                check = re.compile(r"\w[\w.+=-]*").fullmatch  # of a folder of records
            return text in choices or bool(check and str in _leaves(parameter.annotation) and check(text))
        annotation = str(parameter.annotation)
        textual = re.search(r"\b(str|Literal|Path)\b", annotation)
        if self.for_parser and (not textual or re.search(r"Any|Callable|Module|Attack|[tT]ype\[", annotation)):
            return False
        is_users = not isinstance(owner, type) or not from_known_library(f"{owner.__module__}.")
        return is_users or bool(_WORD(text))


def _unless_named(name: str) -> str:
    return f"unless you name it too: `--trust {name}` on the command line, or `trust=[{name!r}]` in Python."


def _is_ours(found: Any) -> bool:
    """Whether the constructor is Flashover's, even if the class is a user's."""
    return isinstance(found, type) and str(getattr(found.__init__, "__module__", "")).startswith("flashover.")  # type: ignore[misc]


def _of_the_same_name(path: str, kinds: Collection[type]) -> set[type]:
    """Finds a class of Flashover's that has moved since the checkpoint was written."""
    everything = set[type]().union(*map(subclasses, kinds)) if path.startswith("flashover.") else set()
    ours = (found for found in everything if found.__module__.startswith("flashover.") and admits(found, kinds))
    return {found for found in ours if found.__name__ == path.rpartition(".")[2]}


def _holds(folder: object, pattern: str) -> bool:
    with suppress(OSError, ValueError):
        return isinstance(folder, str) and bool(is_local(folder)) and any(Path(folder).glob(pattern))
    return False


def _leaves(annotation: Any) -> list[Any]:
    """The types and literals that an annotation is made of. A callable stands for what it returns, but never text."""
    parts = get_args(annotation)
    if get_origin(annotation) is Literal:
        return list(parts)
    if get_origin(annotation) is collections.abc.Callable:
        return [leaf for part in parts[-1:] for leaf in _leaves(part) if leaf is not str]
    return [leaf for part in parts for leaf in _leaves(part)] if parts else [annotation]


def _expected_kinds(annotation: Any) -> list[type]:
    return [leaf for leaf in _leaves(annotation) if isinstance(leaf, type) and leaf.__module__ != "builtins"]
