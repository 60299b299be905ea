"""Replaying a whole search step as one CUDA graph, which spares the host thousands of kernel launches."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Generic, TypeVar

import torch

from flashover.engine.rows import Stepped

R = TypeVar("R", bound=Stepped)
log = logging.getLogger(__name__)

# A GPU's sums come in no fixed order, and the sign of a tiny gradient may follow them.
_SHARE_THAT_MAY_DIFFER = 0.05


class GraphedStep(Generic[R]):
    """Takes steps through a graph for the current number of rows, or eagerly for good once a capture has failed.

    With a new number of rows, the first step is eager, which plans cuDNN's kernels and settles the fields and their
    types. The second is captured, and its first replay checked. So no step is taken that the loop did not ask for.
    """

    def __init__(self, step: Callable[[R], None]) -> None:
        self._step, self._warm_for, self._failed = step, 0, False
        self._captured: tuple[torch.cuda.CUDAGraph, R] | None = None

    def __call__(self, rows: R) -> R:
        """The rows one step on. They are the graph's own, which its next replay writes into."""
        if len(rows) != self._warm_for:
            self._captured, self._warm_for = None, len(rows)
        elif self._captured is not None:
            graph, fixed = self._captured
            for name, value in vars(rows).items() if rows is not fixed else ():
                vars(fixed)[name].copy_(value)
            graph.replay()
            return fixed
        elif not self._failed:
            try:
                self._captured = self._capture(rows)
                return self._captured[1]
            except Exception as error:  # running out of memory too, since a graph needs more than an eager step
                log.debug("The step cannot be captured: %r", error)
                self._failed = True
            torch.cuda.empty_cache()
        self._step(rows)
        return rows

    def _capture(self, rows: R) -> tuple[torch.cuda.CUDAGraph, R]:
        expected, fixed = rows[:], rows[torch.arange(len(rows), device=rows.clean.device)]
        graph, stream = torch.cuda.CUDAGraph(), _capture_stream(rows.clean.device)
        stream.wait_stream(torch.cuda.current_stream())
        try:
            # This also puts the stream back, which torch.cuda.graph does not after a spoilt capture.
            with torch.cuda.stream(stream):
                with _refusing_to_wait():
                    self._step(expected)
                # It empties the cache first, which frees the pools of earlier graphs.
                with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                    _step_in_place(self._step, fixed)
        finally:
            torch.cuda.current_stream().wait_stream(stream)
        graph.replay()
        _check_replay(fixed, expected)
        return graph, fixed


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all captures, since the allocator and cuBLAS keep memory for each stream."""
    return torch.cuda.Stream(device)


def _step_in_place(step: Callable[[R], None], fixed: R) -> None:
    """Takes a step and writes the outcome into the tensors of `fixed`, whose addresses a graph remembers."""
    step(stepped := fixed[:])
    # A new value may be another field's old tensor, so read them all before writing any.
    changed = {name: value.clone() for name, value in vars(stepped).items() if value is not vars(fixed)[name]}
    for name, value in changed.items():
        vars(fixed)[name].copy_(value)


def _check_replay(replayed: Stepped, expected: Stepped) -> None:
    for name, value in vars(expected).items():
        close = torch.isclose(vars(replayed)[name].float(), value.float(), 0.02, 1e-4, equal_nan=True)
        if 1 - close.float().mean() > _SHARE_THAT_MAY_DIFFER:
            raise RuntimeError(f"Its replay gave another `{name}` than an eager step.")


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """Finds a model that makes the host wait before it can spoil a capture."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)
