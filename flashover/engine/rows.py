"""The state of a search: named tensors that share their first axis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor


class Rows:
    """One row for each trajectory. A step assigns new tensors to the fields and never writes into one."""

    def __init__(self, **fields: Tensor) -> None:
        vars(self).update(fields)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Tensor: ...
        def __setattr__(self, name: str, value: Tensor) -> None: ...

    def __len__(self) -> int:
        return next(iter(vars(self).values())).shape[0]

    def __getitem__(self, which: Tensor | slice) -> Rows:
        """Rows by slice or mask, which may share their tensors with these; or by index, which are copies."""
        if isinstance(which, slice):
            if which.indices(len(self)) == (0, len(self), 1):
                return Rows(**vars(self))
            return Rows(**{name: field[which] for name, field in vars(self).items()})
        chosen = which.nonzero()[:, 0] if which.dtype == torch.bool else which
        if chosen is not which and len(chosen) == len(self):
            return self[:]
        return Rows(**{name: field.index_select(0, chosen) for name, field in vars(self).items()})

    def full(self, value: float) -> Tensor:
        """A column holding `value` in every row, in the inputs' type."""
        return self.clean.new_full((len(self), 1), value)

    @staticmethod
    def join(parts: Sequence[Rows]) -> Rows:
        parts = [part for part in parts if len(part)] or parts[:1]
        if len(parts) == 1:
            return parts[0][:]
        return Rows(**{name: torch.cat([vars(part)[name] for part in parts]) for name in vars(parts[0])})


def choose(flags: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    """`torch.where` for a column of flags and finite values: as exact, and several times quicker on a CPU."""
    return if_false.lerp(if_true, flags.to(if_true.dtype))
