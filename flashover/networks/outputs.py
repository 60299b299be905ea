"""Getting a network's outputs, and finding a classifier's logits among them."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from flashover.errors import InputError


def logits_in(output: Any, samples: int) -> Tensor:
    """The (samples, classes) tensor that is `output`, its `logits`, or its first item."""
    if isinstance(output, Mapping):
        output = output.get("logits", output)
    output = getattr(output, "logits", output)
    if isinstance(output, tuple | list) and output:
        output = output[0]
    if not isinstance(output, Tensor):
        raise InputError(
            f"The model returned a {type(output).__name__}. It must return logits: "
            "a tensor, a tuple that starts with one, or an object with `logits`."
        )
    if output.ndim == 1 and samples == 1:
        output = output[None]  # a model that ends in squeeze()
    if output.ndim != 2 or len(output) != samples or output.shape[1] < 2:
        raise InputError(
            f"The model returned shape {tuple(output.shape)} for {samples} samples. "
            "It must return (samples, classes), with two classes or more."
        )
    return output


def in_parts(network: Callable[..., Tensor], *batch: Tensor) -> Tensor:
    """A network's outputs for a batch, from parts that fit a CPU's cache or a GPU's memory."""
    size = 64 if batch[0].is_cpu else 1024
    return torch.cat([network(*part) for part in zip(*(tensor.split(size) for tensor in batch), strict=True)])
