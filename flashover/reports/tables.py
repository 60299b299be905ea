"""Tables of results, as rows of text whose first is the header."""

import math
from collections.abc import Sequence

from tabulate import tabulate

from flashover.evaluation.records import AttackRecords
from flashover.evaluation.summary import by_class, summarise
from flashover.evaluation.worst_case import Comparison
from flashover.metrics import Proportion
from flashover.metrics.evidence import budget_name


def aligned(rows: Sequence[Sequence[str]]) -> str:
    return tabulate(rows, "firstrow", disable_numparse=True)


def summary_rows(attacks: Sequence[AttackRecords]) -> list[list[str]]:
    summaries = [summarise(attack) for attack in attacks]
    extra = list(dict.fromkeys(name for found in summaries for name in found.extra))
    header = ["attack", "budget", "clean", "robust accuracy (95% interval)", "success", "median distance", "queries"]
    rows = [[*header, *(name.removesuffix("_rate").replace("_", " ").replace(" db", " dB") for name in extra)]]
    for attack, found in zip(attacks, summaries, strict=True):
        evidence = attack.evidence
        budget = budget_name(evidence.norm, attack.budget) + ", targeted" * evidence.targeted
        # Under a budget a search stops at its first success, so its distances say little.
        distance = _figure(found.median_distance if evidence.eps is None else math.nan, ".4g")
        clean, success = (_figure(share.value, ".1%") for share in (found.clean_accuracy, found.success_rate))
        robust, queries = str(found.robust_accuracy) if attack.records else "-", _figure(found.mean_queries, ".0f")
        others = (
            _figure(found.extra.get(name, math.nan), ".1%" if name.endswith("_rate") else ".1f") for name in extra
        )
        rows.append([attack.name, budget, clean, robust, success, distance, queries, *others])
    return rows


def remarks(attacks: Sequence[AttackRecords]) -> list[str]:
    return [f"{attack.name}: {remark}" for attack in attacks for remark in attack.remarks]


def summary_table(attacks: Sequence[AttackRecords]) -> str:
    return "\n".join([aligned(summary_rows(attacks)), *remarks(attacks)])


def class_rows(attacks: Sequence[AttackRecords]) -> list[list[str]]:
    """Each class's clean accuracy, on the largest run, and what each attack left of it. Empty without classes."""
    columns = [(attack, found) for attack in attacks if (found := by_class(attack))]
    rows = [["class", "clean", *(attack.name for attack, _ in columns)]] if columns else []
    for label in sorted({label for _, found in columns for label in found}):
        clean = max((found[label].clean_accuracy for _, found in columns if label in found), key=lambda s: s.total)
        robust = (_counted(found[label].robust_accuracy) if label in found else "-" for _, found in columns)
        rows.append([columns[0][0].class_name(label), _counted(clean), *robust])
    return rows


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
