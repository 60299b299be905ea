"""Whether a faster form of a model may stand in for it."""

import logging
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from flashover import randomness
from flashover.models import rounding
from flashover.models.remedies import Network

log = logging.getLogger(__name__)


class Agreement:
    """Holds candidates to the logits and the input gradient of `judge`, near the `probe` inputs."""

    def __init__(self, judge: Network, probe: Tensor) -> None:
        # Flat regions of an image tie in max-pooling, and layouts break ties differently.
        keys = randomness.sample_keys(0, torch.arange(len(probe), device=probe.device))
        noise = randomness.uniform(keys, probe[0].numel()).view_as(probe).to(probe.dtype)
        low, high = probe.aminmax()
        self._judge, self._probe = judge, probe.lerp(low + (high - low) * noise, 0.02)
        self._expected: tuple[Tensor, Tensor] | None = None

    def built(self, build: Callable[[], Network], precise: bool) -> Network | None:
        """The candidate, if it can be built and agrees: to rounding if `precise`, else well enough to steer by."""
        try:
            self._expected = expected, expected_gradient = self._expected or scores_and_gradient(
                self._judge, self._probe
            )
            logits, gradient = scores_and_gradient(network := build(), self._probe)
        except Exception as error:  # any network may refuse any of the changes
            log.debug("A faster copy of the model failed: %r", error)
            return None
        allowed = rounding.rounding_margin(expected) / 2 if precise else 0.05 * rounding.spread(expected).mean()
        close = ((logits == expected) | ((logits - expected).abs() <= allowed)).all()
        alignment = F.cosine_similarity(gradient, expected_gradient, eps=1e-30).mean()
        return network if close and alignment > (0.99 if precise else 0.9) else None


def scores_and_gradient(network: Network, probe: Tensor) -> tuple[Tensor, Tensor]:
    """The scores, and the gradient of the first less the second; zero if there is none. Both are flat."""
    inputs = probe.clone().requires_grad_()
    scores = network(inputs.clone()).flatten(1)
    if not scores.requires_grad:
        return scores, torch.zeros_like(probe).flatten(1)
    lead = scores[:, 0] - scores[:, 1:2].sum(1)
    return scores.detach(), torch.autograd.grad(lead.sum(), inputs, materialize_grads=True)[0].flatten(1)
