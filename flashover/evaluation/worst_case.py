"""What the attacks on one model come to together, and how two models compare."""

import math
import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, product
from typing import NamedTuple

from flashover.errors import require
from flashover.evaluation.grouping import Evaluation
from flashover.evaluation.records import AttackRecords
from flashover.metrics import Proportion
from flashover.metrics.evidence import budget_name, same_budget

SampleKey = tuple[str, int]
"""A sample's digest, and which of the data set's copies of it this is. Its place differs between shuffled runs."""


class Budget(NamedTuple):
    norm: str
    eps: float
    goal: str = ""

    def __str__(self) -> str:
        return budget_name(self.norm, self.eps) + (f" for {self.goal}" if self.goal else "")


@dataclass(frozen=True)
class WorstCase:
    """Whether each sample withstood every attack. It is not `reliable` unless an attack vouches for the survivors."""

    budget: Budget
    standing: dict[SampleKey, bool]
    reliable: bool

    @property
    def robust_accuracy(self) -> Proportion:
        return Proportion.of(self.standing.values(), self.reliable)


@dataclass(frozen=True)
class Curve:
    """The smallest change that any attack found for each sample that a minimising one searched."""

    norm: str
    goal: str
    distances: list[float]
    reliable: bool

    @property
    def median(self) -> float:
        return statistics.median(self.distances)


def clean_accuracy(found: Evaluation) -> Proportion:
    """On the largest run."""
    runs = ({record.index: record.clean_correct for record in attack.records} for attack in found.attacks)
    return Proportion.of(max(runs, key=len).values())


def curves(found: Evaluation) -> list[Curve]:
    """One for each norm and goal that an untargeted, minimising attack searched."""
    minimising = [a for a in found.attacks if a.records and a.minimising and not a.evidence.targeted]
    made = []
    for norm, goal in dict.fromkeys((attack.evidence.norm, attack.goal) for attack in minimising):
        least: dict[str, float] = {}
        for attack in (a for a in found.attacks if (a.evidence.norm, a.goal) == (norm, goal)):
            for (digest, _), distance in _distances(attack).items():
                least[digest] = min(distance, least.get(digest, math.inf))
        own = [attack for attack in minimising if (attack.evidence.norm, attack.goal) == (norm, goal)]
        sound = [attack for attack in own if not attack.evidence.doubts]
        samples = dict.fromkeys(key for attack in sound or own for key in _distances(attack))
        made.append(Curve(norm, goal, [least[digest] for digest, _ in samples], bool(sound)))
    return made


def eps_by_norm(found: Sequence[Evaluation], eps: float | Mapping[str, float]) -> Mapping[str, float]:
    """A bare number is in the records' only norm, or else in the only one in which it was an attack's budget."""
    if isinstance(eps, Mapping):
        return eps
    attacks = [attack for evaluation in found for attack in evaluation.attacks]
    norms = {attack.evidence.norm for attack in attacks}
    meant = {a.evidence.norm for a in attacks if a.budget is not None and same_budget(a.budget, eps)} or norms
    examples = " or ".join(f"`--eps {norm}={eps:.6g}`" for norm in sorted(norms))
    require(len(meant) < 2, f"The records are in several norms. Say which the budget is in: {examples}.")
    return dict.fromkeys(meant, eps)


def worst_cases(found: Evaluation, eps: Mapping[str, float] | None = None) -> list[WorstCase]:
    """One for each budget that an attack searched: the attacks' own, or those that `eps` gives for each norm."""
    budgets: list[Budget] = []
    for attack in (attack for attack in found.attacks if attack.records):
        norm, goal = attack.evidence.norm, attack.goal
        size = attack.budget if eps is None else eps.get(norm)
        if size is not None and attack.evidence.speaks_for(size):
            known = any((b.norm, b.goal) == (norm, goal) and same_budget(b.eps, size) for b in budgets)
            budgets += [] if known else [Budget(norm, size, goal)]
    return [_worst_case(found.attacks, budget) for budget in sorted(budgets)]


def unsearched(cases: Sequence[WorstCase], eps: Mapping[str, float] | None) -> list[Budget]:
    """The budgets that were asked for, and have no worst case."""
    return [Budget(norm, size) for norm, size in (eps or {}).items() if all(c.budget.norm != norm for c in cases)]


def _worst_case(attacks: Sequence[AttackRecords], budget: Budget) -> WorstCase:
    attacks = [a for a in attacks if a.records and (a.evidence.norm, a.goal) == (budget.norm, budget.goal)]
    verdicts = [_standing(attack, budget.eps) for attack in attacks]
    fallen = {digest for held in verdicts for (digest, _), stands in held.items() if not stands}
    vouching = [held for a, held in zip(attacks, verdicts, strict=True) if a.evidence.vouches_at(budget.eps)]
    searched = vouching or [
        held for a, held in zip(attacks, verdicts, strict=True) if a.evidence.speaks_for(budget.eps)
    ]

    # Counting every known failure gives an upper bound on any set of samples, and the lowest bound is the best.
    everything = set().union(*searched)
    passed = {key for held in searched for key, stands in held.items() if stands}
    candidates = [everything]
    for held in verdicts:
        candidates.append(everything | held.keys())  # a run that vouches for nothing may still show more failures
        if any(not stands and key in passed for key, stands in held.items()) and any(held is s for s in searched):
            candidates.append(set(held))  # a strong attack on few samples is not to be diluted by a weak one on many
    cases = (WorstCase(budget, {key: key[0] not in fallen for key in keys}, bool(vouching)) for keys in candidates)
    return min(cases, key=lambda case: (case.robust_accuracy.value, -len(case.standing.keys() & everything)))


def _standing(attack: AttackRecords, eps: float) -> dict[SampleKey, bool]:
    return {key: not attack.evidence.within(distance, eps) for key, distance in _distances(attack).items()}


def _distances(attack: AttackRecords) -> dict[SampleKey, float]:
    digests, copies, distances = {r.index: r.input_digest for r in attack.records}, Counter[str](), {}
    for index, distance in attack.breaking_distances().items():
        copies[digest := digests[index]] += 1
        distances[digest, copies[digest]] = distance
    return distances


@dataclass(frozen=True)
class Comparison:
    """Two models on the same samples and kinds of attack. Only the samples on which they differ tell them apart."""

    first: str
    second: str
    budget: Budget
    samples: int
    only_first: int
    only_second: int
    attacks: tuple[str, ...] = ()

    @property
    def difference(self) -> float:
        return (self.only_first - self.only_second) / self.samples

    @property
    def p_value(self) -> float:
        """McNemar's exact test, two-sided."""
        differing, term, tail = self.only_first + self.only_second, 1, 0
        for k in range(min(self.only_first, self.only_second) + 1):
            tail, term = tail + term, term * (differing - k) // (k + 1)
        return min(1.0, 2 * tail / 2**differing)


def comparisons(found: Sequence[Evaluation], eps: Mapping[str, float] | None = None) -> Iterator[Comparison]:
    """Only attacks that both models met take part, and no failed one, or the less tested model would win."""
    for pair in combinations(found, 2):
        shared = set(map(_method, pair[0].attacks)) & set(map(_method, pair[1].attacks))
        first, second = (replace(own, attacks=[a for a in own.attacks if _method(a) in shared]) for own in pair)
        titles = (first.model, second.model) if first.data == second.data else (first.title, second.title)
        for a, b in product(worst_cases(first, eps), worst_cases(second, eps)):
            if a.budget == b.budget and a.reliable and b.reliable and (paired := a.standing.keys() & b.standing.keys()):
                leads = Counter(a.standing[key] - b.standing[key] for key in paired)
                names = tuple(sorted({name for name, norm, _ in shared if norm == a.budget.norm}))
                yield Comparison(*titles, a.budget, len(paired), leads[1], leads[-1], names)


def _method(attack: AttackRecords) -> tuple[str, str, float | None]:
    path = attack.settings.get("attack", {}).get("class_path", attack.name)
    return path.rpartition(".")[2], attack.evidence.norm, attack.evidence.eps
