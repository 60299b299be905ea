"""What the attacks on one model come to, in plain words."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from flashover.evaluation.grouping import Evaluation
from flashover.evaluation.worst_case import Budget, WorstCase, clean_accuracy, curves
from flashover.metrics.evidence import norm_name, size_name, unmasked
from flashover.reports.units import distance_text

# The least share of its clean accuracy that a model must keep for each verdict.
_VERDICTS = ((0.9, "Largely robust"), (0.5, "Partly robust"), (0.1, "Mostly fooled"), (0, "Not robust"))
_POWERS = {
    "linf": "change each input value by up to {}",
    "l0": "change up to {} pixels or features",
    "l0-values": "change up to {} input values",
    "patch": "paint a patch up to {} pixels a side",
}


class Finding(NamedTuple):
    headline: str
    explanation: str

    def __str__(self) -> str:
        return f"{self.headline} {self.explanation}".strip()


def verdict(found: Evaluation, cases: Sequence[WorstCase], unsearched: Sequence[Budget] = ()) -> list[Finding]:
    clean, wrong = clean_accuracy(found), "is wrong" if found.labelled else "changes its answer"
    findings = [_at_budget(case, clean.value, found.labelled) for case in cases]
    findings += [Finding(f"No attack searched {budget}.", "") for budget in unsearched]
    for curve in curves(found):
        if 0 < curve.median < math.inf:
            size = f"{norm_name(curve.norm)} {distance_text(curve.median, curve.norm, found.attacks)}"
            doubt = "" if curve.reliable else " UNRELIABLE: the attack failed on some, so far less may be enough."
            explanation = (
                f"That is the median, over {len(curve.distances)} samples, of the smallest change found at which "
            )
            explanation += f"the model {wrong}.{doubt}"
            findings.append(Finding(f"A change of {size} fools it on half of the samples.", explanation))
    if not found.labelled:
        findings.append(Finding("", "The samples have no labels, so the model's answers on them count as right."))
    elif clean.total:
        findings.append(
            Finding("", f"With no attack it gets {clean.count} of {clean.total} right ({clean.value:.1%}).")
        )
    return findings


def _at_budget(case: WorstCase, clean: float, labelled: bool) -> Finding:
    budget, share = case.budget, case.robust_accuracy
    norm = unmasked(budget.norm)
    power = _POWERS.get(norm, f"change an input by up to {{}} in the {norm_name(norm)} norm")
    power += " within its mask or column limits" * (norm != budget.norm)
    kept = "gets {} right" if labelled else "keeps its answer on {}"
    low, high = share.interval
    explanation = (
        f"When an attacker may {power.replace('{}', size_name(budget.eps))}, the model "
        f"{kept.format(f'{share.count} of {share.total} samples')} (95% interval {100 * low:.1f}–{high:.1%})."
    )
    if not case.reliable:
        doubt = " Only targeted or failed attacks searched this budget, so the model may be far less robust."
        return Finding(f"No verdict at {budget}: at most {share.value:.1%}{share.mark}.", explanation + doubt)
    words = next(words for least, words in _VERDICTS if (share.value / clean if clean else 0) >= least)
    return Finding(f"{words} at {budget}: {share.value:.1%} robust accuracy.", explanation)
