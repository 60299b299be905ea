"""Finding out how a model is called, what it costs, and what would mislead an attack on it."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor

from flashover.models.anatomy import Anatomy
from flashover.models.first_pass import first_pass
from flashover.models.generators import Generators
from flashover.models.memory import Batches
from flashover.models.remedies import Calling, Network
from flashover.models.rounding import differ
from flashover.models.routers import Router
from flashover.models.unmasking import ThroughBounds
from flashover.networks.outputs import Model, OutputForm, Reader

PROBE_SAMPLES = 4


@dataclass(frozen=True)
class Diagnosis:
    """What was found out about a model on one kind of input.

    Attributes:
        clamps: It clamps its input, which loses the gradient at the bounds.
        bends: It does something to its input or its logits that might hide it, or is discontinuous inside.
        arithmetic: The relative rounding of its coarsest layer.
        routers: Its abrupt choices for each sample, as in a mixture of experts.
    """

    anatomy: Anatomy
    calling: Calling
    reader: Reader
    clamps: bool = False
    bends: bool = False
    arithmetic: float = 0.0
    routers: tuple[Router, ...] = ()
    random: bool = False
    mixes_batch: bool = False

    @property
    def _form(self) -> OutputForm:
        return getattr(self.reader, "form", None) or OutputForm(0, False, 0.0)

    @property
    def precision(self) -> float:
        """The relative rounding of the model's own arithmetic, where that is coarser than its scores show."""
        return max(self._form.precision, self.arithmetic)

    @property
    def notes(self) -> list[str]:
        found = {
            "The model is random, so it was judged by its mean, over as many draws as a verdict needed.": self.random,
            "The model's answer depends on the rest of its batch, so each sample ran alone.": self.mixes_batch,
            "The model returns probabilities, so their logarithms were attacked.": self._form.probabilities,
        }
        return [note for note, holds in found.items() if holds]

    def network(self, model: Model) -> Network:
        """One call of the model, or of a copy of it, from inputs to scores."""
        called = model if self.calling == Calling() else partial(self.calling, model)
        return partial(self.reader, partial(_through_bounds, called) if self.clamps else called)


def _through_bounds(model: Model, inputs: Tensor) -> Any:
    with ThroughBounds():
        return model(inputs)


def diagnose(model: Model, reader: Reader, inputs: Tensor, generators: Generators) -> tuple[Diagnosis, Batches, Tensor]:
    """Also gives the batches that suit the model, and its scores for `inputs`, which are part of the evidence."""
    probe = inputs[:PROBE_SAMPLES]
    anatomy, calling, clamps, bends, arithmetic, routers, first = first_pass(model, reader, probe[:2])
    found = Diagnosis(anatomy, calling, reader, clamps, bends, arithmetic, routers)
    batches, states = Batches.suiting(found.anatomy, probe), generators.states()
    once = partial(batches.outputs, found.network(model))
    scores = once(inputs)
    if generators.states() != states:
        return replace(found, random=True), batches, scores
    if not differ(first, scores[:2], found.precision):
        return found, batches, scores
    again = once(probe[:2])
    if any(differ(again, once(probe[:2]), found.precision) for _ in range(8)):
        return replace(found, random=True), batches, scores
    if differ(again, once(probe)[:2], found.precision, slack=100 if found.precision < 1e-4 else 4):
        batches.capacity = 1
        return replace(found, mixes_batch=True), batches, once(inputs)
    return found, batches, scores
