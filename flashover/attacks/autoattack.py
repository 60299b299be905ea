"""AutoAttack (Croce and Hein 2020), as its authors wrote it."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from flashover.attacks.base import Attack
from flashover.attacks.outside import FunctionAttack
from flashover.engine.search import Search
from flashover.errors import require
from flashover.extras import import_extra
from flashover.goals import Classification
from flashover.settings import Size
from flashover.threats import Space, as_norm

_BATCH_SIZE = 250  # the authors' default
_LIMITED = "AutoAttack keeps to no grid or mask. Use Audit for those."


@dataclass(frozen=True)
class AutoAttack(Attack):
    """Runs the `pyautoattack` package, from the `autoattack` extra, on an image classifier of four classes or more.

    Its examples meet Flashover's referee. Its random numbers depend on the seed and on which samples are attacked
    together, so a run on another number of devices may differ as one with another seed would.

    Args:
        eps: The largest perturbation allowed, in the inputs' units.
        norm: How a perturbation is measured.
        version: `standard` is APGD-CE, APGD-T, FAB-T and Square; `plus` adds restarts and the untargeted forms; `rand`
            is for random models.
    """

    eps: Size
    norm: Literal["linf", "l2", "l1"] = "linf"
    version: Literal["standard", "plus", "rand"] = "standard"

    positive = ("eps",)

    def __post_init__(self) -> None:
        super().__post_init__()
        as_norm(self.norm).check_budget(self.eps, self.domain)
        require(all(isinstance(bound, float) for bound in self.bounds), "AutoAttack takes one range for all values.")
        require(self.untargeted_goal == Classification(), "AutoAttack only seeks a wrong class. Use Audit for a goal.")
        limited = self.levels or self.mask is not None or self.fixed_columns or self.whole_columns
        require(not limited, _LIMITED)
        import_extra("pyautoattack", "autoattack")

    @property
    def space(self) -> Space:
        return Space(as_norm(self.norm), self.eps, self.domain)

    def search(self, search: Search) -> None:
        require(search.goal == self.untargeted_goal, "AutoAttack takes no targets. Use Audit or APGD.")
        require(search.samples.free is None, _LIMITED)
        require(len(search.shape) == 3, "AutoAttack takes images of shape (channels, height, width). Use Audit.")
        require(search.samples.clean_logits.shape[1] >= 4, "AutoAttack's loss needs four classes or more. Use Audit.")
        FunctionAttack(partial(self._examples, search), self.eps, self.norm, bounds=self.bounds).search(search)

    def _examples(self, search: Search, model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
        low, span = self.bounds[0], self.bounds[1] - self.bounds[0]

        def on_unit_range(x: Tensor) -> Tensor:
            search.model.count(len(x))
            return model(low + span * x)

        theirs = import_extra("pyautoattack", "autoattack").AutoAttack(
            on_unit_range,
            eps=self.eps / span,
            norm=self.norm.capitalize(),
            version=self.version,
            seed=self.seed,
            device=inputs.device,
        )
        for targeted in (theirs.apgd_targeted, theirs.fab):
            targeted.n_target_classes = min(targeted.n_target_classes, search.samples.clean_logits.shape[1] - 1)

        def run(rows: int) -> Tensor:
            found, _ = theirs.run_standard_evaluation((inputs - low) / span, labels, batch_size=min(rows, _BATCH_SIZE))
            return torch.add(low, found, alpha=span)

        return search.model.batches.run(run, len(inputs))
