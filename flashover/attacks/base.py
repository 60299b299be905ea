"""The classes that an attack extends."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from typing import Any, ClassVar, Literal, get_args

import torch
from torch import Tensor, nn

from flashover import randomness
from flashover.attacks.further_inputs import with_fixed_inputs
from flashover.attacks.result import AttackResult
from flashover.attacks.searches.gradient_free import rescue_blind
from flashover.attacks.trial import Trial
from flashover.digests import digest, network_digest
from flashover.engine.policies import HighestLoss, RowLoss
from flashover.engine.rows import Samples
from flashover.engine.search import Search
from flashover.errors import require
from flashover.goals import Classification, Goal
from flashover.goals.classification import are_classes
from flashover.metrics import Evidence
from flashover.metrics.evidence import MASKED
from flashover.models.fixed_inputs import Fixed
from flashover.models.isolation import isolated
from flashover.models.prepared import PreparedModel
from flashover.models.remedies import Remedies, Remedy
from flashover.networks import load_network
from flashover.networks.outputs import Model
from flashover.settings import Settings, Size
from flashover.threats import L0, L2, Domain, Norm, Scaled, Space, as_norm
from flashover.threats.counts import Counting
from flashover.threats.features import PerFeature, columns, frozen
from flashover.threats.masks import for_each_sample, read_mask


def _limited(norm: str, *limits: object) -> str:
    """A name of its own, so that no report mixes these results with those of an attack that was free to do more."""
    return f"{norm}{MASKED}{digest(*limits)[:6]}"


@dataclass(frozen=True, kw_only=True)
class Attack(Settings, ABC):
    """Settings for one way of fooling a classifier.

    Args:
        bounds: The lowest and highest value of an input; each a number, or one for each feature.
        levels: Keeps examples on a grid of this many values between the bounds; 256 gives valid 8-bit images.
        seed: Seeds the random numbers, together with each sample's index.
        goal: What counts as fooled; by default a wrong class.
        mask: True where a value may change, for every sample; or an image file that is light there.
        fixed_columns: The columns, along the inputs' last axis, that may not change.
        whole_columns: The columns that are whole numbers.
        max_queries: The most calls of the model for each sample, including its examination and the referee's check.
        surrogate: A differentiable stand-in for the model, or its checkpoint, whose gradient is tried first.
        without: The remedies for misleading gradients to switch off.
    """

    bounds: tuple[PerFeature, PerFeature] = (0.0, 1.0)
    levels: int | None = None
    seed: int = 0
    goal: Goal | None = None
    mask: PerFeature | str | None = None
    fixed_columns: tuple[int, ...] = ()
    whole_columns: tuple[int, ...] = ()
    max_queries: int | None = None
    surrogate: str | nn.Module | None = None
    without: tuple[Remedy, ...] = ()

    takes_classes: ClassVar[bool] = False
    """Whether it can attack a model that only names classes."""
    uses_gradients: ClassVar[bool] = True
    """Whether the model's gradient has to be tested, and replaced if it misleads."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "bounds", tuple(frozen(bound, "A bound") for bound in self.bounds))
        require(len(self.bounds) == 2, f"bounds must be (low, high), not {self.bounds}.")
        require(isinstance(self.goal, Goal | None), f"goal must be a Goal, not {self.goal!r}.")
        if self.mask is not None:
            object.__setattr__(self, "mask", frozen(read_mask(self.mask), "mask"))
        for name in ("fixed_columns", "whole_columns"):
            chosen = tuple(getattr(self, name))
            require(all(type(n) is int for n in chosen), f"{name} must list the columns' indices, not {chosen}.")
            object.__setattr__(self, name, chosen)
        require(not self.whole_columns or self.levels is None, "`whole_columns` and `levels` do not go together.")
        require(
            self.max_queries is None or self.max_queries > 0, f"max_queries must be above zero, not {self.max_queries}."
        )
        object.__setattr__(self, "without", tuple(self.without))
        require(set(self.without) <= set(get_args(Remedy)), f"without takes any of {get_args(Remedy)}, as a list.")
        self.domain, self._surrogate  # noqa: B018 - checks the bounds and levels, and that a checkpoint loads
        super().__post_init__()

    @property
    def domain(self) -> Domain:
        return Domain(*self.bounds, self.levels)

    @cached_property
    def _surrogate(self) -> nn.Module | None:
        network = load_network(self.surrogate) if isinstance(self.surrogate, str) else self.surrogate
        require(isinstance(network, nn.Module | None), "The surrogate must be a module, or the path of a checkpoint.")
        return network

    def _remedies(self, device: torch.device) -> Remedies:
        if self._surrogate is not None and isinstance(self.surrogate, str):
            with torch.inference_mode(False):
                self._surrogate.to(device)
        return Remedies(self._surrogate, frozenset(self.without))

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
        space, limits = self.space, (self.mask, self.fixed_columns, self.whole_columns)
        name = space.norm.name if limits == (None, (), ()) else _limited(space.norm.name, *limits)
        return Evidence(name, space.eps, magnitude=space.magnitude)

    def identity(self) -> dict[str, Any]:
        identity = super().identity()
        identity["init_args"]["mask"] = self.mask if self.mask is None else digest(self.mask)
        identity["init_args"]["surrogate"] = None if self._surrogate is None else network_digest(self._surrogate)
        return identity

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
        mask: Tensor | None = None,
    ) -> AttackResult:
        """Attacks a batch.

        Args:
            model: A module or function from inputs to logits, or to what the `goal` reads.
            inputs: Shape (samples, ...), within `bounds`.
            labels: The true classes; by default the model's own predictions.
            targets: The classes to reach; by default any wrong one will do.
            indices: The samples' places in their data set, which seed their random numbers; by default 0, 1, 2...
            fixed: The model's further arguments, by name or in order, each with a row for each sample.
            mask: True where a value may change, in a shape that broadcasts to the inputs': shared, or one a sample.
        """
        if fixed is not None:
            each = None if mask is None else for_each_sample(read_mask(mask), inputs).view(inputs.shape)
            given = {"labels": labels, "targets": targets, "indices": indices, "mask": each}
            return with_fixed_inputs(self, model, fixed, inputs, **given)
        free = partial(self._free, inputs, mask)
        return self._trial(self._search_and_rescue)(model, inputs, labels, targets, indices, free)

    def judge(
        self,
        model: Model | PreparedModel,
        inputs: Tensor,
        adversarial: Tensor,
        labels: Tensor | None = None,
        targets: Tensor | None = None,
        *,
        mask: Tensor | None = None,
    ) -> AttackResult:
        """The referee's verdict on examples that were made elsewhere, under this attack's budget, bounds and grid."""
        require(adversarial.shape == inputs.shape, "The examples must be shaped like the inputs.")

        def offer(search: Search) -> None:
            search.best.copy_(adversarial.detach().to(search.best).reshape(len(inputs), -1)[search.samples.position])
            search.submitted = search.everyone

        trial = replace(self._trial(offer), uses_gradients=False)
        return trial(model, inputs, labels, targets, None, partial(self._free, inputs, mask))

    def _free(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor | None:
        """Which values of each sample may change, flat; or None if all may."""
        masks = [for_each_sample(read_mask(each), inputs) for each in (self.mask, mask) if each is not None]
        if self.fixed_columns:
            masks.append(~columns(self.fixed_columns, inputs, "fixed_columns"))
        if (norm := self.space.norm).plain is not norm:
            masks.append(norm.like(inputs).stretched(inputs.new_ones(())) > 0)
        return reduce(torch.logical_and, masks).expand(len(inputs), -1).clone() if masks else None

    def _scale_by_budgets(self) -> None:
        """A budget for each feature becomes a budget of one, in a norm that divides by them."""
        if (eps := vars(self)["eps"]) is not None and not isinstance(eps, int | float):
            eps = frozen(eps, "eps")
            vars(self).update(
                {"eps": eps} if isinstance(eps, float) else {"eps": 1.0, "norm": Scaled(eps, vars(self)["norm"])}
            )

    def _search_and_rescue(self, search: Search) -> None:
        if isinstance(search.goal, Classification) and are_classes(search.samples.clean_logits):
            name = type(self).__name__
            require(
                self.takes_classes, f"The model returns only classes, and {name} needs logits. Use LabelOnly or Audit."
            )
            require(
                not search.model.diagnosis.random, "The model names classes at random. Attack a vote of many calls."
            )
        self.search(search)
        rescue_blind(search)
        search.policy.best = search.space.pulled_in(search.best, search.samples.clean)

    def _trial(self, algorithm: Callable[[Search], None]) -> Trial:
        return Trial(
            algorithm,
            self.space,
            self.untargeted_goal,
            self.evidence,
            self.extra_margin,
            self.seed,
            self.uses_gradients,
            self.max_queries,
            self._remedies,
        )


@dataclass(frozen=True)
class BudgetAttack(Attack):
    """An attack that asks whether each sample can be fooled within a fixed distance.

    Args:
        eps: The largest perturbation allowed, in the inputs' units; or a list or tensor of one for each feature.
        norm: How a perturbation is measured.
    """

    eps: PerFeature | Size
    norm: Literal["linf", "l2"] | Norm = "linf"

    ranks_classes: ClassVar[bool] = True
    """Whether the search reads the clean inputs' logits."""
    takes_counts: ClassVar[bool] = False
    """Whether it can search in L0."""

    def __post_init__(self) -> None:
        self._scale_by_budgets()
        super().__post_init__()
        norm = as_norm(self.norm)
        require(
            not isinstance(norm, Counting) or (self.takes_counts and isinstance(norm, L0)),
            f"{type(self).__name__} has no step for the norm {norm.name}.",
        )
        require(0 <= self.eps < math.inf, f"eps must be zero or more, not {self.eps}.")
        norm.check_budget(self.eps, domain := self.domain)
        if self.levels is not None and norm.plain is norm and not isinstance(norm, Counting):
            require(
                not 0 < self.eps < float(domain.width.min()) / (self.levels - 1) * (1 - 1e-5),
                f"eps is {self.eps}, less than one of the {self.levels} levels, so no input could be changed.",
            )

    @property
    def space(self) -> Space:
        return Space(as_norm(self.norm), self.eps, self.domain, self.whole_columns)

    def perturb(
        self,
        model: Model | PreparedModel,
        inputs: Tensor,
        labels: Tensor,
        seed: int | None = None,
        loss: RowLoss | None = None,
        *,
        mask: Tensor | None = None,
    ) -> Tensor:
        """Examples for training or transfer: every sample gets every step, and the referee does not check them.

        Args:
            model: The model as its weights now stand.
            inputs: Shape (samples, ...), within `bounds`.
            labels: The true classes.
            seed: Decides the random numbers, in place of the attack's; pass a new one for each batch.
            loss: What to maximise in place of the attack's own loss: a function of the logits, and of rows that hold
                `clean_logits`.
            mask: True where a value may change.
        """
        require(self.max_queries is None, "perturb gives every sample every step, so it takes no max_queries.")
        prepared = model if isinstance(model, PreparedModel) else PreparedModel(model)
        seed, goal = self.seed if seed is None else seed, self.untargeted_goal
        remedies = self._remedies(inputs.device)
        with isolated(prepared.model, inputs.device, seed, remedies.surrogate) as generators:
            inputs, samples = inputs.detach().contiguous(), Samples()
            subject = prepared.approaches(inputs, free := self._free(inputs, mask), generators, goal, remedies)[0]
            samples.clean, samples.anchor = inputs.view(len(inputs), -1), labels.clone().view(len(inputs), -1)
            samples.key = randomness.sample_keys(seed, torch.arange(len(inputs), device=inputs.device))
            samples.needed, samples.scale = samples.full(0), samples.full(10)
            if loss is not None or self.ranks_classes or not goal.has_classes:
                scores = subject.scores(inputs, subject.networks.coarse)
                samples.clean_logits = scores.chunk(2, 1)[0] if subject.has_two_scores else scores
            if not goal.has_classes:
                samples.anchor = goal.anchors(labels, samples.clean_logits, "labels")
            if free is not None:
                samples.free = free
            policy = HighestLoss(samples, self.space.like(inputs, free), loss)
            self.search(Search(subject, samples, inputs.shape[1:], goal, policy))
            return policy.best.view_as(inputs)


@dataclass(frozen=True)
class MinimisingAttack(Attack):
    """An attack that looks for each sample's smallest perturbation; in L2 unless it says otherwise."""

    @property
    def space(self) -> Space:
        return Space(L2(), None, self.domain, self.whole_columns)
