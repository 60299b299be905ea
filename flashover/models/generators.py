"""The random number generators that a model may draw from."""

import random
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch


class Source(NamedTuple):
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]
    seed: Callable[[int], object]


def global_sources(device: torch.device) -> list[Source]:
    """PyTorch's on the host and on the device, NumPy's, and Python's."""
    sources = [
        as_source(torch.default_generator),
        Source(np.random.get_state, np.random.set_state, lambda seed: np.random.seed(seed % 2**32)),
        Source(random.getstate, random.setstate, random.seed),
    ]
    if device.type == "cuda":
        sources.append(as_source(torch.cuda.default_generators[device.index]))
    elif device.type != "cpu":
        module = torch.get_device_module(device)
        sources.append(Source(module.get_rng_state, module.set_rng_state, module.manual_seed))
    return [source for source in sources if source is not None]


def as_source(thing: object) -> Source | None:
    """None for what is no generator."""
    if isinstance(thing, torch.Generator):
        return Source(thing.get_state, thing.set_state, thing.manual_seed)
    if type(thing) is random.Random:
        return Source(thing.getstate, thing.setstate, thing.seed)
    if isinstance(thing, np.random.RandomState):
        return Source(thing.get_state, thing.set_state, lambda seed: thing.seed(seed % 2**32))
    if isinstance(thing, np.random.Generator):
        bits = thing.bit_generator

        def set_state(state: Any) -> None:
            bits.state = state

        return Source(lambda: bits.state, set_state, lambda seed: set_state(type(bits)(seed % 2**64).state))
    return None


class Generators:
    """Seeds each generator that it is given, puts it back when `undo` closes, and tells whether any was drawn from."""

    def __init__(self, seed: int, undo: ExitStack) -> None:
        self._seed, self._undo = seed, undo
        self._sources: list[Source] = []

    def take(self, source: Source | None) -> None:
        if source is not None:
            self._undo.callback(source.set_state, source.get_state())
            source.seed(self._seed + len(self._sources))
            self._sources.append(source)

    def reseed(self) -> None:
        for number, source in enumerate(self._sources):
            source.seed(self._seed + number)

    def states(self) -> list[Any]:
        return [_comparable(source.get_state()) for source in self._sources]


def _comparable(state: Any) -> Any:
    if isinstance(state, dict):
        return [_comparable(part) for part in state.values()]
    if isinstance(state, torch.Tensor | np.ndarray):
        return np.asarray(state).tobytes()
    # Python's own state is a short tuple that holds a long one of numbers.
    return [_comparable(part) for part in state] if isinstance(state, tuple) and len(state) < 10 else state
