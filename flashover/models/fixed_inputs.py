"""A model that takes further inputs, which an attack leaves as they are."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from flashover.digests import digest
from flashover.networks.outputs import Model

Fixed = Mapping[str, Any] | Sequence[Any] | Tensor
"""Further arguments, by name or in order. A tensor or list as long as the batch has a value for each sample."""


@dataclass(frozen=True)
class FixedValues:
    """One sample's further arguments, under their names or positions. Those in `own` are batches of one."""

    own: dict[str | int, Any] = field(default_factory=dict)
    shared: dict[str | int, Any] = field(default_factory=dict)

    @property
    def digest(self) -> str:
        return digest(*(part for item in (self.own | self.shared).items() for part in item))

    def for_rows(self, x: Tensor) -> dict[str | int, Any]:
        def repeated(value: Any) -> Any:
            return value.to(x.device).repeat_interleave(len(x), 0) if isinstance(value, Tensor) else value * len(x)

        return self.shared | {name: repeated(value) for name, value in self.own.items()}


def values_of_each(fixed: Fixed, samples: int) -> list[FixedValues]:
    listed = [fixed] if isinstance(fixed, Tensor) else fixed
    named: dict[Any, Any] = dict(listed.items() if isinstance(listed, Mapping) else enumerate(listed))
    with torch.inference_mode(False):  # a tensor made in that mode can take no part in a gradient
        named = {name: value.detach().clone() if isinstance(value, Tensor) else value for name, value in named.items()}
    own = {name: value for name, value in named.items() if _length(value) == samples}
    shared = {name: value for name, value in named.items() if name not in own}
    return [FixedValues({name: value[n : n + 1] for name, value in own.items()}, shared) for n in range(samples)]


def _length(value: Any) -> int | None:
    return len(value) if isinstance(value, list | tuple) or (isinstance(value, Tensor) and value.ndim) else None


def sharing_groups(values: Iterable[FixedValues]) -> list[list[int]]:
    """The places of the samples that have the same values, and so can be attacked together."""
    groups = defaultdict(list)
    for place, own in enumerate(values):
        groups[own.digest].append(place)
    return list(groups.values())


@dataclass
class _Call:
    values: FixedValues = field(default_factory=FixedValues)
    keyword: str | None = None


class FixedInputs(nn.Module):
    """Calls `network` on any number of rows, each with the further arguments that it was last told to `hold`."""

    def __init__(self, network: Model) -> None:
        super().__init__()
        self.network = network
        self._call = _Call()  # one object, which the faster copies of this module share

    def hold(self, values: FixedValues, keyword: str | None = None) -> None:
        """`keyword` names the argument that takes the attacked inputs, if that is not the first."""
        self._call.values, self._call.keyword = values, keyword

    def forward(self, x: Tensor) -> Any:
        further, keyword = self._call.values.for_rows(x), self._call.keyword
        ordered = [further[place] for place in sorted(place for place in further if isinstance(place, int))]
        named = {name: value for name, value in further.items() if isinstance(name, str)}
        return self.network(x, *ordered, **named) if keyword is None else self.network(**named, **{keyword: x})
