"""Whether a gradient tells the truth, by finite differences near a few inputs."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from flashover import randomness
from flashover.models.remedies import Network
from flashover.models.rounding import spread


@dataclass(frozen=True)
class DifferenceSchedule:
    """Steps are shares of the inputs' range."""

    # Flat regions of an image tie in max-pooling, and sit on kinks.
    noise: float = 0.05
    # A tiny step in a random direction shows a part that is missing or false. Kinks spoil a deep network's, but not
    # those of every size.
    tiny_steps: tuple[float, ...] = (1e-4, 2e-5, 4e-6)
    allowed_error: float = 0.3
    # A step of an attack's size shows a ripple, which promises far more than it gives.
    attack_step: float = 0.01
    least_kept: float = 0.1
    # So does a steep network, whose scores run out of range. There the step gains this share of their spread on each
    # sample, and a tenth of it keeps this share of its promise.
    steep_gain: float = 0.5
    steep_kept: float = 0.25
    # Larger steps cross plateaus. An honest but rugged network's gradient leads the way only for a short one.
    plateau_steps: tuple[float, ...] = (0.05, 0.25, 0.6)
    rugged_step: float = 4e-4


_SCHEDULE = DifferenceSchedule()


class GradientTest:
    """Tests networks near the first `samples` of `inputs`, moving only the values that are `free`.

    `same_draws` is called before each pass of a random network.
    """

    def __init__(
        self,
        inputs: Tensor,
        free: Tensor | None,
        samples: int,
        precision: float,
        same_draws: Callable[[], object] | None,
    ) -> None:
        probe, self._precision, self._same_draws = inputs[:samples], precision, same_draws
        self._low, self._high = (
            end if free is None else torch.where(free[:samples].view_as(probe), end, probe) for end in _range_of(inputs)
        )
        keys = randomness.sample_keys(0, torch.arange(len(probe), device=probe.device))
        noise, signs = (
            randomness.uniform(randomness.derive(keys, n), probe[0].numel()).view_as(probe).to(probe) for n in (0, 1)
        )
        self.probe = probe.lerp(self._low + (self._high - self._low) * noise, _SCHEDULE.noise)
        self._signs = (signs - 0.5).sign()

    def of(self, network: Network) -> "Slope":
        inputs = self.probe.clone().requires_grad_()
        scores = self.call(network, inputs.clone())
        top = scores.detach().topk(min(2, scores.shape[1])).indices
        gradient = torch.zeros_like(inputs)
        if scores.requires_grad:
            try:
                (gradient,) = torch.autograd.grad(_lead(scores, top).sum(), inputs, materialize_grads=True)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:  # a reentrant checkpoint, or an operator that has no derivative
                return Slope(self, network, scores.detach(), top, gradient, fails=True)
        return Slope(self, network, scores.detach(), top, gradient.nan_to_num(0, 0, 0))

    def call(self, network: Network, inputs: Tensor) -> Tensor:
        if self._same_draws is not None:
            self._same_draws()
        return network(inputs).flatten(1)

    def ends(self, direction: Tensor | None, step: float) -> tuple[Tensor, Tensor]:
        """The probe moved either way along signs, by default random ones."""
        move = (self._signs if direction is None else direction) * step * (self._high - self._low)
        return (self.probe + move).clamp(self._low, self._high), (self.probe - move).clamp(self._low, self._high)

    def rounding(self, scores: Tensor) -> float:
        largest = float(scores.nan_to_num(0, 0, 0).abs().max())
        return 8 * max(self._precision, torch.finfo(scores.dtype).eps) * largest


@dataclass(frozen=True)
class Slope:
    """A network's gradient at the probe, of the lead of its first score over its second."""

    test: GradientTest
    network: Network
    scores: Tensor
    top: Tensor
    gradient: Tensor
    fails: bool = False

    def is_exact(self) -> bool:
        for step in _SCHEDULE.tiny_steps if self.gradient.any() else ():
            promised, kept, typical = self._difference(None, step)
            if (kept - promised).norm() <= _SCHEDULE.allowed_error * typical.norm() + self.test.rounding(self.scores):
                return True
        return False

    def keeps_its_promise(self) -> bool:
        promised, kept, _ = self._difference(self.gradient.sign(), _SCHEDULE.attack_step)
        if kept.sum() + self.test.rounding(self.scores) >= _SCHEDULE.least_kept * promised.sum():
            return True
        if (kept <= _SCHEDULE.steep_gain * spread(self.scores)[:, 0]).any():
            return False
        promised, kept, _ = self._difference(self.gradient.sign(), _SCHEDULE.attack_step / 10)
        return bool((kept >= _SCHEDULE.steep_kept * promised).all())

    def is_useful(self, exact: bool = False) -> bool:
        """Whether, at a step large enough to tell, it leads uphill sooner than a random direction."""
        steps = (_SCHEDULE.rugged_step, *_SCHEDULE.plateau_steps) if exact else _SCHEDULE.plateau_steps
        for step in steps if self.gradient.any() else ():
            gain, chance = (self._difference(signs, step)[1] for signs in (self.gradient.sign(), None))
            if gain.sum() > chance.abs().sum():
                return True
        return False

    def _difference(self, direction: Tensor | None, step: float) -> tuple[Tensor, Tensor, Tensor]:
        """For each sample: the change that the gradient promises, the real one, and the size of a random promise."""
        up, down = self.test.ends(direction, step)
        terms = (self.gradient * (up - down)).flatten(1)
        with torch.no_grad():
            kept = _lead(self.test.call(self.network, up), self.top) - _lead(
                self.test.call(self.network, down), self.top
            )
        return terms.sum(1), kept.nan_to_num(0, 0, 0), terms.norm(dim=1)


def _lead(scores: Tensor, top: Tensor) -> Tensor:
    best = scores.gather(1, top)
    return best[:, 0] - best[:, 1:].sum(1)


def _range_of(inputs: Tensor) -> tuple[Tensor, Tensor]:
    """A table's columns each have their own. Where all values are the same, the range runs toward zero or one."""
    low, high = inputs.aminmax(dim=0) if inputs.ndim == 2 else inputs.aminmax()
    if (low == high).all():
        other = torch.where(low == 0, 0.5, 0.9 * low)
        return low.minimum(other), high.maximum(other)
    return low, high
