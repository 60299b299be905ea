"""What the records of several attacks and runs come to together."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

from flashover.metrics import Proportion
from flashover.reports.records import AttackRecords, find_records
from flashover.reports.summary import share, standing

Budget = tuple[str, float | None]
SampleKey = tuple[int, str]


@dataclass
class Evaluation:
    """Every attack on one set of weights with one set of data."""

    title: str
    attacks: list[AttackRecords]

    @property
    def on_classes(self) -> list[AttackRecords]:
        return [attack for attack in self.attacks if attack.kind == "classes" and attack.records]

    def budgets(self, eps: float | None = None) -> list[Budget]:
        """The budgets that some attack has searched in full. With `eps`, that one in each norm where it has been."""
        if eps is not None:
            searched = (a.norm for a in self.on_classes if a.eps is None or a.eps >= eps * (1 - 1e-6))
            return [(norm, eps) for norm in dict.fromkeys(searched)]
        found = [(a.norm, a.eps if a.threshold is None else a.threshold) for a in self.on_classes]
        return list(dict.fromkeys(budget for budget in found if budget[1] is not None))

    def worst_case(self, budget: Budget) -> dict[SampleKey, bool]:
        """Whether each sample withstood every attack in the budget's norm, among those that all of them met."""
        norm, eps = budget
        verdicts = []
        for attack in (attack for attack in self.on_classes if attack.norm == norm):
            held = standing(attack.records, eps)
            covers = attack.eps is None or eps is None or attack.eps >= eps * (1 - 1e-6)
            verdicts.append(
                (
                    covers and all(r.target is None for r in attack.records),
                    {(r.index, r.input_digest): held[r.index] for r in attack.records},
                )
            )
        # A sample that only a weaker attack has met would look more robust than it is.
        full = [held for covers, held in verdicts if covers] or [held for _, held in verdicts]
        common = set.intersection(*(set(held) for held in full))
        return {key: all(held.get(key, True) for _, held in verdicts) for key in sorted(common)}

    def by_class(self) -> list[list[str]]:
        attacks = self.on_classes
        if not attacks:
            return []
        clean: dict[int | str, dict[int, bool]] = defaultdict(dict)
        robust: list[dict[int | str, dict[int, bool]]] = [defaultdict(dict) for _ in attacks]
        for attack, by_label in zip(attacks, robust, strict=True):
            held = standing(attack.records, attack.threshold)
            for record in attack.records:
                clean[record.label][record.index] = record.clean_prediction == record.label
                by_label[record.label][record.index] = held[record.index]
        rows = [["class", "clean", *(attack.name for attack in attacks)]]
        for label in sorted(clean):
            shares = (share(column[label].values()) for column in (clean, *robust))
            rows.append(
                [
                    attacks[0].class_name(label),
                    *(f"{s.value:.0%} ({s.count}/{s.total})" if s.total else "-" for s in shares),
                ]
            )
        return rows


def evaluations(runs: Sequence[Path]) -> list[Evaluation]:
    groups: dict[tuple[str, ...], list[AttackRecords]] = defaultdict(list)
    for attack in {a.folder.resolve(): a for run in runs for a in find_records(run) if a.folder}.values():
        loader, settings = attack.name.partition("/")[2], attack.settings
        data = settings.get("data") or {}
        source = f"{data.get('class_path')} {(data.get('init_args') or {}).get('root')}"
        groups[str(settings.get("weights_digest")), source, attack.stage, loader].append(attack)
    found = []
    for (_, _, stage, loader), attacks in groups.items():
        origin = attacks[0].settings.get("checkpoint") or Path(
            *(attacks[0].folder or Path()).parts[: -2 - bool(loader)]
        )
        found.append(Evaluation(f"{origin} ({', '.join(filter(None, (stage, loader)))})", attacks))
    return found


@dataclass(frozen=True)
class Comparison:
    """Two models on the same samples. Only the samples on which they differ tell them apart."""

    first: str
    second: str
    budget: Budget
    samples: int
    only_first: int
    only_second: int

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


def comparisons(found: Sequence[Evaluation], eps: float | None) -> Iterator[Comparison]:
    for first, second in combinations(found, 2):
        for budget in (budget for budget in first.budgets(eps) if budget in second.budgets(eps)):
            a, b = first.worst_case(budget), second.worst_case(budget)
            if paired := a.keys() & b.keys():
                wins = sum(a[key] > b[key] for key in paired), sum(a[key] < b[key] for key in paired)
                yield Comparison(first.title, second.title, budget, len(paired), *wins)


def as_json(found: Proportion) -> dict[str, object]:
    value = None if math.isnan(found.value) else found.value
    return {"value": value, "interval": found.interval, "count": found.count, "samples": found.total}
