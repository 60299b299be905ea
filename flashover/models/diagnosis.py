"""Finding out how a model is called, what it costs, and what would mislead an attack on it."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from flashover.errors import InputError
from flashover.models import checks
from flashover.models.anatomy import Anatomy, dissecting, is_plain_module
from flashover.models.generators import Generators
from flashover.models.memory import Batches
from flashover.models.remedies import Calling, Network, StraightThrough, straight_through
from flashover.models.rounding import differ
from flashover.networks.outputs import Model, OutputForm, Reader

PROBE_SAMPLES = 4


@dataclass(frozen=True)
class Diagnosis:
    """What was found out about a model on one kind of input."""

    anatomy: Anatomy
    calling: Calling
    reader: Reader
    rounds: bool = False
    random: bool = False
    mixes_batch: bool = False

    @property
    def _form(self) -> OutputForm:
        return getattr(self.reader, "form", None) or OutputForm(0, False, 0.0)

    @property
    def precision(self) -> float:
        """The relative rounding of the model's own arithmetic, where that is coarser than its scores show."""
        return max(self._form.precision, torch.finfo(self.calling.dtype or torch.float64).eps)

    @property
    def notes(self) -> list[str]:
        found = {
            "The model is random, so it was judged by its mean over many draws.": self.random,
            "The model's answer depends on the rest of its batch, so each sample ran alone.": self.mixes_batch,
            "The model returns probabilities, so their logarithms were attacked.": self._form.probabilities,
            "The model rounds, which zeroes its gradients, so they were passed straight through.": self.rounds,
        }
        return [note for note, holds in found.items() if holds]

    def network(self, model: Model) -> Network:
        """One call of the model, or of a copy of it, from inputs to scores."""
        called = model if self.calling == Calling() else partial(self.calling, model)
        return partial(self.reader, partial(straight_through, called) if self.rounds else called)


def diagnose(model: Model, reader: Reader, inputs: Tensor, generators: Generators) -> tuple[Diagnosis, Batches, Tensor]:
    """Also gives the batches that suit the model, and its scores for `inputs`, which are part of the evidence."""
    probe = inputs[:PROBE_SAMPLES]
    found, first = _first_pass(model, reader, probe[:2])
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


def _first_pass(model: Model, reader: Reader, probe: Tensor) -> tuple[Diagnosis, Tensor]:
    """Watches one pass, in the first way of calling that the model accepts."""

    dissected = model if is_plain_module(model) else nn.Identity()

    def watch(calling: Calling) -> tuple[Diagnosis, Tensor]:
        with dissecting(dissected, len(probe)) as anatomy, StraightThrough() as seen:
            scores = reader(partial(calling, model), probe.clone().requires_grad_().clone())
        return Diagnosis(anatomy, calling, reader, seen.rounded), scores.detach()

    *earlier, last = _callings(model, probe)
    for calling in earlier:
        try:
            return watch(calling)
        except (InputError, torch.OutOfMemoryError):
            raise
        except (RuntimeError, AssertionError, ValueError, TypeError):
            continue
    with checks.fitting(probe):
        return watch(last)


def _callings(model: Model, probe: Tensor) -> Iterator[Calling]:
    keyword = _input_keyword(model)
    weights = (p for p in model.parameters() if p.is_floating_point()) if isinstance(model, nn.Module) else iter(())
    dtype = next(weights, probe).dtype
    # A model that leaves PyTorch, through NumPy for instance, refuses an input that asks for a gradient.
    for detached in (False, True):
        for cast in dict.fromkeys((None, None if dtype == probe.dtype else dtype)):
            yield Calling(keyword, cast, detached)


def _input_keyword(model: Model) -> str | None:
    """The name of the first parameter, if that cannot be given by position."""
    with suppress(TypeError, ValueError, StopIteration):  # built-in and scripted functions have no signature
        first = next(iter(inspect.signature(getattr(model, "forward", model)).parameters.values()))
        return first.name if first.kind == first.KEYWORD_ONLY else None
    return None
