"""Replaying a whole search step as one CUDA graph, which spares the host thousands of kernel launches."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from flashover.engine.rows import Rows

Step = Callable[[Rows], None]
log = logging.getLogger(__name__)


def step_in_place(step: Step, fixed: Rows) -> None:
    """Takes a step and writes the outcome into the tensors of `fixed`, whose addresses a graph remembers."""
    stepped = fixed[:]
    views = dict(vars(stepped))
    step(stepped)
    # A new value may be another field's old tensor, so read them all before writing any.
    changed = {name: value.clone() for name, value in vars(stepped).items() if value is not views[name]}
    for name, value in changed.items():
        vars(fixed)[name].copy_(value)


class GraphedStep:
    """Takes steps through a graph captured for the current number of rows, or eagerly if capture fails."""

    def __init__(self, step: Step) -> None:
        self.step = step
        self.graph: torch.cuda.CUDAGraph | None = None
        self.fixed: Rows | None = None
        self.failed = False

    def __call__(self, rows: Rows, steps: int) -> Rows:
        if not self.failed and (self.fixed is None or len(self.fixed) != len(rows)):
            self._capture(rows)
        if self.graph is None or self.fixed is None:
            for _ in range(steps):
                self.step(rows)
            return rows
        if rows is not self.fixed:
            for name, value in vars(rows).items():
                vars(self.fixed)[name].copy_(value)
        for _ in range(steps):
            self.graph.replay()
        return self.fixed

    def _capture(self, rows: Rows) -> None:
        self.graph = self.fixed = None
        fixed = rows[torch.arange(len(rows), device=rows.clean.device)]
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(stream):
                step_in_place(self.step, fixed)  # cuDNN plans its kernels outside the capture
                with _refusing_to_wait():
                    step_in_place(self.step, fixed)
                stream.synchronize()
                graph.capture_begin(capture_error_mode="thread_local")
                try:
                    step_in_place(self.step, fixed)
                finally:
                    graph.capture_end()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            log.debug("The step cannot be captured: %r", error)
            self.failed = True
        else:
            self.graph, self.fixed = graph, fixed
        torch.cuda.current_stream().wait_stream(stream)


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
