"""Choosing the gradients that an attack will follow: the model's own, a surrogate's, or none."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from flashover.models.generators import Generators
from flashover.models.gradient_test import GradientTest
from flashover.models.remedies import Network
from flashover.models.rounding import differ
from flashover.models.subject import Subject
from flashover.models.surrogates import Surrogate, are_alike, working_surrogates

# Two samples clear an honest model cheaply. Choosing among surrogates takes more.
_FIRST_LOOK, _CLOSER_LOOK = 2, 8


def approaches_to(
    subject: Subject, inputs: Tensor, free: Tensor | None, generators: Generators, named: Network | None
) -> list[Subject]:
    """A subject for each way of steering that may break samples that the others do not."""
    found = subject.diagnosis
    same_draws = generators.reseed if found.random else None
    test = GradientTest(inputs, free, 1 if found.mixes_batch else _FIRST_LOOK, found.precision, same_draws)
    own = test.of(subject.judge)
    # No difference can be taken on a model whose draws cannot be repeated.
    unrepeatable = found.random and differ(own.scores, test.of(subject.judge).scores, found.precision)
    trusted = bool(own.gradient.any()) if unrepeatable else own.is_exact()
    honest = trusted and (unrepeatable or own.keeps_its_promise())
    useful = honest or own.is_useful(exact=trusted)
    surrogates = [] if named is None else [Surrogate(named=named)]

    # A surrogate has its own way with clamps and with leaving PyTorch.
    whole = replace(found, calling=replace(found.calling, detached=False), clamps=False).network(subject.model)
    if (found.bends or not honest) and "surrogates" not in subject.without:
        test = GradientTest(inputs, free, 1 if found.mixes_batch else _CLOSER_LOOK, found.precision, same_draws)
        slopes = [test.of(subject.judge)] if useful else []
        for surrogate, slope in working_surrogates(whole, test, unrepeatable):
            if any(are_alike(slope, other) for other in slopes):
                trusted |= bool(surrogate.obstacles)  # the model has made up for them itself
            elif surrogate.obstacles:
                surrogates.append(surrogate)
                slopes.append(slope)

    ways = [subject.steered_by(surrogate.network(whole), test.probe, surrogate) for surrogate in surrogates]
    if useful or (not ways and own.gradient.any()):
        itself = subject.steered_by(subject.judge, test.probe) if found.random else subject
        ways.append(replace(itself, trusted=trusted and useful))
    if not any(way.trusted for way in ways):
        ways.append(replace(subject.steered_by(partial(_without_gradient, subject.judge), test.probe), trusted=False))
    # One search without gradients is enough.
    return [replace(way, without=way.without | {"gradient_free"}) for way in ways[:-1]] + ways[-1:]


def _without_gradient(network: Network, inputs: Tensor) -> Tensor:
    with torch.no_grad():
        return network(inputs.detach())
