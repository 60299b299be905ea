"""A user's model, examined once and made ready for any number of attacks."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Protocol

from torch import Tensor

from flashover.models.approaches import approaches_to
from flashover.models.diagnosis import PROBE_SAMPLES, diagnose
from flashover.models.generators import Generators
from flashover.models.isolation import isolated
from flashover.models.remedies import Network, Remedies
from flashover.models.subject import Subject
from flashover.networks.outputs import LogitReader, Model, Reader


class Reading(Hashable, Protocol):
    """The part of a goal that says how outputs are read."""

    def reader(self) -> Reader: ...


class PreparedModel:
    """Pass one in place of the model to share the set-up between calls, for as long as the weights stay the same.

    Args:
        model: A module or function from inputs to logits.
        fast: False keeps every pass on the user's own model: no copy, reduced precision, compilation or graph.
    """

    def __init__(self, model: Model, fast: bool = True) -> None:
        self.model, self.fast = model, fast
        self.on_passes: Callable[[int], object] | None = None
        self._subjects: dict[Hashable, Subject] = {}
        self._approaches: dict[Hashable, list[Subject]] = {}

    def examined(self, inputs: Tensor, generators: Generators, goal: Reading | None = None) -> tuple[Subject, Tensor]:
        """The subject for inputs of this kind, and its scores for these. Call it within `isolated`."""
        if (known := self._subjects.get(key := _kind(inputs, goal))) is not None:
            return known, known.first_scores(inputs)
        diagnosis, batches, scores = diagnose(self.model, _reader(goal), inputs, generators)
        probe = inputs[:PROBE_SAMPLES].clone()
        self._subjects[key] = subject = Subject.of(self.model, diagnosis, batches, probe, self._passed, self.fast)
        return subject, subject.first_scores(inputs) if diagnosis.random else scores

    def approaches(
        self, inputs: Tensor, free: Tensor | None, generators: Generators, goal: Reading, remedies: Remedies
    ) -> list[Subject]:
        """The ways to get gradients that are worth an attack each, the likeliest first. Call it within `isolated`."""
        if (key := (_kind(inputs, goal), free is None, remedies)) not in self._approaches:
            named = None if remedies.surrogate is None else partial(_reader(goal), remedies.surrogate)
            subject = replace(self.subject_for(inputs, generators, goal), without=remedies.without)
            self._approaches[key] = approaches_to(subject, inputs, free, generators, named)
        return self._approaches[key]

    def subject_for(self, inputs: Tensor, generators: Generators, goal: Reading | None = None) -> Subject:
        """As `examined`, with no pass over the inputs once their kind is known."""
        return self._subjects.get(_kind(inputs, goal)) or self.examined(inputs[:PROBE_SAMPLES], generators, goal)[0]

    def clean_logits(self, inputs: Tensor, seed: int = 0) -> Tensor:
        """The model's logits as the referee reads them."""
        with isolated(self.model, inputs.device, seed) as generators:
            return self.examined(inputs, generators)[1]

    def tune_now(self, inputs: Tensor) -> None:
        """For a caller that will go on to use `exact` and `coarse` on many batches like this one."""
        with isolated(self.model, inputs.device, 0) as generators:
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
