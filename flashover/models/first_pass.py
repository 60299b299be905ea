"""Calling a model for the first time, and watching what it does."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from flashover.errors import InputError
from flashover.models import checks
from flashover.models.anatomy import Anatomy, dissecting, is_plain_module
from flashover.models.remedies import Calling
from flashover.models.routers import Router, RouterFinder
from flashover.models.unmasking import is_clamp, is_staircase
from flashover.networks.lineage import LAYERS, Watch, tensors_in
from flashover.networks.outputs import Model, Reader

# Before the first layer or after the last, these cannot hide anything.
_HARMLESS = frozenset(
    """add sub rsub mul div truediv rdiv neg mean sum view reshape flatten unflatten squeeze unsqueeze permute transpose
    contiguous clone to float double cat stack chunk split getitem get size dim len numel dropout batch_norm layer_norm
    log_softmax interpolate pad flip roll expand expand_as repeat unfold clamp clip
    avg_pool2d adaptive_avg_pool2d unbind type_as""".split()  # noqa: SIM905
)
# These take only the shape, type or device of their argument.
_BLANKS = frozenset({"new_zeros", "new_ones", "new_full", "new_tensor", "zeros_like", "ones_like", "full_like"})
_GATES = frozenset({"threshold", "hardshrink", "heaviside"})


class FirstPass(NamedTuple):
    """`Diagnosis` describes the fields."""

    anatomy: Anatomy
    calling: Calling
    clamps: bool
    bends: bool
    arithmetic: float
    routers: tuple[Router, ...]
    scores: Tensor


class _Edges(Watch):
    """Notes what a model does before its first layer and after its last, and whether it has jumps anywhere.

    What it makes of `constants` alone does not count.
    """

    def __init__(self, constants: Iterable[Tensor]) -> None:
        super().__init__()
        self.before: set[str] | None = None
        self.since: set[str] = set()
        self.arithmetic, self.jumps = 0.0, False
        self._constant = WeakIdKeyDictionary(dict.fromkeys(constants, True))
        self._choices = WeakIdKeyDictionary()
        """The masks and indices that depend on the input's values."""

    def call(self, name: str, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result, kind = func(*args, **kwargs), name.strip("_")
        given = () if kind in _BLANKS else tensors_in((*args, *kwargs.values()))
        varying = [tensor for tensor in given if not self._constant.get(tensor)]
        chosen = any(tensor in self._choices for tensor in varying)
        for made in tensors_in((args[0] if kind == "setitem" else result,)):
            self._constant[made] = not varying
            if made.is_floating_point():
                # A comparison may be only a check. It counts once numbers are made of it.
                self.jumps |= chosen or (bool(varying) and (is_staircase(kind) or kind in _GATES))
            elif chosen or any(tensor.is_floating_point() for tensor in varying):
                self._choices[made] = True
        if name in LAYERS and result.is_floating_point():
            self.arithmetic = max(self.arithmetic, torch.finfo(result.dtype).eps)
            self.before, self.since = self.since if self.before is None else self.before, set()
        elif varying and not _is_truth(result):
            self.since.add(kind)
        return result


def _is_truth(value: object) -> bool:
    return value.dtype == torch.bool if isinstance(value, Tensor) else isinstance(value, bool)


def first_pass(model: Model, reader: Reader, probe: Tensor) -> FirstPass:
    """Watches one pass, in the first way of calling that the model accepts."""
    dissected = model if is_plain_module(model) else nn.Identity()

    def watch(calling: Calling) -> FirstPass:
        def watched(inputs: Tensor) -> Any:
            with finder, edges:
                return calling(model, inputs)

        with dissecting(dissected, len(probe)) as anatomy:
            edges, finder = _Edges((*dissected.parameters(), *dissected.buffers())), RouterFinder(len(probe))
            inputs = probe.clone().requires_grad_().clone()
            scores = reader(watched, inputs)
        before = edges.since if edges.before is None else edges.before
        bends = edges.before is not None and (edges.jumps or not (before | edges.since) <= _HARMLESS)
        clamps, routers = any(map(is_clamp, before)), finder.routers(scores[0].numel(), edges.jumps)
        return FirstPass(anatomy, calling, clamps, bends, edges.arithmetic, routers, scores.detach())

    *earlier, last = _callings(model, probe)
    for calling in earlier:
        try:
            return watch(calling)
        except (InputError, torch.OutOfMemoryError):
            raise
        except (RuntimeError, AssertionError, ValueError, TypeError):
            continue
    with checks.fitting(probe):
        return watch(last)


def _callings(model: Model, probe: Tensor) -> Iterator[Calling]:
    keyword = _input_keyword(model)
    weights = (p for p in model.parameters() if p.is_floating_point()) if isinstance(model, nn.Module) else iter(())
    dtype = next(weights, probe).dtype
    # A model that leaves PyTorch, through NumPy for instance, refuses an input that asks for a gradient.
    for detached in (False, True):
        for cast in dict.fromkeys((None, None if dtype == probe.dtype else dtype)):
            yield Calling(keyword, cast, detached)


def _input_keyword(model: Model) -> str | None:
    """The name of the first parameter, if that cannot be given by position."""
    with suppress(TypeError, ValueError, StopIteration):  # built-in and scripted functions have no signature
        first = next(iter(inspect.signature(getattr(model, "forward", model)).parameters.values()))
        return first.name if first.kind == first.KEYWORD_ONLY else None
    return None
