"""A model as the engine sees it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from flashover.models import tuning
from flashover.models.acceleration import Accelerated, Networks
from flashover.models.agreement import scores_and_gradient
from flashover.models.anatomy import is_plain_module
from flashover.models.diagnosis import Diagnosis
from flashover.models.ledger import Ledger
from flashover.models.memory import Batches
from flashover.models.remedies import Averaged, Network, Remedy
from flashover.models.surrogates import Surrogate
from flashover.networks.outputs import Model

_MOST_DRAWS = 32


@dataclass(frozen=True)
class Subject:
    """The user's model with its diagnosis and remedies, for one kind of input.

    Attributes:
        judge: The user's own model, which alone gives verdicts; one draw of it, if it is random.
        networks: What searches call in its place.
        on_passes: Is told of each run of passes.
        without: The remedies that are switched off.
        surrogate: What `networks` steer by, if not the model's own gradient.
        trusted: Whether their gradients have been seen to lead the way, so that a sample which stands is robust.
        ledger: What each sample may still ask, if there is a limit.
    """

    model: Model
    diagnosis: Diagnosis
    judge: Network
    networks: Networks
    batches: Batches
    on_passes: Callable[[int], object]
    without: frozenset[Remedy] = frozenset()
    surrogate: Surrogate | None = None
    trusted: bool = True
    ledger: Ledger | None = None

    @classmethod
    def of(
        cls,
        model: Model,
        diagnosis: Diagnosis,
        batches: Batches,
        probe: Tensor,
        on_passes: Callable[[int], object],
        fast: bool,
    ) -> "Subject":
        judge: Network = diagnosis.network(model)
        if diagnosis.random:
            networks = _averaging(judge, 4)
        elif fast:
            networks = Accelerated(judge, model if is_plain_module(model) else None, diagnosis, probe)
        else:
            networks = Networks(judge)
        return cls(model, diagnosis, judge, networks, batches, on_passes)

    def steered_by(self, network: Network, probe: Tensor, surrogate: Surrogate | None = None) -> "Subject":
        """With that network in searches, averaged over enough draws for a gradient if it is random."""
        if not self.diagnosis.random:
            return replace(self, networks=Networks(network), surrogate=surrogate)
        draws = _draws_for_a_gradient(network, probe)
        batches = Batches(max(1, self.batches.capacity // draws))
        return replace(self, networks=_averaging(network, draws), batches=batches, surrogate=surrogate)

    @property
    def has_two_scores(self) -> bool:
        """Whether `networks` give the scores to steer by, and after them the model's own."""
        return self.surrogate is not None and self.surrogate.has_own_scores

    @property
    def frozen(self) -> Network:
        """A full-precision network that leaves no `.grad` on the user's weights, whoever calls `backward`."""
        if self.has_two_scores:
            return lambda inputs: self.networks.exact(inputs).chunk(2, 1)[0]
        if self.networks.exact is not self.judge or self.diagnosis.random or not is_plain_module(self.model):
            return self.networks.exact
        return self.diagnosis.network(tuning.frozen_twin(self.model))

    def plain(self) -> "Subject":
        """With no faster copy."""
        return replace(self, networks=Networks(self.judge)) if isinstance(self.networks, Accelerated) else self

    def scores(self, inputs: Tensor, network: Network | None = None) -> Tensor:
        """The judge's scores, or another network's, for any number of inputs."""
        return self.batches.outputs(network or self.judge, inputs)

    def first_scores(self, inputs: Tensor) -> Tensor:
        """The judge's scores or, if it is random, a rough mean of them."""
        return self.scores(inputs, self.networks.exact if self.diagnosis.random else None)

    def count(self, passes: int) -> None:
        self.networks.count(passes)
        self.on_passes(passes)


def _averaging(network: Network, draws: int) -> Networks:
    return Networks(Averaged(network, min(4 * draws, _MOST_DRAWS)), Averaged(network, draws))


def _draws_for_a_gradient(network: Network, probe: Tensor) -> int:
    """Doubles the draws of a random network until two means of that many gradients point much the same way."""
    gradients: list[Tensor] = []
    for draws in (2, 4, 8):
        gradients += [scores_and_gradient(network, probe)[1] for _ in range(2 * draws - len(gradients))]
        first, second = torch.stack(gradients).unflatten(0, (2, draws)).mean(1)
        if F.cosine_similarity(first, second, eps=1e-30).mean() > 0.8:
            return draws
    return 16 if gradients[0].any() else 4
