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


def _words(key: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    """Each hash is cut into as many words as it holds."""
    hashes = derive(key, torch.arange(-(-count * dtype.itemsize // 8), device=key.device))
    return hashes.contiguous().view(dtype)[:, :count]


def uniform(key: Tensor, count: int) -> Tensor:
    """`count` numbers in (0, 1) for each row of the column `key`."""
    return ((_words(key, count, torch.int32) & (2**23 - 1)) + 0.5).div_(2**23)


def rough_uniform(key: Tensor, count: int) -> Tensor:
    """As `uniform` with only 256 values, and several times quicker: for noise that is drawn at every step."""
    return (_words(key, count, torch.uint8) + 0.5).div_(256)


def normal(key: Tensor, count: int) -> Tensor:
    return math.sqrt(2) * torch.erfinv(2 * uniform(key, count) - 1)
