"""Small perturbations of a model that only names classes."""

from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor, nn

from flashover.attacks.base import MinimisingAttack
from flashover.attacks.searches.verdicts import SHAPES, Prior, search_by_verdicts
from flashover.engine.rows import Trajectories
from flashover.engine.search import Search
from flashover.errors import require
from flashover.goals.classification import are_classes
from flashover.models import checks
from flashover.models.isolation import isolated
from flashover.networks.outputs import LogitReader
from flashover.threats import Norm, Space, as_norm


@dataclass(frozen=True)
class LabelOnly(MinimisingAttack):
    """Looks for each sample's smallest perturbation by asking only whether the model is fooled.

    The model may return classes, as a tensor, an array or a list. If it returns scores, only their verdict is used. A
    `surrogate`, such as an extracted copy, gives the search its start, if the model's answers bear it out.

    Args:
        norm: How a perturbation is measured.
    """

    norm: Literal["linf", "l2"] | Norm = "l2"
    max_queries: int = field(default=2000, kw_only=True)

    takes_classes, uses_gradients = True, False

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.max_queries is not None, "LabelOnly spends all of its max_queries, so it needs a number.")
        self.space.norm.plain.look_up(SHAPES, "LabelOnly")

    @property
    def space(self) -> Space:
        return Space(as_norm(self.norm), None, self.domain, self.whole_columns)

    def search(self, search: Search) -> None:
        prior = None if self._surrogate is None else self._prior(search, self._surrogate)
        search_by_verdicts(search, search.rows(), self.max_queries, prior)

    def _prior(self, search: Search, network: nn.Module) -> Prior:
        goal, device = search.goal, search.best.device
        named = goal.has_classes and are_classes(search.samples.clean_logits)
        read = LogitReader() if named else goal.reader()
        home = next(network.parameters(), search.best)

        def gradient(x: Tensor, anchor: Tensor) -> Tensor:
            inputs = x.to(home).view(-1, *search.shape).detach().requires_grad_()
            with checks.fitting(inputs):
                scores = read(network, inputs.clone()).to(device)
            require(scores.requires_grad, "The surrogate has no gradients.")
            require(not named or anchor.max() < scores.shape[1], f"The surrogate has only {scores.shape[1]} classes.")
            return torch.autograd.grad(goal.loss(scores, anchor).sum(), inputs)[0].flatten(1).to(x).nan_to_num(0, 0, 0)

        def prior(rows: Trajectories, x: Tensor) -> Tensor:
            with isolated(network, home.device, self.seed):
                return torch.cat(list(map(gradient, x.split(64), rows.anchor.split(64))))

        return prior
