"""The classes that an attack extends."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

import torch
from torch import Tensor

from flashover import randomness
from flashover.attacks.further_inputs import with_fixed_inputs
from flashover.attacks.result import AttackResult
from flashover.attacks.searches.gradient_free import rescue_blind
from flashover.attacks.trial import Trial
from flashover.engine.policies import HighestLoss, RowLoss
from flashover.engine.rows import Samples
from flashover.engine.search import Search
from flashover.errors import require
from flashover.goals import Classification, Goal
from flashover.metrics import Evidence
from flashover.models.fixed_inputs import Fixed
from flashover.models.isolation import isolated
from flashover.models.prepared import PreparedModel
from flashover.networks.outputs import Model
from flashover.settings import Settings
from flashover.threats import L2, Domain, Norm, Space, as_norm


@dataclass(frozen=True, kw_only=True)
class Attack(Settings, ABC):
    """Settings for one way of fooling a classifier.

    Args:
        bounds: The lowest and highest value of an input.
        levels: Keeps examples on a grid of this many values between the bounds; 256 gives valid 8-bit images.
        seed: With a sample's index, decides every random number drawn for it.
        goal: What counts as fooled; by default a wrong class.
    """

    bounds: tuple[float, float] = (0.0, 1.0)
    levels: int | None = None
    seed: int = 0
    goal: Goal | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "bounds", tuple(float(bound) for bound in self.bounds))
        require(len(self.bounds) == 2, f"bounds must be (low, high), not {self.bounds}.")
        require(isinstance(self.goal, Goal | None), f"goal must be a Goal, not {self.goal!r}.")
        self.domain  # noqa: B018 - checks the bounds and levels
        super().__post_init__()

    @property
    def domain(self) -> Domain:
        return Domain(*self.bounds, self.levels)

    @property
    def untargeted_goal(self) -> Goal:
        return self.goal or Classification()

    @property
    @abstractmethod
    def space(self) -> Space:
        """Where this attack's examples lie, and the norm that measures them."""

    @property
    def evidence(self) -> Evidence:
        """What its results will speak for, as far as the settings tell."""
        return Evidence(self.space.norm.name, self.space.eps, magnitude=max(map(abs, self.bounds)))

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
        fixed: Fixed | None = None,
    ) -> AttackResult:
        """Attacks a batch.

        Args:
            model: A module or function from inputs to logits.
            inputs: Shape (samples, ...), within `bounds`.
            labels: The true classes; by default the model's own predictions.
            targets: The classes to reach; by default any wrong one will do.
            indices: The samples' places in their data set, which seed their random numbers; by default 0, 1, 2...
            fixed: The model's further arguments, by name or in order, each with a row for each sample.
        """
        if fixed is not None:
            return with_fixed_inputs(self, model, fixed, inputs, labels=labels, targets=targets, indices=indices)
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
            search.best.copy_(adversarial.detach().to(search.best).reshape(len(inputs), -1)[search.samples.position])
            search.submitted = search.everyone

        return self._trial(offer)(model, inputs, labels, targets)

    def _search_and_rescue(self, search: Search) -> None:
        self.search(search)
        rescue_blind(search)

    def _trial(self, algorithm: Callable[[Search], None]) -> Trial:
        return Trial(algorithm, self.space, self.untargeted_goal, self.evidence, self.extra_margin, self.seed)


@dataclass(frozen=True)
class BudgetAttack(Attack):
    """An attack that asks whether each sample can be fooled within a fixed distance.

    Args:
        eps: The largest perturbation allowed, in the inputs' units.
        norm: How a perturbation is measured.
    """

    eps: float
    norm: Literal["linf", "l2"] | Norm = "linf"

    ranks_classes: ClassVar[bool] = True
    """Whether the search reads the clean inputs' logits."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 <= self.eps < math.inf, f"eps must be zero or more, not {self.eps}.")
        as_norm(self.norm).check_budget(self.eps, domain := self.domain)
        if self.levels is not None:
            require(
                not 0 < self.eps < domain.span / (self.levels - 1) * (1 - 1e-5),
                f"eps is {self.eps}, less than one of the {self.levels} levels, so no input could be changed.",
            )

    @property
    def space(self) -> Space:
        return Space(as_norm(self.norm), self.eps, self.domain)

    def perturb(
        self,
        model: Model | PreparedModel,
        inputs: Tensor,
        labels: Tensor,
        seed: int | None = None,
        loss: RowLoss | None = None,
    ) -> Tensor:
        """Examples to train on: every sample gets every step, and no referee is asked.

        Args:
            model: The model as its weights now stand.
            inputs: Shape (samples, ...), within `bounds`.
            labels: The true classes.
            seed: Decides the random numbers, in place of the attack's; pass a new one for each batch.
            loss: What to climb in place of the attack's own loss, given the logits and rows that hold `clean_logits`.
        """
        prepared = model if isinstance(model, PreparedModel) else PreparedModel(model)
        seed, goal = self.seed if seed is None else seed, self.untargeted_goal
        with isolated(prepared.model, inputs.device, seed) as generators:
            inputs, samples = inputs.detach().contiguous(), Samples()
            subject = prepared.subject_for(inputs, generators, goal)
            samples.clean, samples.anchor = inputs.view(len(inputs), -1), labels.clone().view(len(inputs), -1)
            samples.key = randomness.sample_keys(seed, torch.arange(len(inputs), device=inputs.device))
            samples.needed, samples.scale = samples.full(0), samples.full(10)
            if loss is not None or self.ranks_classes:
                samples.clean_logits = subject.scores(inputs, subject.networks.coarse)
            policy = HighestLoss(samples, replace(self.space, domain=self.domain.like(inputs)), loss)
            self.search(Search(subject, samples, inputs.shape[1:], goal, policy))
            return policy.best.view_as(inputs)


@dataclass(frozen=True)
class MinimisingAttack(Attack):
    """An attack that looks for each sample's smallest perturbation; in L2 unless it says otherwise."""

    @property
    def space(self) -> Space:
        return Space(L2(), None, self.domain)
