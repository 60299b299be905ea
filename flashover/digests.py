"""Short fingerprints that tie stored results to the weights, inputs and settings that made them."""

import hashlib
import itertools
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn


def digest(*parts: object) -> str:
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            hasher.update(_heading(part.dtype, part.shape))
            hasher.update(_as_bytes(part).data)
        else:
            hasher.update(repr(part).encode())
    return hasher.hexdigest()[:16]


def row_digests(rows: Tensor, labels: Sequence[object] | None = None) -> list[str]:
    """`digest(row)` or `digest(row, label)` for each row, several times sooner."""
    if not len(rows):
        return []
    heading, found = _heading(rows.dtype, rows.shape[1:]), []
    for number, content in enumerate(_as_bytes(rows).reshape(len(rows), -1)):
        hasher = hashlib.sha256(heading)
        hasher.update(content.data)
        hasher.update(b"" if labels is None else repr(labels[number]).encode())
        found.append(hasher.hexdigest()[:16])
    return found


def _heading(dtype: torch.dtype, shape: torch.Size) -> bytes:
    return repr((dtype, tuple(shape))).encode()


def _as_bytes(tensor: Tensor) -> NDArray[np.uint8]:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()


def network_digest(network: nn.Module) -> str:
    return digest(network, *itertools.chain(network.parameters(), network.buffers()))
