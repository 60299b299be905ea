"""Building what a vetted description stands for, in no more memory than its weights account for."""

import pkgutil
from collections import OrderedDict
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from flashover.errors import InputError, require
from flashover.networks.descriptions import Description, constructor_parameters, from_known_library, keep_description

# Room for weights stored in half precision, for buffers that are not stored, and for a head that gets replaced.
_TIMES_THE_FILE, _SPARE_BYTES = 4, 256 * 2**20
# What a tensor costs however small it is, so that a million tiny layers are refused too.
_LEAST_BYTES = 2**14


class Allowance(TorchDispatchMode):
    """Works out each new tensor's size on the meta device first, and refuses those that the file cannot account for.

    Building the whole network there would be simpler, but some, such as RegNet, read their tensors while being built.
    """

    def __init__(self, source: str | Path) -> None:
        super().__init__()
        self.source, self.left = source, _TIMES_THE_FILE * Path(source).stat().st_size + _SPARE_BYTES

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, size = kwargs or {}, 0
        from_nothing = not any(isinstance(given, Tensor) for given in tree_leaves((args, kwargs)))
        if not operator.is_view and not operator.overloadpacket.__name__.endswith("_"):
            where = {"device": torch.device("meta")} if from_nothing or "device" in kwargs else {}
            hollow_args, hollow_kwargs = tree_map_only(Tensor, lambda t: t.to("meta"), (args, kwargs | where))
            with suppress(RuntimeError, TypeError):  # an operator that reads values makes nothing large
                made = tree_leaves(operator(*hollow_args, **hollow_kwargs))
                size = sum(tensor.nbytes for tensor in made if isinstance(tensor, Tensor))
        require(size <= self.left, f"{self.source} describes a network far larger than the weights that it holds.")
        self.left -= max(size, _LEAST_BYTES) if from_nothing else 0
        return operator(*args, **kwargs)


def build(description: Description, allowance: Allowance, **overrides: Any) -> Any:
    """The object that a vetted description stands for."""
    path = description["class_path"]
    kind: Any = pkgutil.resolve_name(path)
    changed = getattr(kind, "rebuilt_with", {})
    arguments = {name: _built(value, allowance) for name, value in (description["init_args"] | changed).items()}
    if kind is nn.Sequential:
        return nn.Sequential(OrderedDict(arguments["layers"]))
    for name, parameter in constructor_parameters(kind).items():
        if isinstance(arguments.get(name), str) and "Path" in f"{parameter.annotation} {type(parameter.default)}":
            arguments[name] = Path(arguments[name])
    try:
        # A class that the user has vouched for may build a large model and keep a part of it.
        with allowance if from_known_library(path) else nullcontext():
            thing = kind(**arguments, **overrides)
    except (InputError, OSError):
        raise
    except Exception as error:  # the file chose the arguments, so a constructor can fail in any way
        raise InputError(f"The {path} that {allowance.source} describes cannot be built: {error!r}") from error
    if (changed or not path.startswith("flashover.")) and not overrides:
        keep_description(thing, description)
    return thing


def _built(value: Any, allowance: Allowance) -> Any:
    if isinstance(value, dict) and isinstance(value.get("class_path"), str):
        return build(value, allowance)
    if isinstance(value, dict):
        return {name: _built(item, allowance) for name, item in value.items()}
    return [_built(item, allowance) for item in value] if isinstance(value, list) else value
