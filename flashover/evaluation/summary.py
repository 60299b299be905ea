"""The figures that one attack's records come to."""

import math
import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass, replace

from flashover.evaluation.records import AttackRecords, Record
from flashover.metrics import Proportion


@dataclass(frozen=True)
class Summary:
    """Samples that were already wrong count with distance 0, and those that held with infinity.

    Attributes:
        extra: The rate of each further column named `*_success`, and the mean over the examples of each `*_db`;
            and the pixel accuracy and mean IoU of each `*_pixels`.
    """

    clean_accuracy: Proportion
    robust_accuracy: Proportion
    success_rate: Proportion
    median_distance: float
    mean_queries: float
    extra: dict[str, float]

    def scalars(self) -> dict[str, float]:
        low, high = self.robust_accuracy.interval
        return {
            "clean_accuracy": self.clean_accuracy.value,
            "robust_accuracy": self.robust_accuracy.value,
            "robust_accuracy_low": low,
            "robust_accuracy_high": high,
            "unreliable": float(not self.robust_accuracy.reliable),
            "success_rate": self.success_rate.value,
            "median_distance": self.median_distance,
            "samples": float(self.robust_accuracy.total),
            **self.extra,
        }


def summarise(attack: AttackRecords) -> Summary:
    records, evidence = attack.records, attack.evidence
    return Summary(
        clean_accuracy=Proportion.of({r.index: r.clean_correct for r in records}.values()),
        robust_accuracy=evidence.robust_accuracy(attack.breaking_distances().values(), attack.threshold),
        success_rate=Proportion.of(r.success and evidence.within(r.distance, attack.threshold) for r in records),
        median_distance=statistics.median(r.distance for r in records) if records else math.nan,
        mean_queries=statistics.fmean(r.queries for r in records) if records else math.nan,
        extra=_extra_figures(records),
    )


def _extra_figures(records: list[Record]) -> dict[str, float]:
    figures, changed = {}, [r for r in records if r.success and r.distance > 0]
    for column in records[0].extra if records else ():
        if column.endswith("_success") and records[0].extra[column] != "":  # empty where it could not be measured
            figures[f"{column}_rate"] = Proportion.of(r.holds(column) for r in records).value
        elif column.endswith("_db"):
            figures[f"mean_{column}"] = statistics.fmean([float(r.extra[column]) for r in changed] or [math.nan])
        elif column.endswith("_pixels"):
            accuracy, mean_iou = _pixel_figures(records, column)
            figures |= {f"{column[:-7]}_pixel_accuracy": accuracy, f"{column[:-7]}_miou": mean_iou}
    return figures


def _pixel_figures(records: list[Record], column: str) -> tuple[float, float]:
    """Over all the samples' pixels together, and the classes that occur in their labels or predictions."""
    right, labelled, union = totals = Counter[str](), Counter[str](), Counter[str]()
    for label, *counts in (entry.split(":") for record in records for entry in record.extra[column].split()):
        for total, count in zip(totals, counts, strict=True):
            total[label] += int(count)
    return right.total() / labelled.total(), statistics.fmean(right[label] / union[label] for label in union)


def by_class(attack: AttackRecords) -> dict[int, Summary]:
    """A summary for each label, if the labels are classes."""
    groups = defaultdict(list)
    for record in attack.records:
        if isinstance(record.label, int):
            groups[record.label].append(record)
    return {label: summarise(replace(attack, records=own)) for label, own in groups.items()}
