"""Choices that a model makes for each sample, such as which of its experts to ask."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flashover.networks.lineage import Watch, tensors_in

_SIGNS = {"argmax": 1, "max": 1, "topk": 1, "sort": 1, "argsort": 1, "softmax": 1, "argmin": -1, "min": -1}
_MOST_ROUTES = 64
# A softmax that gives one route this weight has no gradient worth following.
_SATURATED = 0.99


class Router(NamedTuple):
    """A PyTorch function that gets a score for each of a sample's `routes`, and keeps the best few."""

    function: str
    routes: int
    kept: int

    @classmethod
    def of(cls, function: str, args: tuple[Any, ...], result: Any) -> "Router | None":
        """None for a call that cannot be one."""
        if function not in _SIGNS or not args or not args[0].is_floating_point() or args[0].ndim != 2:
            return None
        made, (samples, routes) = next(tensors_in((result,))), args[0].shape
        kept = made.shape[-1] if function == "topk" else 1
        pairwise = function in ("max", "min") and isinstance(result, Tensor)
        chooses = made.shape[:1] == (samples,) and kept < routes <= _MOST_ROUTES and not pairwise
        return cls(function, routes, kept) if chooses else None

    def leads(self, scores: Tensor) -> Tensor:
        """How far each route is from being dropped or, if negative, from being taken."""
        scores = _SIGNS[self.function] * scores.float()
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
        """A choice among the classes is an answer, and a maximum whose index is not used is only pooling."""
        abrupt = (r for r in self._seen if (r in self._saturated if r.function == "softmax" else jumps))
        return tuple(router for router in abrupt if router.routes != classes)


class Routing(Watch):
    """Keeps what the `routers` were given in the model's latest pass."""

    def __init__(self, routers: tuple[Router, ...]) -> None:
        super().__init__()
        self._routers, self._given = routers, deque[Tensor](maxlen=len(routers))

    def call(self, name: str, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if Router.of(name, args, result) in self._routers:
            self._given.append(args[0])
        return result

    def leads(self, outputs: Tensor) -> Tensor:
        """Of all routes side by side, for the pass that gave these `outputs`. They are zero if it went another way."""
        given, shapes = list(self._given), [(len(outputs), router.routes) for router in self._routers]
        self._given.clear()
        if [scores.shape for scores in given] != shapes:
            return outputs.new_zeros(len(outputs), sum(routes for _, routes in shapes))
        return torch.cat(list(map(Router.leads, self._routers, given)), 1).to(outputs)
