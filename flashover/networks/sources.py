"""Opening a model that the user names in one piece of text."""

import ast
import importlib.util
import inspect
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from flashover.digests import digest
from flashover.errors import InputError, require
from flashover.networks.checkpoints import load_network, outline
from flashover.networks.descriptions import remember
from flashover.networks.hub import HubModel
from flashover.networks.weights import load_weights_file

_IN_FILE = re.compile(r"(?P<file>.+?\.py):(?P<name>\w+)(?P<call>\(.*\))?(?:@(?P<weights>.+))?", re.DOTALL)
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_WEIGHTS = (".ckpt", ".pt", ".pth", ".safetensors", ".bin", ".py")


def is_in_python_file(source: str) -> bool:
    return bool(_IN_FILE.fullmatch(source)) and not Path(source).exists()


def open_model(
    source: str | Path, weights: str | None = None, *, trust: Sequence[str] = (), normalisation_given: bool = False
) -> nn.Module:
    """A network in eval mode, on the CPU. Never give this a name that came out of someone else's file.

    Args:
        source: A Flashover checkpoint; a hub name such as `timm/resnet18.a1_in1k`; or `file.py:Name`, a class, a
            function or an instance, perhaps with literal arguments and its weights: `nets.py:Net(depth=20)@net.pt`.
        weights: A state dict, training checkpoint or safetensors file to load into it.
        trust: What a checkpoint may import.
        normalisation_given: Whether the caller normalises the inputs, as a wrapper beside the weights did.
    """
    source = str(source)
    if is_in_python_file(source) and (parts := _IN_FILE.fullmatch(source)):
        require(not (weights and parts["weights"]), f"The weights of {source} are given twice.")
        weights = weights or parts["weights"]
        network = _built(_imported(Path(parts["file"]).expanduser()), parts["name"], parts["call"], weights)
    elif _HUB_NAME.fullmatch(source) and not source.endswith(_WEIGHTS) and not Path(source).is_file():
        network = HubModel(source)
    else:
        require(not source.endswith(".py"), f"Say which model in {source} is meant, as in {source}:Net")
        stored = outline(path := Path(source).expanduser())
        require(
            isinstance(stored, dict) and "flashover" in stored,
            f"{source} was not written by Flashover, so name its network too, as in my_models.py:Net@{source}",
        )
        network = load_network(path, trust=trust)
    if weights:
        load_weights_file(network, weights, normalisation_given=normalisation_given)
    return network.eval()


def _imported(path: Path) -> ModuleType:
    require(path.is_file(), f"There is no file at {path}.")
    path = path.resolve()
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # for the files beside it
    found = sys.modules.get(path.stem) or importlib.util.find_spec(path.stem.replace(".", "_"))
    origin = getattr(found, "__file__", None) or getattr(found, "origin", None)
    # Two models' files may have the same name.
    name = path.stem if origin and Path(origin).resolve() == path else f"{path.stem}_{digest(str(path))}"
    if name not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location(name, path)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _built(module: ModuleType, name: str, call: str | None, weights: str | None) -> nn.Module:
    found: Any = getattr(module, name, None)
    require(callable(found), f"{module.__file__} has no model named {name}.")
    if isinstance(found, nn.Module):
        return found
    ordered, named = _literals(call) if call else ([], _hyperparameters(found, weights))
    try:
        arguments = inspect.signature(found).bind(*ordered, **named).arguments
    except TypeError as error:
        raise InputError(f"{name} cannot be built: {error}. Give its arguments, as in '{name}(depth=20)'.") from error
    network = found(*ordered, **named)
    require(isinstance(network, nn.Module), f"{name} gave a {type(network).__name__}, and not a torch.nn.Module.")
    remember(network, found, dict(arguments))
    return network


def _literals(call: str) -> tuple[list[Any], dict[str, Any]]:
    try:
        tree: Any = ast.parse(f"f{call}", mode="eval").body
        return list(map(ast.literal_eval, tree.args)), {k.arg: ast.literal_eval(k.value) for k in tree.keywords}
    except (SyntaxError, ValueError, AttributeError) as error:
        raise InputError(f"The arguments {call} must be plain numbers, quoted text, or lists of those.") from error


def _hyperparameters(builder: Any, weights: str | None) -> dict[str, Any]:
    """The arguments that a LightningModule saved beside its weights."""
    with suppress(InputError, KeyError, TypeError, AttributeError, IndexError):  # a file of another kind
        stored, taken = outline(weights or "")["hyper_parameters"], inspect.signature(builder).parameters
        return {name: value for name, value in stored.items() if name in taken}
    return {}
