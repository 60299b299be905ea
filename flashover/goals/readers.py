"""Reading outputs that are not a classifier's logits."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from flashover.errors import InputError, require
from flashover.networks.lineage import LastSquash, Lineage
from flashover.networks.outputs import LogitReader, Model, OutputForm, are_probabilities


def tensor_in(output: Any, names: tuple[str, ...], inputs: Tensor) -> Tensor:
    """The output itself, its first part with one of these names, or the first of a tuple."""
    if isinstance(output, tuple | list) and output and not hasattr(output, "_fields"):
        output = output[0]
    if not isinstance(output, Tensor | np.ndarray):
        parts = (output.get(name) if isinstance(output, Mapping) else getattr(output, name, None) for name in names)
        output, kind = next((part for part in parts if part is not None), None), type(output).__name__
        require(output is not None, f"The model returned a {kind}; expected a tensor, or one of {', '.join(names)}.")
    found = output if isinstance(output, Tensor) else torch.from_numpy(output)
    found = found[None] if len(inputs) == 1 and found.shape[:1] != (1,) else found  # after squeeze()
    require(found.is_floating_point(), f"The model returned {found.dtype} values; this goal needs its scores.")
    require(
        found.shape[:1] == inputs.shape[:1], f"The model returned shape {tuple(found.shape)} for {len(inputs)} inputs."
    )
    return found


def _like(scores: Tensor, inputs: Tensor) -> Tensor:
    return scores.to(inputs.device, torch.promote_types(inputs.dtype, torch.float32))


class _UnsquashingReader:
    """Gives logits, whether or not the model ends in a sigmoid or a softmax. It learns which in its first call."""

    names: tuple[str, ...] = ("logits", "out")

    def __init__(self) -> None:
        self.form: OutputForm | None = None

    def _logits(self, model: Model, inputs: Tensor, exclusive: bool) -> Tensor:
        watch = Lineage() if self.form is None else LastSquash() if self.form.probabilities else None
        with watch or nullcontext():
            output = model(inputs)
        scores = tensor_in(output, self.names, inputs)
        exclusive = exclusive and scores.ndim == 4 and scores.shape[1] > 1
        if isinstance(watch, Lineage):
            shares = are_probabilities(scores) if exclusive else bool(((scores >= 0) & (scores <= 1)).all())
            self.form = OutputForm(0, shares and not watch.ends_in_layer, torch.finfo(scores.dtype).eps)
        if watch is None or not (self.form and self.form.probabilities):
            return _like(scores, inputs)
        if (source := watch.source(scores)) is not None:
            return _like(source, inputs)
        scores, tiny = _like(scores, inputs), torch.finfo(torch.float32).tiny
        return scores.clamp_min(tiny).log() - (0 if exclusive else (1 - scores).clamp_min(tiny).log())


class SigmoidReader(_UnsquashingReader):
    """Gives a logit for each of several independent labels."""

    def __call__(self, model: Model, inputs: Tensor) -> Tensor:
        return self._logits(model, inputs, exclusive=False).reshape(len(inputs), -1)


class MapReader(_UnsquashingReader):
    """Gives logits of shape (samples, classes, height, width), at the size of the inputs."""

    def __call__(self, model: Model, inputs: Tensor) -> Tensor:
        logits = self._logits(model, inputs, exclusive=True)
        require(
            logits.ndim in (3, 4) and inputs.ndim >= 3,
            f"Segmentation needs images, and logits (samples, classes, height, width), not {tuple(logits.shape)}.",
        )
        logits = logits[:, None] if logits.ndim == 3 else logits
        if logits.shape[2:] != inputs.shape[-2:]:
            logits = F.interpolate(logits, inputs.shape[-2:], mode="bilinear")
        return torch.cat([-logits / 2, logits / 2], 1) if logits.shape[1] == 1 else logits


class EmbeddingReader:
    """Gives embeddings of length one."""

    def __init__(self) -> None:
        self.form: OutputForm | None = None

    def __call__(self, model: Model, inputs: Tensor) -> Tensor:
        found = tensor_in(model(inputs), ("image_embeds", "embeddings", "embedding", "pooler_output"), inputs)
        require(
            found[0].numel() == max(found.shape[1:], default=0) > 1,
            f"The model returned shape {tuple(found.shape)}; Embedding needs one vector a sample. Pool it first.",
        )
        self.form = self.form or OutputForm(0, False, torch.finfo(found.dtype).eps)
        return F.normalize(_like(found, inputs).flatten(1), eps=1e-30)


class _Named(Exception):
    """Carries the classes out of a reading that expected logits."""


class ClassOrLogitReader(LogitReader):
    """Gives logits, which have two columns or more; or, for a model that only names classes, one column of those."""

    def __init__(self) -> None:
        super().__init__()
        self._only_classes = False

    def __call__(self, model: Model, inputs: Tensor) -> Tensor:
        if self._only_classes:
            return _as_column(model(inputs), inputs)
        if self.form is not None:
            return super().__call__(model, inputs)

        def unless_classes(x: Tensor) -> Any:
            if _are_classes(output := model(x)):
                raise _Named(output)
            return output

        try:
            return super().__call__(unless_classes, inputs)
        except _Named as named:
            self._only_classes = True
            return _as_column(named.args[0], inputs)


def _are_classes(output: Any) -> bool:
    if isinstance(output, list | tuple):
        return bool(output) and all(getattr(each, "ndim", 0) == 0 and _are_classes(each) for each in output)
    if isinstance(output, Tensor | np.ndarray | np.generic):
        return output.ndim <= 2 and output.shape[1:] in ((), (1,)) and "float" not in str(output.dtype)
    return isinstance(output, int | str)


def _as_column(output: Any, inputs: Tensor) -> Tensor:
    try:
        classes = _like(torch.as_tensor(output), inputs).reshape(len(inputs), 1)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"The model must name one class index for each of {len(inputs)} inputs: {error}") from error
    return classes
