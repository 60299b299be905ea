"""Geometry of the norms, on flat perturbations of shape (rows, features). Sizes are columns."""

import math
from typing import Literal

import torch
from torch import Tensor

from flashover import randomness

Norm = Literal["linf", "l2", "l1"]
BudgetNorm = Literal["linf", "l2"]
TINY = 1e-30


def size(delta: Tensor, norm: Norm) -> Tensor:
    if norm == "l2":
        return torch.linalg.vector_norm(delta, dim=1, keepdim=True)
    return delta.abs().amax(1, keepdim=True) if norm == "linf" else delta.abs().sum(1, keepdim=True)


def dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(1, keepdim=True)


def unit(delta: Tensor, norm: Norm) -> Tensor:
    return delta / size(delta, norm).clamp_min(TINY)


def steepest(gradient: Tensor, norm: Norm) -> Tensor:
    """The L2 or L∞ unit step that gains most along `gradient`."""
    return gradient.sign() if norm == "linf" else unit(gradient, "l2")


def project(delta: Tensor, radius: Tensor | float, norm: Norm) -> Tensor:
    """The nearest point of the L2 or L∞ ball."""
    if norm == "linf":
        # On a CPU, clamp() with tensor limits is several times slower than these two.
        return delta.minimum(radius).maximum(-radius) if isinstance(radius, Tensor) else delta.clamp(-radius, radius)
    return delta * (radius / size(delta, norm).clamp_min(TINY)).clamp_max(1)


def soft_threshold(delta: Tensor, threshold: Tensor) -> Tensor:
    """Moves each value toward zero by `threshold`, which is how the L1 norm shrinks."""
    return delta - project(delta, threshold, "linf")


def random_in_ball(key: Tensor, features: int, norm: Norm) -> Tensor:
    """A uniform draw from the L2 or L∞ unit ball for each row."""
    if norm == "linf":
        return 2 * randomness.uniform(key, features) - 1
    radius = randomness.uniform(randomness.derive(key, -2), 1) ** (1 / features)
    return radius * unit(randomness.normal(key, features), norm)


def with_rounding(eps: float, bounds: tuple[float, float]) -> float:
    """The largest measured distance that counts as `eps`: float32 cannot hold `x + eps` exactly."""
    return eps * (1 + 2e-6) + math.ldexp(max(map(abs, bounds)), -23)
