"""Smooth stand-ins to steer by, found inside a model whose own gradient would mislead an attack."""

import logging
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from flashover.models.gradient_test import GradientTest, Slope
from flashover.models.inner_logits import InnerLogits, Pooling
from flashover.models.remedies import Network
from flashover.models.unmasking import Unmasking

log = logging.getLogger(__name__)

# Two gradients with this cosine would break the same samples.
_ALIKE = 0.95


class Pass(NamedTuple):
    scores: Tensor
    inner: list[Tensor]
    mended: set[str]


@dataclass(frozen=True)
class Surrogate:
    """A way to get gradients for a network. Verdicts still come from the whole of it.

    Attributes:
        smooth: Ignores ripples and preprocessing, besides bridging the gaps in the gradient.
        pooling: Steers by the logits inside, and not by the output.
        named: A network that the user has given, in place of all that.
        obstacles: What it gets past, in words.
    """

    smooth: bool = False
    pooling: Pooling | None = None
    named: Network | None = None
    obstacles: tuple[str, ...] = ()

    @property
    def has_own_scores(self) -> bool:
        return self.pooling is not None or self.named is not None

    @property
    def description(self) -> str:
        if self.named is not None:
            return "the surrogate that was named"
        return f"a surrogate inside the model that gets past {' and '.join(self.obstacles)}"

    def network(self, whole: Network) -> Network:
        """Gives the scores to steer by and, if those are its own, the whole's after them in each row."""

        def steering(inputs: Tensor) -> Tensor:
            if self.named is not None:
                with torch.no_grad():
                    shown = whole(inputs.detach().clone())
                steered = self.named(inputs)
                if shown.shape[1:] == (1,) != steered.shape[1:]:  # the whole only names a class
                    shown = (shown == torch.arange(steered.shape[1], device=shown.device)).to(steered.dtype)
                return torch.cat([steered, shown], 1)
            found = self.watch(whole, inputs, self.pooling.width if self.pooling else None)
            if self.pooling is None:
                return found.scores
            inner = self.pooling(found.inner, len(inputs))
            return torch.cat([found.scores if inner is None else inner.to(found.scores), found.scores.detach()], 1)

        return steering

    def watch(self, whole: Network, inputs: Tensor, width: int | None) -> Pass:
        wanted, inner = torch.is_grad_enabled() and inputs.requires_grad, InnerLogits(width or 0)
        with torch.enable_grad():
            # The inner logits are known by their gradient, so a pass that needs none is followed too.
            inputs = inputs if wanted else inputs.detach().requires_grad_().clone()
            with (unmasking := Unmasking(inputs, self.smooth)), inner if width else nullcontext():
                scores = whole(inputs)
            scores = unmasking.mend(scores)
        keep: Callable[[Tensor], Tensor] = (lambda tensor: tensor) if wanted else Tensor.detach
        return Pass(keep(scores), list(map(keep, inner.found)), unmasking.mended)


def working_surrogates(whole: Network, test: GradientTest, untestable: bool) -> Iterator[tuple[Surrogate, Slope]]:
    """Those whose gradient leads uphill, or merely exists if it is `untestable`; the more faithful first."""
    for smooth in (False, True):
        try:
            for candidate in _candidates(Surrogate(smooth), whole, test):
                steering = candidate.network(whole)
                slope = test.of((lambda x, both=steering: both(x).chunk(2, 1)[0]) if candidate.pooling else steering)  # type: ignore[misc]
                if slope.gradient.any() if untestable else slope.is_useful():
                    yield candidate, slope
                    break
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a model may object to any of the changes
            log.debug("A surrogate failed: %r", error)


def _candidates(plain: Surrogate, whole: Network, test: GradientTest) -> Iterator[Surrogate]:
    """With the inner logits that are most like the output, if they are not the output itself; and then without."""
    with torch.no_grad():
        width = test.call(whole, test.probe.clone()).shape[1]
    for inner_width in (width, 1)[: 1 + (width == 2)]:
        scores, inner, mended = plain.watch(whole, test.probe.clone(), inner_width)
        poolings = (Pooling(inner_width, *how) for how in product((False, True), (1, -1)))
        pooled = {pooling: logits for pooling in poolings if (logits := pooling(inner, len(scores))) is not None}
        agreeing = {pooling: _agreement(logits, scores) for pooling, logits in pooled.items()}
        best = max(agreeing, key=agreeing.__getitem__, default=None)
        if best is not None and agreeing[best][0] >= 0.5 and not _proportional(pooled[best], scores):
            yield replace(plain, pooling=best, obstacles=(*sorted(mended), "a head that reshapes the logits"))
    yield replace(plain, obstacles=tuple(sorted(mended)))


def _centred(scores: Tensor) -> Tensor:
    scores = scores.flatten(1).nan_to_num(0, 0, 0).double()
    return (scores - scores.mean(1, keepdim=True)).flatten()


def _agreement(logits: Tensor, scores: Tensor) -> tuple[float, float]:
    """The share of samples whose leading class the output puts first too, and the cosine of the two."""
    first = scores.gather(1, logits.argmax(1, keepdim=True))[:, 0] >= scores.amax(1)
    return float(first.float().mean()), float(F.cosine_similarity(_centred(logits), _centred(scores), dim=0))


def _proportional(logits: Tensor, scores: Tensor) -> bool:
    # Two numbers are always proportional to two others.
    return _agreement(logits, scores)[1] > 1 - 1e-9 and (
        scores.numel() > 2 or torch.allclose(logits.diff(), scores.diff())
    )


def are_alike(a: Slope, b: Slope) -> bool:
    same_scores = _proportional(a.scores, b.scores)
    return same_scores and bool(
        F.cosine_similarity(a.gradient.flatten(1), b.gradient.flatten(1), eps=1e-30).min() > _ALIKE
    )
