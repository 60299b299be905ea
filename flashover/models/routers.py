"""Choices that a model makes for each sample, such as which expert to ask, or whether to answer early."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flashover.networks.lineage import Watch, tensors_in

_RANKINGS = {"argmax": 1, "max": 1, "topk": 1, "sort": 1, "argsort": 1, "softmax": 1, "argmin": -1, "min": -1}
_THRESHOLDS = frozenset({"gt", "ge", "lt", "le"})
_MOST_ROUTES = 64
# A softmax that gives one route this weight has no gradient worth following.
_SATURATED = 0.99


class Router(NamedTuple):
    """A PyTorch function that keeps the best few of a sample's `routes`, or compares with a threshold and has two."""

    function: str
    routes: int
    kept: int

    @classmethod
    def of(cls, name: str, args: tuple[Any, ...], result: Any) -> "Router | None":
        """None for a call that cannot be one."""
        function = name.strip("_")
        if function not in (*_RANKINGS, *_THRESHOLDS) or not args or not args[0].is_floating_point():
            return None
        made, shape = next(tensors_in((result,)), None), args[0].shape
        if made is None or len(shape) not in (1, 2) or made.shape[:1] != shape[:1]:
            return None
        if function in _THRESHOLDS:
            found = cls(function, 2 * (kept := made.shape[1:].numel()), kept) if len(args) == 2 else None
        elif len(shape) == 2 and not (function in ("max", "min") and made is result):
            found = cls(function, shape[1], made.shape[-1] if function == "topk" else 1)
        else:
            found = None
        return found if found and found.kept < found.routes <= _MOST_ROUTES else None

    def leads(self, *args: Any) -> Tensor:
        """How far each route is from being dropped or, if negative, from being taken."""
        if self.function in _THRESHOLDS:
            excess = (args[0] - args[1]).reshape(-1, self.kept)
            return torch.cat([excess, -excess], 1)
        scores = _RANKINGS[self.function] * args[0]
        ranked = scores.topk(self.kept + 1).values
        last_kept, first_dropped = ranked[:, -2:-1], ranked[:, -1:]
        return scores - torch.where(scores >= last_kept, first_dropped, last_kept)


class RouterFinder(Watch):
    """Notes the choices that are made in one pass of that many samples."""

    def __init__(self, samples: int) -> None:
        super().__init__()
        self._samples, self._seen, self._saturated = samples, list[Router](), set[Router]()

    def call(self, name: str, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if (router := Router.of(name, args, result)) and len(args[0]) == self._samples:
            self._seen.append(router)
            with suppress(RuntimeError):  # under vmap, values cannot be read
                if name == "softmax" and result.max() > _SATURATED:
                    self._saturated.add(router)
        return result

    def routers(self, classes: int, jumps: bool) -> tuple[Router, ...]:
        """A ranking of the classes is an answer, and a maximum whose index is not used is only pooling."""
        abrupt = (r for r in self._seen if (r in self._saturated if r.function == "softmax" else jumps))
        return tuple(router for router in abrupt if router.function in _THRESHOLDS or router.routes != classes)


class Routing(Watch):
    """Keeps what the `routers` are given in a pass with gradients."""

    def __init__(self, routers: tuple[Router, ...]) -> None:
        super().__init__()
        self._routers, self._calls = routers, list[tuple[Router, tuple[Any, ...]]]()

    def call(self, name: str, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if (router := Router.of(name, args, result)) in self._routers and args[0].requires_grad:
            self._calls.append((router, args))
        return result

    def leads(self, outputs: Tensor) -> Tensor:
        """Of all routes side by side, for the pass that gave these `outputs`; zero where only some rows came by."""
        leads = [outputs.new_zeros(len(outputs), router.routes) for router in self._routers]
        for place, (router, (called, args)) in enumerate(zip(self._routers, self._calls[:], strict=False)):
            if called == router and len(args[0]) == len(outputs):
                leads[place] = router.leads(*args).to(outputs)
        self._calls.clear()
        return torch.cat(leads, 1)
