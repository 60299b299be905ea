"""Arithmetic on flat rows of shape (rows, features). Whatever is one number a row is a column."""

import torch
from torch import Tensor

TINY = 1e-30


def dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(1, keepdim=True)


def length(vectors: Tensor) -> Tensor:
    return torch.linalg.vector_norm(vectors, dim=1, keepdim=True)


def largest(vectors: Tensor) -> Tensor:
    return vectors.abs().amax(1, keepdim=True)


def direction(vectors: Tensor) -> Tensor:
    return vectors / length(vectors).clamp_min(TINY)


def capped(values: Tensor, limit: Tensor | float) -> Tensor:
    """Within ±`limit`. On a CPU, clamp() with tensor limits is several times slower."""
    return values.minimum(limit).maximum(-limit) if isinstance(limit, Tensor) else values.clamp(-limit, limit)


def soft_threshold(values: Tensor, threshold: Tensor) -> Tensor:
    """Moves each value toward zero by `threshold`, which is how the L1 norm shrinks."""
    return values - capped(values, threshold)
