"""Short fingerprints that tie stored results to the weights, inputs and settings that made them."""

import hashlib
import itertools

import torch
from torch import Tensor, nn


def digest(*parts: object) -> str:
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            hasher.update(repr((part.dtype, tuple(part.shape))).encode())
            hasher.update(part.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
        else:
            hasher.update(repr(part).encode())
    return hasher.hexdigest()[:16]


def network_digest(network: nn.Module) -> str:
    return digest(network, *itertools.chain(network.parameters(), network.buffers()))
