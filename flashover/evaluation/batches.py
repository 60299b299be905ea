"""Finding the inputs, the labels and a model's further arguments in a batch of any layout."""

import copy
import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from inspect import Parameter
from typing import Any

from torch import Tensor

from flashover.errors import InputError, require

Key = str | int
"""A dict's key or a tuple's position; within nested ones, those of each level joined by dots, as in "0.image"."""

MASK_NAME = "attack_mask"
"""A batch's entry of this name is true where a sample may change. Plain "mask" is often a label, or for attention."""

_INPUT_NAMES = ("pixel_values", "image", "images", "img", "inputs", "input", "x")
_LABEL_NAMES = ("labels", "label", "target", "targets", "y")
_BOOKKEEPING = re.compile(r"(.*_)?(id|idx|index|indice|path|file|filename|key)e?s?", re.IGNORECASE)


@dataclass(frozen=True)
class Parts:
    """What a batch holds for a model.

    Attributes:
        fixed: The model's further arguments, by name.
        keyword: The argument that takes the inputs, if that is not the first.
        input_key: Where in the batch the inputs are.
        mask: Which values of each sample may change, if not all may.
    """

    inputs: Tensor
    labels: Tensor | None
    input_key: str = ""
    fixed: dict[str, Any] = field(default_factory=dict)
    keyword: str | None = None
    mask: Tensor | None = None


@dataclass(frozen=True)
class BatchKeys:
    """What the user has said of a batch's entries. The rest is told by what they are, and by the model's signature."""

    inputs: Key | None = None
    labels: Key | None = None
    fixed: Sequence[Key] | None = None
    mask: Key | None = None

    def parts(self, batch: Any, model: object = None) -> Parts:
        if isinstance(batch, Tensor):
            require(self.mask is None, f"The batch is one tensor, so it has no entry {self.mask} for the mask.")
            return Parts(batch, None)
        entries = dict(_entries(batch))
        require(
            any(isinstance(value, Tensor) for value in entries.values()),
            f"A batch must be a tensor, or a tuple or dict of tensors, and this {type(batch).__name__} holds none.",
        )
        for key in (self.inputs, self.labels, self.mask, *(self.fixed or ())):
            require(key is None or str(key) in entries, f"The batch has no entry {key}, only {', '.join(entries)}.")
        usual = next((key for key in entries if _name(key) == MASK_NAME), None)
        mask_key = usual if self.mask is None else str(self.mask)
        arguments, takes_any = _arguments(model)
        mask = None if mask_key is None else entries[mask_key]
        # The model may be given the mask too, as one that skips padding is.
        if mask_key and _name(mask_key) not in arguments and mask_key not in map(str, self.fixed or ()):
            del entries[mask_key]
        require(any(isinstance(value, Tensor) for value in entries.values()), "The batch holds nothing but a mask.")
        by_name = {_name(key): key for key in entries}
        claimed = {name: by_name[name] for name in arguments if name in by_name}
        inputs = _input_key(entries, arguments, claimed) if self.inputs is None else str(self.inputs)
        first = next(iter(arguments), None)
        taker = _name(inputs) if inputs in claimed.values() or (takes_any and not _name(inputs).isdecimal()) else first
        further = {name: argument for name, argument in arguments.items() if name != taker}
        labels = self._label_key(entries, inputs, further, claimed)
        spare = [key for key in entries if key not in (inputs, labels) and not _BOOKKEEPING.fullmatch(_name(key))]
        if takes_any and self.fixed is None:
            fixed = {_name(key): key for key in spare if not _name(key).isdecimal()}
        else:
            fixed = self._fixed_keys(further, claimed, spare, labels)
        values = {name: entries[key] for name, key in fixed.items()}
        keyword = None if taker == first else taker
        return Parts(entries[inputs], None if labels is None else entries[labels], inputs, values, keyword, mask)

    def _label_key(
        self, entries: dict[str, Any], inputs: str, further: dict[str, Parameter], claimed: dict[str, str]
    ) -> str | None:
        if self.labels is not None:
            return str(self.labels)
        others = [key for key in entries if key != inputs]
        if usual := [key for name in _LABEL_NAMES for key in others if _name(key) == name]:
            return usual[0]
        taken = {*claimed.values(), *map(str, self.fixed or ())}
        others = [key for key in others if key not in taken and not _BOOKKEEPING.fullmatch(_name(key))]
        if not others:
            return None
        # (inputs, labels), where the inputs may be several; or (inputs, labels, ...) for a model that takes no more.
        if "1" in others and (inputs.startswith("0.") or (inputs == "0" and (not further or len(others) == 1))):
            return "1"
        tensors = [key for key in others if isinstance(entries[key], Tensor)]
        whole = [key for key in tensors if not entries[key].is_floating_point()] or tensors
        require(len(whole) == 1, _ambiguity(entries, "are the labels", "label_key", whole or others))
        return whole[0]

    def _fixed_keys(
        self, further: dict[str, Parameter], claimed: dict[str, str], spare: list[str], labels: str | None
    ) -> dict[str, str]:
        needed = [name for name, argument in further.items() if argument.default is Parameter.empty]
        if self.fixed is not None:
            keys = list(map(str, self.fixed))
            require(len(needed) <= len(keys) <= len(further), f"`fixed_keys` must fill these: {', '.join(further)}.")
            in_order = not all(_name(key) in further for key in keys)
            return dict(zip(further if in_order else map(_name, keys), keys, strict=False))
        fixed = {name: key for name, key in claimed.items() if name in needed or (name in further and key != labels)}
        missing, spare = [n for n in needed if n not in fixed], [key for key in spare if key not in fixed.values()]
        unnamed = [key for key in spare if _name(key).isdecimal()]
        optional = [n for n, argument in further.items() if argument.default is None and n not in fixed]
        plain = len(missing) == len(spare) and (len(spare) == 1 or unnamed == spare)
        require(
            plain or not (missing or (optional and unnamed)),
            f"The model also takes {', '.join(missing or optional)}, and the batch has {', '.join(spare) or 'nothing'} "
            "beside its inputs and labels. List the entries that it is to be given, in order, as `fixed_keys`.",
        )
        return fixed | dict(zip(missing, spare, strict=False))


def inputs_and_labels(batch: Any) -> tuple[Tensor, Tensor | None]:
    """For a model that takes nothing else."""
    parts = BatchKeys().parts(batch)
    return parts.inputs, parts.labels


def with_entry(batch: Any, key: str, value: Tensor) -> Any:
    """A batch of the same type with one entry replaced. The given one is left as it is."""
    if not key:
        return value
    for place, part in _children(batch):
        if key == str(place) or key.startswith(f"{place}."):
            changed = dict(batch) if isinstance(batch, Mapping) else list(batch)
            changed = copy.copy(batch) if hasattr(batch, "__setitem__") else changed
            changed[place] = with_entry(part, key[len(str(place)) + 1 :], value)
            return getattr(batch, "_make", tuple)(changed) if isinstance(batch, tuple) else changed
    raise InputError(f"The batch has no entry {key}.")


def _children(batch: Any) -> list[tuple[Any, Any]]:
    if isinstance(batch, Mapping):
        return list(batch.items())
    nests = isinstance(batch, list | tuple) and any(isinstance(p, Tensor | Mapping | list | tuple) for p in batch)
    return list(enumerate(batch)) if nests else []


def _entries(batch: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for place, part in _children(batch):
        if _children(part):
            yield from _entries(part, f"{prefix}{place}.")
        else:
            yield f"{prefix}{place}", part


def _name(key: str) -> str:
    return key.rpartition(".")[2]


def _arguments(model: object) -> tuple[dict[str, Parameter], bool]:
    """The model's named arguments, and whether it takes keywords alone, of any name."""
    with suppress(TypeError, ValueError):  # no model, or a built-in or scripted one
        found = inspect.signature(getattr(model, "forward", model)).parameters  # type: ignore[arg-type]
        named = {name: p for name, p in found.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        return named, [p.kind for p in found.values()] == [Parameter.VAR_KEYWORD]
    return {}, False


def _input_key(entries: dict[str, Any], arguments: dict[str, Parameter], claimed: dict[str, str]) -> str:
    tensors = [key for key, value in entries.items() if isinstance(value, Tensor)]
    if _name(tensors[0]) == "0":
        return tensors[0]
    first_is_named = next(iter(arguments), None) in claimed
    fitting = [key for key in tensors if (key in claimed.values()) == first_is_named] or tensors
    if usual := [key for name in _INPUT_NAMES for key in fitting if _name(key) == name]:
        return usual[0]
    fitting = [key for key in fitting if _name(key) not in _LABEL_NAMES] or fitting
    fitting = [key for key in fitting if entries[key].is_floating_point()] or fitting
    richest = [key for key in fitting if entries[key].ndim == max(entries[other].ndim for other in fitting)]
    require(len(richest) == 1, _ambiguity(entries, "are the inputs to perturb", "input_key", richest))
    return richest[0]


def _ambiguity(entries: dict[str, Any], role: str, option: str, candidates: list[str]) -> str:
    example = candidates[0] if candidates[0].isdecimal() else repr(candidates[0])
    return f"The batch has the entries {', '.join(entries)}. Say which {role}, as in `{option}={example}`."
