"""Finding the inputs and labels in a batch."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from flashover.errors import InputError

_INPUT_KEYS = ("pixel_values", "image", "images", "img", "inputs", "input", "x")
_LABEL_KEYS = ("labels", "label", "target", "targets", "y")


def inputs_and_labels(batch: Any) -> tuple[Tensor, Tensor | None]:
    """From a tensor, an (inputs, labels, ...) sequence, or a dict with the usual keys."""
    if isinstance(batch, Tensor):
        return batch, None
    if isinstance(batch, Mapping):
        inputs, labels = (next((batch[k] for k in keys if k in batch), None) for keys in (_INPUT_KEYS, _LABEL_KEYS))
        unread = [key for key in batch if key not in _INPUT_KEYS]
        if inputs is None or (labels is None and unread):
            raise InputError(
                f"The batch has the keys {', '.join(map(str, batch))}. Name the inputs one of "
                f"{', '.join(_INPUT_KEYS)}, and the labels one of {', '.join(_LABEL_KEYS)}."
            )
        return inputs, labels
    if isinstance(batch, list | tuple) and batch and isinstance(batch[0], Tensor):
        return batch[0], batch[1] if len(batch) > 1 else None
    raise InputError(f"A batch must be a tensor, (inputs, labels) or a dict of them, not this {type(batch).__name__}.")
