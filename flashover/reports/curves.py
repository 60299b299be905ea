"""What a plot of accuracy against the budget shows, whichever way it is drawn."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from flashover.evaluation.records import AttackRecords
from flashover.metrics.evidence import norm_name
from flashover.reports.units import in_255ths

Point = tuple[float, float]


class Series(NamedTuple):
    """One colour of a plot: each sample's least distance if those were sought, and accuracies at single budgets."""

    label: str
    distances: Sequence[float] = ()
    points: Sequence[Point] = ()


class Line(NamedTuple):
    """A series in the axes' units. The accuracy of each of the `steps` holds until the next."""

    label: str
    steps: list[Point]
    points: list[Point]


class Chart(NamedTuple):
    """Accuracy in per cent against budgets from zero to `end`."""

    lines: list[Line]
    end: float
    x_label: str
    y_label: str = "accuracy left (%)"


def has_curve(attack: AttackRecords) -> bool:
    return bool(attack.records) and attack.evidence.speaks_for(attack.evidence.eps or 0.0)


def attack_series(name: str, attack: AttackRecords) -> Series:
    evidence, distances = attack.evidence, list(attack.breaking_distances().values())
    robust = evidence.robust_accuracy(distances)
    label = f"{name} (n={robust.total}{', targeted' * evidence.targeted}){robust.mark}"
    if evidence.eps is None:
        return Series(label, distances)
    return Series(label, points=[(0, evidence.robust_accuracy(distances, 0).value), (evidence.eps, robust.value)])


def chart(series: Sequence[Series], norm: str, attacks: Sequence[AttackRecords]) -> Chart:
    """In one norm. Nothing is shown at a budget that was not searched."""
    unit = 255 if in_255ths(norm, attacks) else 1
    reached = [size for each in series for size in (*each.distances, *(eps for eps, _ in each.points))]
    end, lines = 1.05 * max(filter(math.isfinite, reached), default=0) or 1.0, []
    for each in series:
        distances = sorted(each.distances)
        budgets = sorted({0.0, *filter(math.isfinite, distances), end}) if distances else []
        steps = [(unit * eps, 100 - 100 * bisect_right(distances, eps) / len(distances)) for eps in budgets]
        lines.append(Line(each.label, steps, [(unit * eps, 100 * share) for eps, share in each.points]))
    return Chart(lines, unit * end, f"{norm_name(norm)} budget ε{', in 255ths' * (unit > 1)}")
