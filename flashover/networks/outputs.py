"""Getting a network's outputs, and finding a classifier's logits among them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flashover.errors import InputError, require
from flashover.networks.lineage import LastSquash, Lineage

Model = Callable[..., Any]
Reader = Callable[[Model, Tensor], Tensor]
"""Calls a model on inputs, and returns its scores."""


def logits_in(output: Any, samples: int) -> Tensor:
    """The (samples, classes) tensor in an output that leaves no doubt which it is."""
    found = _candidates(output, samples)
    return _as_rows(found[_last_computed(found, Lineage())], samples)


def are_probabilities(scores: Tensor) -> bool:
    slack = max(1e-3, 2 * torch.finfo(scores.dtype).eps)
    return bool((scores >= 0).all() and ((scores.sum(1) - 1).abs() < slack).all())


@dataclass(frozen=True)
class OutputForm:
    """Where in its output a classifier has its scores, whether they are probabilities, and how fine their type is."""

    key: int | str
    probabilities: bool
    precision: float


class LogitReader:
    """Gives a classifier's logits, for two classes or more. It learns the form of the output in its first call.

    Args:
        strict: Refuses independent sigmoids, which are no classifier's scores. Otherwise they pass as they are.
    """

    def __init__(self, strict: bool = True) -> None:
        self.strict = strict
        self.form: OutputForm | None = None

    def __call__(self, model: Model, inputs: Tensor) -> Tensor:
        if self.form is not None and not self.form.probabilities:
            scores = self._scores(_candidates(model(inputs), len(inputs)), inputs)
            return _two_or_more(scores, inputs)
        with Lineage() if self.form is None else LastSquash() as seen:
            output = model(inputs)
        found = _candidates(output, len(inputs))
        if isinstance(seen, Lineage):
            self.form = _form(found, seen, len(inputs), self.strict)
        scores = self._scores(found, inputs)
        if self.form is not None and self.form.probabilities:
            # Unlike a logarithm, what went into the squash still has a gradient where a probability has underflowed.
            source, tiny = seen.source(scores), torch.finfo(torch.float32).tiny
            if source is None and scores.shape[1] == 1:
                scores = torch.cat([1 - scores, scores], 1)
            scores = _wide(scores).clamp_min(tiny).log() if source is None else source
        return _two_or_more(scores, inputs)

    def _scores(self, found: dict[int | str, Any], inputs: Tensor) -> Tensor:
        assert self.form is not None
        key = self.form.key if self.form.key in found else _last_computed(found, Lineage())
        return _as_rows(found[key], len(inputs))


def _candidates(output: Any, samples: int) -> dict[int | str, Any]:
    """The parts of an output that could be a classifier's scores."""
    if not isinstance(output, Tensor):
        output = output.get("logits", output) if isinstance(output, Mapping) else getattr(output, "logits", output)
    if isinstance(output, Tensor | np.ndarray):
        return {0: output}
    listed = enumerate(output if isinstance(output, tuple | list) else ())
    parts = output.items() if isinstance(output, Mapping) else listed
    arrays = {key: part for key, part in parts if isinstance(part, Tensor | np.ndarray)}
    require(
        arrays,
        f"The model returned a {type(output).__name__}. It must return logits: "
        "a tensor or array, a tuple or dict that holds one, or an object with `logits`.",
    )
    rows = {k: a for k, a in arrays.items() if a.ndim in (1, 2) and len(a) == samples and "float" in str(a.dtype)}
    return rows or dict([next(iter(arrays.items()))])


def _last_computed(found: dict[int | str, Any], seen: Lineage) -> int | str:
    """Features come before the logits. Of several heads of one shape, the first is the main one."""
    layers = {key: seen.layers(part) for key, part in found.items()}
    last = [key for key, own in layers.items() if not any(own | other == other != own for other in layers.values())]
    last = [key for key in last if found[key].ndim == 2] or last
    shapes = {key: tuple(found[key].shape) for key in last}
    require(
        len(set(shapes.values())) == 1,
        f"The model's outputs {', '.join(f'{key!r} {shape}' for key, shape in shapes.items())} could each be its "
        f"logits. Name the right one: return a dict with the key `logits`, or pass `lambda x: model(x)[{last[0]!r}]`.",
    )
    return last[0]


def _as_rows(scores: Any, samples: int) -> Tensor:
    scores = scores if isinstance(scores, Tensor) else torch.from_numpy(scores)
    if scores.ndim < 2 and (samples == 1 or scores.numel() == samples):  # a model that ends in squeeze()
        scores = scores.reshape(samples, -1)
    if scores.ndim != 2 or len(scores) != samples:
        raise InputError(
            f"The model returned shape {tuple(scores.shape)} for {samples} samples, and not a classifier's (samples, "
            "classes). Give the attack a `goal` that reads it, such as `Segmentation()` for a map of pixels."
        )
    if not scores.is_floating_point():
        raise InputError(f"The model returned {scores.dtype} values, not logits.")
    return scores


def _form(found: dict[int | str, Any], seen: Lineage, samples: int, strict: bool) -> OutputForm:
    key = _last_computed(found, seen)
    scores = _as_rows(found[key], samples)
    if scores.shape[1] == 1:
        probabilities = not seen.ends_in_layer and bool(((scores >= 0) & (scores <= 1)).all())
    else:
        probabilities = are_probabilities(scores)
        require(
            probabilities or not strict or seen.source(scores) is None,
            "The model returns independent sigmoids. If each is a label of its own, give the attack "
            "`goal=MultiLabel()`. If only the largest counts, attack the logits that go into the sigmoid.",
        )
    return OutputForm(key, probabilities, torch.finfo(scores.dtype).eps)


def _wide(scores: Tensor) -> Tensor:
    return scores if scores.dtype == torch.float64 else scores.float()


def _two_or_more(logits: Tensor, inputs: Tensor) -> Tensor:
    logits = logits.to(inputs.device, torch.promote_types(inputs.dtype, torch.float32))
    return torch.cat([-logits / 2, logits / 2], 1) if logits.shape[1] == 1 else logits


def in_parts(network: Callable[..., Tensor], *batch: Tensor) -> Tensor:
    """A network's outputs for a batch, from parts that fit a CPU's cache or a GPU's memory."""
    size = 64 if batch[0].is_cpu else 1024
    return torch.cat([network(*part) for part in zip(*(tensor.split(size) for tensor in batch), strict=True)])
