"""Which budgets a result speaks for, and the robust accuracy that follows. Every such figure is worked out here."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from flashover.errors import InputError
from flashover.metrics.proportion import Proportion

_NORM_NAMES = {"linf": "L∞", "l2": "L2", "l1": "L1", "l0": "L0"}
MASKED = "-masked-"
"""Joins a norm's name to what tells its mask, or its fixed and whole columns, from others."""


def unmasked(norm: str) -> str:
    return norm.partition(MASKED)[0]


def norm_name(norm: str) -> str:
    plain, *masks = norm.split(MASKED)
    told = ("own masks" if mask == "each" else f"limits {mask}" for mask in masks)
    return _NORM_NAMES.get(plain, plain) + f" ({', '.join(told)})" * bool(masks)


def budget_name(norm: str, eps: float | None) -> str:
    return f"{norm_name(norm)}, any size" if eps is None else f"{norm_name(norm)} {size_name(eps)}"


def size_name(eps: float) -> str:
    """4/255 as such, and 0.2 as it is."""
    levels = round(510 * eps) / 2 if eps < 1 else 0
    return f"{levels:g}/255" if same_budget(levels, 255 * eps) and not same_budget(eps, round(eps, 2)) else f"{eps:.4g}"


def same_budget(first: float, second: float) -> bool:
    """True also where one has been through float32, or was typed to six digits."""
    return math.isclose(first, second, rel_tol=2e-6)


def with_rounding(eps: float, magnitude: float) -> float:
    """The largest measured distance that counts as `eps`: float32 cannot hold `x + eps` exactly."""
    return eps * (1 + 2e-6) + math.ldexp(magnitude, -23)


def breaking_distance(clean_correct: bool, broken: bool, distance: float) -> float:
    """How far from a sample the model is known to be wrong; infinite if nowhere."""
    return (distance if broken else math.inf) if clean_correct else 0.0


@dataclass(frozen=True)
class Evidence:
    """What an attack searched.

    An example counts at every budget that is at least its distance. Finding none says something only at a budget that
    was searched, and an attack that stops at its first success has searched no budget but its own.

    Attributes:
        norm: The name of the norm that its distances are in.
        eps: Its budget, if it has one.
        targeted: Whether it aimed at chosen classes only.
        doubts: Reasons to think that samples stand because the attack failed, and not because the model is robust.
        magnitude: The largest absolute value that an input may have, which sets the rounding of a distance.
        minimal: Whether, having no budget, it looked for each sample's smallest perturbation.

    >>> print(Evidence("l2", None).robust_accuracy([0.0, 0.4, 0.9, 2.0], eps=0.5))
    50.0% (15.0–85.0%, n=4)
    """

    norm: str
    eps: float | None
    targeted: bool = False
    doubts: tuple[str, ...] = ()
    magnitude: float = 1.0
    minimal: bool = True

    def speaks_for(self, eps: float) -> bool:
        return self.minimal if self.eps is None else same_budget(eps, self.eps)

    def vouches_at(self, eps: float) -> bool:
        """Whether the samples that it left standing may be called robust at `eps`."""
        return self.speaks_for(eps) and not self.targeted and not self.doubts

    def require_searched(self, eps: float) -> None:
        if not eps >= 0:
            raise InputError(f"eps must be zero or more, not {eps}.")
        if eps and not self.speaks_for(eps):
            raise InputError(
                f"The attack searched {budget_name(self.norm, self.eps)} and did not look for the smallest "
                f"perturbations, so it gives no accuracy at {eps:.4g}. Attack at that budget, or use MinimumNorm; a "
                "FunctionAttack that does look for them takes `minimises=True`."
            )

    def within(self, distance: float, eps: float | None) -> bool:
        """Whether an example at this distance counts at `eps`. With no `eps`, every example does."""
        # The referee has held every example to the attack's own budget.
        if eps is None or (self.eps is not None and (eps > self.eps or self.speaks_for(eps))):
            return distance < math.inf
        return distance < math.inf and distance <= (eps and with_rounding(eps, self.magnitude))

    def robust_accuracy(self, breaking_distances: Iterable[float], eps: float | None = None) -> Proportion:
        """The share of samples that stand at `eps`, by default at the attack's own budget."""
        if eps is not None:
            self.require_searched(eps)
        return Proportion.of((not self.within(distance, eps) for distance in breaking_distances), not self.doubts)
