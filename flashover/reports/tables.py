"""Tables of results, as rows of text whose first is the header."""

import math
from collections.abc import Sequence

from tabulate import tabulate

from flashover.evaluation.names import attack_names, short_class_name
from flashover.evaluation.records import AttackRecords
from flashover.evaluation.summary import Summary, by_class, summarise
from flashover.evaluation.worst_case import Comparison
from flashover.metrics import Proportion
from flashover.metrics.evidence import budget_name
from flashover.reports.units import distance_text


def aligned(rows: Sequence[Sequence[str]]) -> str:
    return tabulate(rows, "firstrow", disable_numparse=True)


def summary_rows(attacks: Sequence[AttackRecords]) -> list[list[str]]:
    """A column with no figure in it is left out."""
    summaries = [summarise(attack) for attack in attacks]
    extra = list(dict.fromkeys(name for found in summaries for name in found.extra))
    header = ["attack", "budget", "clean", "robust accuracy (95% interval)", "success", "median distance", "queries"]
    titles = (name.removesuffix("_rate").replace("_", " ") for name in extra)
    rows = [[*header, *(title.replace(" db", " dB").replace("miou", "mIoU") for title in titles)]]
    for attack, name, found in zip(attacks, attack_names(attacks), summaries, strict=True):
        evidence = attack.evidence
        budget = budget_name(evidence.norm, attack.budget) + ", targeted" * evidence.targeted
        # Under a budget a search stops at its first success, so its distances say little.
        distance = _median(attack, found) if evidence.eps is None else "-"
        clean = _figure(found.clean_accuracy.value, ".1%") if attack.settings.get("labelled", True) else "-"
        robust = str(found.robust_accuracy) if attack.records and _has_accuracy(attack) else "-"
        success, queries = _figure(found.success_rate.value, ".1%"), _figure(found.mean_queries, ".0f")
        others = (_figure(found.extra.get(name, math.nan), ".1f" if name.endswith("_db") else ".1%") for name in extra)
        rows.append([name, budget, clean, robust, success, distance, queries, *others])
    filled = [n for n in range(len(rows[0])) if any(row[n] != "-" for row in rows[1:])]
    return [[row[n] for n in filled] for row in rows]


def _has_accuracy(attack: AttackRecords) -> bool:
    """With no limit on its size, a perturbation fools every model."""
    return attack.budget is not None or not attack.minimising


def _median(attack: AttackRecords, found: Summary) -> str:
    mark = "" if _has_accuracy(attack) else found.robust_accuracy.mark
    return distance_text(found.median_distance, attack.evidence.norm, [attack]) + mark


def headings(attacks: Sequence[AttackRecords]) -> list[str]:
    """Each attack's name with its budget, or with its norm if it has none."""
    budgets = (budget_name(a.evidence.norm, a.budget).removesuffix(", any size") for a in attacks)
    return [f"{name}, {budget}" for name, budget in zip(attack_names(attacks), budgets, strict=True)]


def remarks(attacks: Sequence[AttackRecords]) -> list[str]:
    named = zip(attack_names(attacks), attacks, strict=True)
    return list(dict.fromkeys(f"{name}: {remark}" for name, attack in named for remark in attack.remarks))


def summary_table(attacks: Sequence[AttackRecords]) -> str:
    return "\n".join([aligned(summary_rows(attacks)), *remarks(attacks)])


def class_rows(attacks: Sequence[AttackRecords]) -> list[list[str]]:
    """Each class's clean accuracy, on the largest run, and what each attack made of it. Empty without classes."""
    columns = [(a, name, found) for a, name in zip(attacks, headings(attacks), strict=True) if (found := by_class(a))]
    names = [f"{name}\n{'robust accuracy' if _has_accuracy(a) else 'median distance'}" for a, name, _ in columns]
    rows = [["class", "clean", *names]] if columns else []
    for label in sorted({label for *_, found in columns for label in found}):
        clean = max((found[label].clean_accuracy for *_, found in columns if label in found), key=lambda s: s.total)
        figures = (_of_class(attack, found[label]) if label in found else "-" for attack, _, found in columns)
        rows.append([short_class_name(columns[0][0], label), _counted(clean), *figures])
    return rows


def _of_class(attack: AttackRecords, found: Summary) -> str:
    return _counted(found.robust_accuracy) if _has_accuracy(attack) else _median(attack, found)


def comparison_rows(comparisons: Sequence[Comparison]) -> list[list[str]]:
    rows = [["A", "B", "budget", "attacks", "samples", "only A holds", "only B holds", "A − B, points", "p (McNemar)"]]
    for c in comparisons:
        counts = map(str, (c.budget, ", ".join(c.attacks), c.samples, c.only_first, c.only_second))
        rows.append([c.first, c.second, *counts, f"{100 * c.difference:+.1f}", f"{c.p_value:.2g}"])
    return rows


def _figure(value: float, style: str) -> str:
    return "-" if math.isnan(value) else format(value, style)


def _counted(share: Proportion) -> str:
    return f"{share.value:.0%} ({share.count}/{share.total}){share.mark}"
