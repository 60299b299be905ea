"""Refusing data that would make an attack's result meaningless."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from flashover.errors import InputError, require


def check_inputs(inputs: Tensor, bounds: tuple[Any, Any]) -> None:
    require(isinstance(inputs, Tensor), f"Inputs must be a tensor, not a {type(inputs).__name__}.")
    require(
        inputs.ndim >= 1 and inputs.numel(), f"There is nothing to attack in inputs of shape {tuple(inputs.shape)}."
    )
    require(inputs.is_floating_point(), f"Inputs are {inputs.dtype}. Convert them to float, as in `inputs / 255`.")
    require(
        inputs.dtype in (torch.float32, torch.float64),
        f"Inputs are {inputs.dtype}, which is too coarse to hold a perturbation. Use float32; mixed precision is fine.",
    )
    if not all(isinstance(bound, int | float) for bound in bounds):
        _check_each_range(inputs, *(inputs.new_tensor(bound) for bound in bounds))
        return
    extremes = torch.stack(inputs.detach().aminmax())
    if not torch.equal(extremes.clamp(*bounds), extremes):
        check_finite(inputs)
        raise InputError(
            f"Inputs range from {inputs.min():.4g} to {inputs.max():.4g}, outside the bounds {bounds}. If the loader "
            "has normalised them, give its `mean` and `std` to the AttackCallback, or pass pixels to "
            "`Normalised(model, mean, std)`, so that eps is in pixel units. Wider bounds would shrink the budget, and "
            "suit only data that were never in [0, 1]."
        )


def _check_each_range(inputs: Tensor, low: Tensor, high: Tensor) -> None:
    check_finite(inputs)
    try:
        outside = (inputs < low.expand(inputs.shape[1:])) | (inputs > high.expand(inputs.shape[1:]))
    except RuntimeError:
        shapes = f"{tuple(low.shape)} and {tuple(high.shape)}"
        raise InputError(f"The bounds' shapes {shapes} do not broadcast to {tuple(inputs.shape[1:])}.") from None
    if outside.any():
        sample, *feature = place = tuple(outside.nonzero()[0].tolist())
        raise InputError(
            f"Input {sample} of the batch has {inputs[place]:.6g} at {feature}, outside that feature's bounds."
        )


def check_finite(inputs: Tensor) -> None:
    if not inputs.sum().isfinite() and not inputs.isfinite().all():
        raise InputError(f"Input {_first(~inputs.isfinite())} of the batch holds NaN or infinity.")


@contextmanager
def fitting(inputs: Tensor) -> Iterator[None]:
    """Explains the failure of a network's first pass over `inputs`."""
    try:
        yield
    except (InputError, torch.OutOfMemoryError):
        raise
    except (RuntimeError, AssertionError, ValueError, TypeError) as error:
        shape = tuple(inputs.shape[1:])
        raise InputError(f"The network does not fit the data ({inputs.dtype}, shape {shape}): {error}") from error


def check_logits(logits: Tensor) -> None:
    broken = logits.isnan() | logits.isposinf()
    if broken.any():
        raise InputError(f"The model returns NaN or infinity for clean input {_first(broken)}.")


def checked_classes(classes: Tensor, logits: Tensor, what: str) -> Tensor:
    """`classes` as a column on the logits' device."""
    classes, (samples, count) = torch.as_tensor(classes, device=logits.device), logits.shape[:2]
    require(
        classes.shape in ((samples,), (samples, 1)),
        f"The {what} have shape {tuple(classes.shape)}; expected one class index for each of the {samples} inputs.",
    )
    require((classes == classes.long()).all(), f"The {what} must be whole class indices.")
    low, high = int(classes.min()), int(classes.max())
    require(
        low >= 0 and high < count,
        f"The {what} range from {low} to {high}, but the model has {count} outputs, for classes 0 to {count - 1}.",
    )
    return classes.long().view(-1, 1).clone()


def _first(flags: Tensor) -> int:
    return int(flags.nonzero()[0, 0])
