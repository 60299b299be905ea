"""Watching a forward pass, to learn what each of its outputs was made from."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

LAYERS = frozenset({"linear", "bilinear", "addmm", "mm", "mv", "matmul", "einsum", "conv1d", "conv2d", "conv3d"})
SQUASHES = frozenset({"softmax", "sigmoid"})


class Watch(TorchFunctionMode):
    """Sees each PyTorch function that is called meanwhile, by name."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        return self.call(getattr(func, "__name__", ""), func, args, dict(kwargs or {}))

    def call(self, name: str, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)


class LastSquash(Watch):
    """Remembers what went into the last softmax or sigmoid, and what came out."""

    def __init__(self) -> None:
        super().__init__()
        self._last: tuple[Tensor, Tensor] | None = None

    def call(self, name: str, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if name in SQUASHES and args:
            self._last = args[0], result
        return result

    def source(self, scores: Tensor) -> Tensor | None:
        """The logits, if `scores` are all that the squash made of them."""
        if self._last is None or scores.numel() != self._last[1].numel():
            return None
        return self._last[0].reshape(scores.shape) if scores.data_ptr() == self._last[1].data_ptr() else None


class Lineage(LastSquash):
    """Also knows which layers each tensor has been through."""

    def __init__(self) -> None:
        super().__init__()
        self.ends_in_layer = False
        """Whether a layer ran, and nothing after it could have made a probability."""
        self._layers, self._count = WeakIdKeyDictionary(), 0

    def call(self, name: str, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result, layers = super().call(name, func, args, kwargs), 0
        for tensor in tensors_in((*args, *kwargs.values())):
            layers |= self.layers(tensor)
        if name in LAYERS:
            layers, self._count, self.ends_in_layer = layers | 1 << self._count, self._count + 1, True
        elif name in SQUASHES or name in ("exp", "expit", "tanh", "erf", "numpy"):
            self.ends_in_layer = False
        for tensor in tensors_in((result,)) if layers else ():
            self._layers[tensor] = layers
        return result

    def layers(self, tensor: object) -> int:
        """A bit for each layer behind it."""
        return self._layers.get(tensor, 0) if isinstance(tensor, Tensor) else 0


def tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)
