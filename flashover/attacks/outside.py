"""An attack written elsewhere, held to the same referee."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from torch import Tensor, nn

from flashover.attacks.base import Attack
from flashover.engine.rows import Trajectories
from flashover.engine.search import Search
from flashover.errors import require
from flashover.metrics import Evidence
from flashover.threats import Norm, Space, as_norm
from flashover.threats.features import PerFeature


@dataclass(frozen=True)
class FunctionAttack(Attack):
    """Runs `function(model, inputs, labels) -> adversarial`. When targeted, it is given the targets as `labels`.

    A function with a parameter `mask` is also told which values may change, if not all may.

    Args:
        function: The attack.
        eps: The budget that its examples must keep to, if it has one.
        norm: How a perturbation is measured.
        minimises: Whether, with no budget, it looks for the smallest perturbations. Only then do its distances give
            the accuracy at a budget.
    """

    function: Callable[..., Tensor]
    eps: PerFeature | None = None
    norm: Literal["linf", "l2", "l1", "l0", "l0-values"] | Norm = "l2"
    minimises: bool = False

    def __post_init__(self) -> None:
        self._scale_by_budgets()
        super().__post_init__()

    @property
    def space(self) -> Space:
        return Space(as_norm(self.norm), self.eps, self.domain, self.whole_columns)

    @property
    def evidence(self) -> Evidence:
        return replace(super().evidence, minimal=self.minimises)

    def search(self, search: Search) -> None:
        rows, space = search.rows(), search.space
        search.model.networks.expect(100 * len(rows))
        model = _Counted(search.model.frozen, partial(_charge, search, rows))
        inputs = rows.clean.view(-1, *search.shape)
        takes_mask = rows.free is not None and "mask" in inspect.signature(self.function).parameters
        options = {"mask": rows.free.view_as(inputs).clone()} if takes_mask and rows.free is not None else {}
        found = self.function(model, inputs.clone(), rows.anchor.squeeze(1).clone(), **options)
        require(
            isinstance(found, Tensor) and found.shape == inputs.shape,
            "An outside attack must return one tensor, shaped like its inputs.",
        )
        search.calls += model.samples // len(rows)
        found = found.detach().to(inputs).reshape(len(rows), -1)
        valid = space.off_grid().holds(found, rows.clean)[:, 0]
        if not valid.all():
            search.doubts.append("Some of the outside attack's examples were not finite, in bounds and within budget.")
        if ((rows.confined(found) - found).abs() > 0).any():
            search.doubts.append("The outside attack changed masked values, which were put back. Have it take `mask`.")
        found = rows.confined(found)
        rows, found = rows[valid], found[valid]
        # Minimising attacks stop on the boundary itself, a hair short of the margin that the referee asks.
        for stretch in (0, 1e-3, 1e-2):
            rows.x = space.project(found + stretch * (found - rows.clean), rows.clean)
            tried = search.evaluate(rows, on_grid=True)
            near = ~search.solved[rows.slot] & (tried.margin > -rows.needed)[:, 0]
            rows, found = rows[near], found[near]


def _charge(search: Search, rows: Trajectories, inputs: int) -> None:
    """There is no telling which samples a call is for, so all pay for it."""
    if (ledger := search.model.ledger) is not None:
        calls = -(-inputs // len(rows))
        require(ledger.left(rows.position).min() > calls, f"The outside attack wants over {ledger.limit} max_queries.")
        ledger.charge(rows.position, calls)


class _Counted(nn.Module):
    def __init__(self, network: Callable[[Tensor], Tensor], charge: Callable[[int], None]) -> None:
        super().__init__()
        self.network, self.charge, self.samples = network, charge, 0
        self.eval()

    def forward(self, inputs: Tensor) -> Tensor:
        self.charge(len(inputs))
        self.samples += len(inputs)
        return self.network(inputs)
