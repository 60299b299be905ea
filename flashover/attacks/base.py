"""The classes that an attack extends."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from flashover import randomness
from flashover.attacks.result import AttackResult
from flashover.attacks.searches.gradient_free import rescue_blind
from flashover.attacks.trial import Trial
from flashover.engine.rows import Rows
from flashover.engine.search import Search
from flashover.errors import require
from flashover.goals.classification import Goal
from flashover.metrics import Evidence
from flashover.models.isolation import Model, isolated
from flashover.models.prepared import PreparedModel
from flashover.settings import Settings
from flashover.threats.norms import BudgetNorm
from flashover.threats.space import Space


@dataclass(frozen=True, kw_only=True)
class Attack(Settings, ABC):
    """Settings for one way of fooling a classifier.

    Args:
        bounds: The lowest and highest value of an input.
        levels: Keeps examples on a grid of this many values between the bounds; 256 gives valid 8-bit images.
        seed: With a sample's index, decides every random number drawn for it.
    """

    bounds: tuple[float, float] = (0.0, 1.0)
    levels: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "bounds", tuple(float(bound) for bound in self.bounds))
        valid = len(self.bounds) == 2 and -math.inf < self.bounds[0] < self.bounds[1] < math.inf
        require(valid, f"bounds must be a finite (low, high), not {self.bounds}.")
        require(self.levels is None or self.levels >= 2, f"levels must be 2 or more, not {self.levels}.")
        super().__post_init__()

    @property
    @abstractmethod
    def space(self) -> Space:
        """Where this attack's examples lie, and the norm that measures them."""

    @property
    def evidence(self) -> Evidence:
        """What its results will speak for, as far as the settings tell."""
        return Evidence(self.space.norm, self.space.eps, magnitude=max(map(abs, self.bounds)))

    @abstractmethod
    def search(self, search: Search) -> None:
        """The algorithm."""

    @property
    def extra_margin(self) -> float:
        """The lead, in logits, that an example needs beyond being misclassified."""
        return 0.0

    def __call__(
        self,
        model: Model | PreparedModel,
        inputs: Tensor,
        labels: Tensor | None = None,
        targets: Tensor | None = None,
        *,
        indices: Tensor | None = None,
    ) -> AttackResult:
        """Attacks a batch.

        Args:
            model: A module or function from inputs to logits.
            inputs: Shape (samples, ...), within `bounds`.
            labels: The true classes; by default the model's own predictions.
            targets: The classes to reach; by default any wrong one will do.
            indices: The samples' places in their data set, which seed their random numbers; by default 0, 1, 2...
        """
        return self._trial(self._search_and_rescue)(model, inputs, labels, targets, indices)

    def judge(
        self,
        model: Model | PreparedModel,
        inputs: Tensor,
        adversarial: Tensor,
        labels: Tensor | None = None,
        targets: Tensor | None = None,
    ) -> AttackResult:
        """The referee's verdict on examples that were made elsewhere, under this attack's budget, bounds and grid."""
        require(adversarial.shape == inputs.shape, "The examples must be shaped like the inputs.")

        def offer(search: Search) -> None:
            search.best = adversarial.detach().reshape(len(inputs), -1)[search.samples.position].to(search.best)
            search.unjudged = search.everyone

        return self._trial(offer)(model, inputs, labels, targets)

    def _search_and_rescue(self, search: Search) -> None:
        self.search(search)
        rescue_blind(search)

    def _trial(self, algorithm: Callable[[Search], None]) -> Trial:
        return Trial(algorithm, self.space, self.extra_margin, self.seed)


@dataclass(frozen=True)
class BudgetAttack(Attack):
    """An attack that asks whether each sample can be fooled within a fixed distance.

    Args:
        eps: The largest perturbation allowed, in the inputs' units.
        norm: How a perturbation is measured.
    """

    eps: float
    norm: BudgetNorm = "linf"

    ranks_classes: ClassVar[bool] = True
    """Whether the search reads the clean inputs' logits."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 <= self.eps < math.inf, f"eps must be zero or more, not {self.eps}.")
        width = self.bounds[1] - self.bounds[0]
        require(
            self.norm != "linf" or self.eps <= width,
            f"eps is {self.eps}, more than the whole range of the inputs. For pixel levels, write {self.eps:g}/255.",
        )
        if self.levels is not None:
            require(
                not 0 < self.eps < width / (self.levels - 1) * (1 - 1e-5),
                f"eps is {self.eps}, less than one of the {self.levels} levels, so no input could be changed.",
            )

    @property
    def space(self) -> Space:
        return Space(self.norm, self.eps, self.bounds, self.levels)

    def perturb(
        self,
        model: PreparedModel,
        inputs: Tensor,
        labels: Tensor,
        seed: int,
        loss: Callable[[Tensor, Rows], Tensor] | None = None,
    ) -> Tensor:
        """Examples to train on: every sample gets every step, and no referee is asked.

        Args:
            model: The model as its weights now stand.
            inputs: Shape (samples, ...), within `bounds`.
            labels: The true classes.
            seed: Decides the random numbers; pass a new one for each batch.
            loss: What to climb in place of the attack's own loss, given the logits and rows that hold `clean_logits`.
        """
        with isolated(model.model, inputs.device, seed):
            inputs = inputs.detach().contiguous()
            model.examine(inputs)
            samples = Rows(clean=inputs.view(len(inputs), -1), anchor=labels.view(-1, 1))
            samples.key = randomness.sample_keys(seed, torch.arange(len(inputs), device=inputs.device))
            samples.needed, samples.scale = samples.full(0), samples.full(10)
            if loss is not None or self.ranks_classes:
                samples.clean_logits = model.logits(inputs, model.coarse)
            search = Search(
                model, samples, inputs.shape[1:], self.space, Goal(targeted=False), training=True, loss=loss
            )
            self.search(search)
            return search.best.view_as(inputs)


@dataclass(frozen=True)
class MinimisingAttack(Attack):
    """An attack that looks for each sample's smallest perturbation; in L2 unless it says otherwise."""

    @property
    def space(self) -> Space:
        return Space("l2", None, self.bounds, self.levels)
