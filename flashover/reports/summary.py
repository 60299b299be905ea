"""The figures that an attack's records come to."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass

from flashover.metrics import Proportion
from flashover.reports.records import AttackRecords, Record
from flashover.threats.norms import with_rounding


@dataclass(frozen=True)
class Summary:
    """Samples that were already wrong count with distance 0, and those that held with infinity."""

    clean_accuracy: Proportion
    robust_accuracy: Proportion
    success_rate: Proportion
    median_distance: float
    mean_queries: float

    def scalars(self) -> dict[str, float]:
        low, high = self.robust_accuracy.interval
        return {
            "clean_accuracy": self.clean_accuracy.value,
            "robust_accuracy": self.robust_accuracy.value,
            "robust_accuracy_low": low,
            "robust_accuracy_high": high,
            "success_rate": self.success_rate.value,
            "median_distance": self.median_distance,
            "samples": float(self.robust_accuracy.total),
        }


def breaking_distances(records: Iterable[Record]) -> dict[int, float]:
    """For each sample, the least distance at which some record shows the model wrong."""
    least: dict[int, float] = {}
    for record in records:
        fooled = record.distance if record.adversarial_prediction != record.label else math.inf
        distance = 0.0 if record.clean_prediction != record.label else fooled
        least[record.index] = min(least.get(record.index, math.inf), distance)
    return least


def standing(records: Iterable[Record], eps: float | None) -> dict[int, bool]:
    """For each sample, whether the model is right on it and on all its examples within `eps`."""
    limit = math.inf if eps is None else with_rounding(eps, (0, 1))
    return {index: least == math.inf or least > limit for index, least in breaking_distances(records).items()}


def share(flags: Iterable[bool]) -> Proportion:
    listed = list(flags)
    return Proportion(sum(listed), len(listed))


def summarise(attack: AttackRecords) -> Summary:
    records = attack.records
    limit = math.inf if attack.threshold is None else with_rounding(attack.threshold, (0, 1))
    return Summary(
        clean_accuracy=share({r.index: r.clean_prediction == r.label for r in records}.values()),
        robust_accuracy=share(standing(records, attack.threshold).values()),
        success_rate=share(r.success and r.distance <= limit for r in records),
        median_distance=statistics.median(r.distance for r in records) if records else math.nan,
        mean_queries=statistics.fmean(r.queries for r in records) if records else math.nan,
    )
