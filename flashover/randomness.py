"""Random numbers that depend on the seed and the sample alone: not on the batch, the device or global state.

Each row carries a 64-bit key, and its numbers are SplitMix64 hashes of that key and a counter.
"""

import math

import torch
from torch import Tensor

_GOLDEN = 0x9E3779B97F4A7C15 - 2**64


def _shifted(bits: Tensor, by: int) -> Tensor:
    return (bits >> by) & (2 ** (64 - by) - 1)


def derive(key: Tensor, counter: Tensor | int) -> Tensor:
    """An independent key for each value of `counter`."""
    bits = key + (torch.zeros_like(key) + counter + 1) * _GOLDEN
    bits = (bits ^ _shifted(bits, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    bits = (bits ^ _shifted(bits, 27)) * (0x94D049BB133111EB - 2**64)
    return bits ^ _shifted(bits, 31)


def sample_keys(seed: int, indices: Tensor) -> Tensor:
    """A column of keys, one for each sample index."""
    column = indices.long().view(-1, 1)
    return derive(derive(torch.zeros_like(column), seed), column)


def uniform(key: Tensor, count: int) -> Tensor:
    """`count` numbers in (0, 1) for each row of the column `key`."""
    bits = derive(key, torch.arange(count, device=key.device))
    return (_shifted(bits, 41) + 0.5) / 2**23


def normal(key: Tensor, count: int) -> Tensor:
    return math.sqrt(2) * torch.erfinv(2 * uniform(key, count) - 1)
