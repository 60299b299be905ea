"""The logits inside a model, before a head squashes, rounds, ranks, votes on or bends them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from flashover.networks.lineage import LAYERS, Watch, tensors_in


class InnerLogits(Watch):
    """Collects each tensor of `width` columns that a layer made, or that was made from nothing so wide."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        self.found: list[Tensor] = []

    def call(self, name: str, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and result.ndim == 2 and result.shape[1] == self.width and result.requires_grad:
            wide = [given for given in tensors_in(args[:1]) if given.shape[-1:] == (self.width,)]
            if name in LAYERS and wide and self.found:
                self.found.pop()  # it was a hidden layer of the same width
            if name in LAYERS or not (self.found or wide):
                self.found.append(result.clone())  # the head may write into it
        return result


@dataclass(frozen=True)
class Pooling:
    """How inner logits make one row for each sample: their mean, times `sign`, if a sample's are `adjacent` or not."""

    width: int
    adjacent: bool
    sign: int

    def __call__(self, found: list[Tensor], samples: int) -> Tensor | None:
        rows = torch.cat(found) if found else None
        if rows is None or len(rows) % samples:
            return None
        mean = (
            rows.view(samples, -1, self.width).mean(1) if self.adjacent else rows.view(-1, samples, self.width).mean(0)
        )
        return self.sign * (torch.cat([-mean / 2, mean / 2], 1) if self.width == 1 else mean)
