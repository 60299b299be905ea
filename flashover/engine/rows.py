"""The state of a search: named tensors that share their first axis."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor


class Rows:
    """A subclass declares its fields as annotations. A step assigns new tensors to them, and never writes into one."""

    @classmethod
    def of(cls, rows: "Rows") -> Self:
        """The same tensors, as rows of this class, whose further fields are yet to be set."""
        return cls._holding(vars(rows))

    @classmethod
    def _holding(cls, fields: dict[str, Tensor]) -> Self:
        rows = cls()
        vars(rows).update(fields)
        return rows

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))

    def __getitem__(self, which: Tensor | slice) -> Self:
        """Rows by slice or mask, which may share their tensors with these; or by index, which are copies."""
        if isinstance(which, slice):
            if which.indices(len(self)) == (0, len(self), 1):
                return self.of(self)
            return self._holding({name: field[which] for name, field in vars(self).items()})
        chosen = which.nonzero()[:, 0] if which.dtype == torch.bool else which
        if chosen is not which and len(chosen) == len(self):
            return self.of(self)
        return self._holding({name: field.index_select(0, chosen) for name, field in vars(self).items()})

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """With the fields of the first part. One that a later part has yet to make starts at zero there."""
        first, *rest = [part for part in parts if len(part)] or parts[:1]

        def joined(name: str, field: Tensor) -> Tensor:
            more = (vars(p)[name] if name in vars(p) else field.new_zeros(len(p), *field.shape[1:]) for p in rest)
            return torch.cat([field, *more]) if rest else field

        return first._holding({name: joined(name, field) for name, field in vars(first).items()})


class Stepped(Rows):
    """Rows that the loop can step. Inputs are flat, (rows, features), and whatever is one number a row is a column."""

    clean: Tensor
    age: Tensor
    """The steps taken in this run."""
    done: Tensor
    """A step sets it to end the row's run."""
    place: Tensor
    """The row's number in its run; not a column."""

    def full(self, value: float) -> Tensor:
        """A column holding `value` in every row, in the inputs' type."""
        return self.clean.new_full((len(self), 1), value)


class Samples(Stepped):
    """What is known of each sample before it is attacked."""

    clean_logits: Tensor
    """The clean input's scores, as the goal reads them."""
    anchor: Tensor
    """The label or target."""
    verdict_margin: Tensor
    """The margin that the referee asks."""
    needed: Tensor
    """The margin that a search aims for, which is somewhat more."""
    scale: Tensor
    """The size of a margin that is large for this sample."""
    key: Tensor
    """Decides the random numbers."""
    position: Tensor
    """The sample's place in the attacked batch; not a column."""
    free: Tensor | None = None
    """Which values may change, if not all."""

    def confined(self, x: Tensor) -> Tensor:
        """`x`, with the clean input's values wherever they may not change."""
        return x if self.free is None else torch.where(self.free, x, self.clean)

    def masked(self, delta: Tensor) -> Tensor:
        return delta if self.free is None else torch.where(self.free, delta, 0)


class Trajectories(Samples):
    """One row for each path that a search follows. A sample may have several."""

    slot: Tensor
    """The sample's place in the search; not a column."""
    x: Tensor
    """Where the path stands."""
    margin: Tensor
    """The goal's margin at the last point that the model saw."""
    best: Tensor
    cost: Tensor
    """The best point seen, and what the search's policy makes of it; lower is better."""
    rival: Tensor
    rank: Tensor
    """From `Search.rivals`: the class aimed at, and how many are likelier; `rank` is not a column."""
    calls: Tensor
    soundness: Tensor
    """In this run: the model's passes, and how many more gradients were usable than not."""


def choose(flags: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    """`torch.where` for a column of flags and finite values: as exact, and several times quicker on a CPU."""
    return if_false.lerp(if_true, flags.to(if_true.dtype))
