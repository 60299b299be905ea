"""Straight-through estimators that are found by likeness: a tensor with no gradient borrows that of its source."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

# Compression, filters and few bits leave far more than this, and unrelated tensors far less.
_LEAST_CORRELATION = 0.6


def straight_through(values: Tensor, smooth: Tensor) -> Tensor:
    """`values`, with the gradient of `smooth`."""
    return values.detach() + (smooth - smooth.detach()).to(values.dtype)


def bridged(values: Tensor, sources: Iterable[Tensor]) -> Tensor | None:
    """`values` with the gradient of the source most like them, if any is. It may have been rescaled or resized."""
    fitted = [found for source in sources if (found := _shaped_like(values, source)) is not None]
    likeness = [float(_correlation(values.detach(), source.detach()).mean()) for source in fitted]
    if not likeness or max(map(abs, likeness)) < _LEAST_CORRELATION:
        return None
    best = max(range(len(fitted)), key=lambda n: abs(likeness[n]))
    ours, theirs = (_planes(t.detach()).std(-1, correction=0) for t in (values, fitted[best]))
    gain = torch.where(theirs > 0, ours / theirs, ours.mean() / theirs.mean()) * (1 if likeness[best] > 0 else -1)
    return straight_through(values, fitted[best] * gain.view(*gain.shape, *[1] * (values.ndim - gain.ndim)))


def _shaped_like(values: Tensor, source: Tensor) -> Tensor | None:
    if source.numel() == values.numel():
        return source.reshape(values.shape)
    if source.ndim == values.ndim == 4 and source.shape[1] == values.shape[1] <= 4 and min(values.shape[2:]) > 4:
        return F.interpolate(source, values.shape[2:], mode="bilinear")
    return None


def _planes(values: Tensor) -> Tensor:
    """An image's channels, each of which may have a scale of its own; or else whole samples."""
    return values.float().flatten(2 if values.ndim == 4 and values.shape[1] <= 4 else 1)


def _correlation(a: Tensor, b: Tensor) -> Tensor:
    a, b = (planes - planes.mean(-1, keepdim=True) for planes in map(_planes, (a, b)))
    return F.cosine_similarity(a, b, dim=-1, eps=1e-20).nan_to_num(0)
