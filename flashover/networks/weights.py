"""Finding a network's weights in a file as training scripts save it, without running anything that it carries."""

import pickletools
import re
import zipfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from flashover.errors import InputError, require
from flashover.networks.checkpoints import PickledObjectsError, load_weights, read_tensors
from flashover.networks.training_sets import note_training_sets, stored_training_sets

Weights = dict[str, Any]

_USUAL_ENTRIES = ("state_dict", "model_state_dict", "model", "net")


def load_weights_file(network: nn.Module, source: str | Path, *, normalisation_given: bool = False) -> None:
    """From safetensors or a state dict, which may be inside a training checkpoint and carry a wrapper's prefix.

    Where several sets of weights fit, `PATH#ENTRY` says which.
    """
    path, entry = str(source), None
    if "#" in path and not Path(path).exists():
        path, _, entry = path.rpartition("#")
    content, refusal = _read(path)
    found = _best_fits(content, network.state_dict(), entry)
    if not found:
        if refusal is not None:
            raise refusal
        require(entry is None, f"{path} has no entry {entry} that holds weights of {type(network).__name__}.")
        weights = next((d for _, d in _dicts(content) if any(isinstance(v, Tensor) for v in d.values())), None)
        require(weights, f"{path} holds no state dict.")
        found = {"": (weights or {}, {})}
    (name, (weights, others)), *rivals = found.items()
    require(
        all(_same(weights, rival) for _, (rival, _) in rivals),
        f"{path} holds several sets of weights that fit: {', '.join(found)}. Name one, as in {path}#{name}",
    )
    statistics = [name for name, value in others.items() if _is_channel_statistic(name, value)]
    require(
        normalisation_given or len(statistics) < 2,
        f"{path} holds {' and '.join(statistics[:2])} outside the network, which would then get inputs that are not "
        "normalised. Give them as `mean` and `std`, or [0] and [1] if they are something else.",
    )
    load_weights(network, weights, path)
    note_training_sets(network, stored_training_sets(content))


def _is_channel_statistic(name: str, value: Any) -> bool:
    named = re.search(r"(?<!running)(^|[._])(mean|mu|std|sigma)s?$", name, re.IGNORECASE)
    return bool(named) and isinstance(value, Tensor) and value.numel() in (1, 3)


def _best_fits(content: Any, wanted: dict[str, Any], entry: str | None) -> dict[str, tuple[Weights, Weights]]:
    """The places that hold the most of the wanted weights: each one's weights, and the entries that lie beside them."""
    scores, places = Counter[tuple[tuple[str, ...], str]](), dict(_dicts(content))
    for place, stored in places.items():
        for key, value in stored.items():
            parts = str(key).split(".")
            for cut in range(len(parts)):
                if (name := ".".join(parts[cut:])) in wanted and not isinstance(value, Counter):
                    fits = getattr(value, "shape", None) == _shape(wanted[name])
                    scores[place, "".join(f"{part}." for part in parts[:cut])] += 1 + fits
    names = {(place, prefix): ".".join((*place, prefix)).strip(".") for place, prefix in scores}
    named = [key for key, name in names.items() if entry is None or f".{entry}." in f".{name}."]
    most = max((scores[key] for key in named), default=0)
    best = [key for key in named if scores[key] == most]
    usual = [(place, prefix) for place, prefix in best if set(place) <= set(_USUAL_ENTRIES)]
    return {names[place, prefix]: _parted(places[place], prefix) for place, prefix in usual or best}


def _shape(value: Any) -> torch.Size | None:
    return value.shape if isinstance(value, Tensor) and not nn.parameter.is_lazy(value) else None


def _parted(stored: dict[str, Any], prefix: str) -> tuple[Weights, Weights]:
    if not prefix:
        return stored, {}
    inside = {key.removeprefix(prefix): value for key, value in stored.items() if str(key).startswith(prefix)}
    return inside, {str(key): value for key, value in stored.items() if not str(key).startswith(prefix)}


def _dicts(content: Any) -> Iterator[tuple[tuple[str, ...], dict[str, Any]]]:
    """Each dict in `content` once, outermost first, with the keys that lead to it."""
    waiting: list[tuple[tuple[str, ...], Any]] = [((), content)]
    seen = set()
    for place, value in waiting:
        if isinstance(value, dict) and id(value) not in seen:
            seen.add(id(value))
            yield place, value
            waiting.extend(((*place, str(key)), item) for key, item in value.items() if isinstance(item, dict))


def _same(a: dict[str, Any], b: dict[str, Any]) -> bool:
    return a.keys() == b.keys() and all(not isinstance(a[k], Tensor) or torch.equal(a[k], b[k]) for k in a)


def _read(path: str) -> tuple[Any, PickledObjectsError | None]:
    """The file's content with inert stand-ins for its pickled objects; and if it has any, the error for that."""
    if Path(path).suffix.lower() == ".safetensors" and Path(path).is_file():
        try:
            return load_file(path), None
        except SafetensorError as error:
            raise InputError(f"{path} is cut off or damaged: {error}") from error
    try:
        return read_tensors(path), None
    except PickledObjectsError as refusal:
        try:
            stand_ins = [(_Array if name.startswith("numpy.") else _Object, name) for name in _pickled_names(path)]
            with torch.serialization.safe_globals(stand_ins):  # type: ignore[arg-type]
                return read_tensors(path), refusal
        except (ValueError, zipfile.BadZipFile):
            raise refusal from None


class _Object:
    """Stands in for any class or function. A Counter is what PyTorch's loader lets take both items and attributes."""

    def __new__(cls, *arguments: object) -> Any:
        return Counter()


class _Array:
    """Stands in for NumPy's, whose state is a long tuple."""

    def __init__(self, *arguments: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...


def _pickled_names(path: str) -> set[str]:
    """The classes and functions that a file names, read as text."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            pickles = [archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl")]
        operations = [operation for content in pickles for operation in pickletools.genops(content)]
    else:  # before PyTorch 1.6: three headers, then the content
        with open(path, "rb") as file:
            operations = [operation for _ in range(4) for operation in pickletools.genops(file)]
    names = {str(argument).replace(" ", ".") for code, argument, _ in operations if code.name == "GLOBAL"}
    # Pickles of this protocol keep Python 2's names, which the loader translates.
    renamed = {"__builtin__.long": "builtins.int", "__builtin__.unicode": "builtins.str"}
    return {renamed.get(n, n.replace("__builtin__.", "builtins.").replace("copy_reg.", "copyreg.")) for n in names}
