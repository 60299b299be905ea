"""A user's model, examined once and made ready for any number of attacks."""

from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Protocol, get_args

import torch
from torch import Tensor

from flashover.errors import require
from flashover.models.approaches import approaches_to
from flashover.models.diagnosis import PROBE_SAMPLES, diagnose
from flashover.models.generators import Generators
from flashover.models.isolation import isolated
from flashover.models.remedies import Network
from flashover.models.subject import Remedy, Subject
from flashover.networks.outputs import LogitReader, Model, Reader


class Reading(Hashable, Protocol):
    """The part of a goal that says how outputs are read."""

    def reader(self) -> Reader: ...


class PreparedModel:
    """Pass one in place of the model to share the set-up between calls, for as long as the weights stay the same.

    Args:
        model: A module or function from inputs to logits.
        fast: False keeps every pass on the user's own model: no copy, reduced precision, compilation or graph.
        surrogate: A differentiable stand-in for the model, to steer by before any that is found inside it.
        without: The remedies to switch off.
    """

    def __init__(
        self, model: Model, fast: bool = True, surrogate: Model | None = None, without: Collection[Remedy] = ()
    ) -> None:
        require(set(without) <= set(get_args(Remedy)), f"without takes any of {get_args(Remedy)}, not {without!r}.")
        self.model, self.fast, self.surrogate, self.without = model, fast, surrogate, frozenset(without)
        self.on_passes: Callable[[int], object] | None = None
        self._subjects: dict[Hashable, Subject] = {}
        self._approaches: dict[Hashable, list[Subject]] = {}

    def examined(self, inputs: Tensor, generators: Generators, goal: Reading | None = None) -> tuple[Subject, Tensor]:
        """The subject for inputs of this kind, and its scores for these. Call it within `isolated`."""
        if (known := self._subjects.get(key := _kind(inputs, goal))) is not None:
            return known, known.first_scores(inputs)
        diagnosis, batches, scores = diagnose(self.model, _reader(goal), inputs, generators)
        probe = inputs[:PROBE_SAMPLES].clone()
        subject = Subject.of(self.model, diagnosis, batches, probe, self._passed, self.fast)
        self._subjects[key] = subject = replace(subject, without=self.without)
        return subject, subject.first_scores(inputs) if diagnosis.random else scores

    def approaches(self, inputs: Tensor, free: Tensor | None, generators: Generators, goal: Reading) -> list[Subject]:
        """The ways to get gradients that are worth an attack each, the likeliest first. Call it within `isolated`."""
        if (key := (_kind(inputs, goal), free is None)) not in self._approaches:
            named = None if self.surrogate is None else partial(_reader(goal), self.surrogate)
            subject = self.subject_for(inputs, generators, goal)
            self._approaches[key] = approaches_to(subject, inputs, free, generators, named)
        return self._approaches[key]

    @contextmanager
    def isolated(self, device: torch.device, seed: int) -> Iterator[Generators]:
        """Isolates the model, and any surrogate that the user has named."""
        with (
            nullcontext() if self.surrogate is None else isolated(self.surrogate, device, seed),
            isolated(self.model, device, seed) as generators,
        ):
            yield generators

    def subject_for(self, inputs: Tensor, generators: Generators, goal: Reading | None = None) -> Subject:
        """As `examined`, with no pass over the inputs once their kind is known."""
        return self._subjects.get(_kind(inputs, goal)) or self.examined(inputs[:PROBE_SAMPLES], generators, goal)[0]

    def clean_logits(self, inputs: Tensor, seed: int = 0) -> Tensor:
        """The model's logits as the referee reads them."""
        with self.isolated(inputs.device, seed) as generators:
            return self.examined(inputs, generators)[1]

    def tune_now(self, inputs: Tensor) -> None:
        """For a caller that will go on to use `exact` and `coarse` on many batches like this one."""
        with self.isolated(inputs.device, 0) as generators:
            self.subject_for(inputs.detach(), generators).networks.expect(10**6)

    def _passed(self, passes: int) -> None:
        if self.on_passes is not None:
            self.on_passes(passes)

    def refresh(self) -> None:
        """Takes up new weights, with the copies that have agreed so far."""
        for subject in self._subjects.values():
            subject.networks.refresh()

    @property
    def subject(self) -> Subject:
        """That of the kind of input last examined."""
        return next(reversed(self._subjects.values()))

    @property
    def exact(self) -> Network:
        return self.subject.networks.exact

    @property
    def coarse(self) -> Network:
        return self.subject.networks.coarse


def _reader(goal: Reading | None) -> Reader:
    return LogitReader() if goal is None else goal.reader()


def _kind(inputs: Tensor, goal: Reading | None) -> Hashable:
    return inputs.shape[1:], inputs.dtype, inputs.device, None if isinstance(_reader(goal), LogitReader) else goal
