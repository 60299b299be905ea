"""A hard limit on the calls that a model gets for each sample."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from flashover.digests import row_digests
from flashover.errors import require
from flashover.networks.outputs import Model


class Ledger:
    """Counts the calls of one attack on one batch, by each sample's position in it."""

    def __init__(self, limit: int, inputs: Tensor) -> None:
        self.limit, self.examining = limit, True
        self.spent = torch.zeros(len(inputs), dtype=torch.long, device=inputs.device)
        self.denied = torch.zeros_like(self.spent, dtype=torch.bool)
        """The samples for which a search wanted more."""
        first, *others = row_digests(inputs)
        self._later = set(others) - {first}

    def metered(self, model: Model) -> Model:
        """The model, with its calls counted for as long as it is being examined. Searches charge for their own."""

        def function(inputs: Tensor) -> Any:
            self._look(inputs)
            return model(inputs)

        return _Metered(model, self._look) if isinstance(model, nn.Module) else function

    def left(self, position: Tensor) -> Tensor:
        """What searches may still spend. The last call is the referee's."""
        return self.limit - 1 - self.spent[position]

    def charge(self, position: Tensor, calls: Tensor | int = 1) -> None:
        self.spent.index_add_(0, position, torch.ones_like(position) * calls)

    def _look(self, inputs: Tensor) -> None:
        """The first sample is in every probe. All pay what it does, so that none gains by its place in the batch."""
        if self.examining and row_digests(inputs[:1])[0] not in self._later:
            self.spent += 1
            require(self.spent[0] < self.limit, f"max_queries is {self.limit}, and examining this model takes more.")


class _Metered(nn.Module):
    def __init__(self, model: nn.Module, look: Callable[[Tensor], None]) -> None:
        super().__init__()
        self.model, self._look = model, look

    def forward(self, inputs: Tensor) -> Any:
        self._look(inputs)
        return self.model(inputs)
