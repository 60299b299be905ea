"""Which budgets a result speaks for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Evidence:
    """What an attack searched.

    Attributes:
        norm: The name of the norm that its distances are in.
        eps: Its budget; None if it looked for each sample's smallest perturbation.
        targeted: Whether it aimed at chosen classes only.
        doubts: Reasons to think that samples stand because the attack failed, and not because the model is robust.
    """

    norm: str
    eps: float | None
    targeted: bool = False
    doubts: tuple[str, ...] = ()
