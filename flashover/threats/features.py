"""Settings that have a value for each feature."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from flashover.errors import InputError, require

if TYPE_CHECKING:
    PerFeature = Any
else:  # as the command line reads it; Python may also give a tensor or an array
    PerFeature = float | list[float] | list[list[float]] | list[list[list[float]]]


def frozen(values: Any, what: str) -> Any:
    """A float, or nested tuples of them, which settings can hold, hash and compare."""
    try:
        listed = torch.as_tensor(values, dtype=torch.float64, device="cpu").tolist()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{what} must be a number, or an array of one for each feature: {error}") from error

    def as_tuples(part: Any) -> Any:
        return tuple(map(as_tuples, part)) if isinstance(part, list) else part

    return as_tuples(listed)


def for_each_feature(values: Any, inputs: Tensor, what: str) -> Tensor:
    """Broadcast over one input and flattened; on the inputs' device, and in their type."""
    given, shape = torch.as_tensor(values, dtype=inputs.dtype).to(inputs.device), inputs.shape[1:]
    require(
        broadcasts(given.shape, shape),
        f"{what} has shape {tuple(given.shape)}, which does not broadcast to one input's {tuple(shape)}.",
    )
    return given.expand(shape).flatten()


def broadcasts(given: torch.Size, shape: torch.Size) -> bool:
    return len(given) <= len(shape) and all(n in (1, m) for n, m in zip(given[::-1], shape[::-1], strict=False))


def columns(indices: tuple[int, ...], inputs: Tensor, what: str) -> Tensor:
    """A flat mask of the features at these places along the inputs' last axis."""
    count = inputs.shape[-1]
    require(all(-count <= n < count for n in indices), f"{what} is {list(indices)}, but there are {count} columns.")
    chosen = {n % count for n in indices}
    return for_each_feature([n in chosen for n in range(count)], inputs, what) > 0
