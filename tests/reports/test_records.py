import math

import pytest
from scipy.stats import binomtest

from flashover.metrics import Proportion
from flashover.reports import AttackRecords, Record, summarise
from flashover.reports.plots import accuracy_curves, least_distortions
from tests.support import rows

RECORDS = [
    Record(0, 1, 2, 2, True, 0.0, 1),  # already wrong
    Record(1, 1, 1, 3, True, 0.5, 10),
    Record(2, 1, 1, 3, True, 1.5, 10),
    Record(3, 1, 1, 1, False, math.inf, 19),
    Record(4, 1, 1, 1, False, math.inf, 20),
]


@pytest.mark.parametrize(("count", "total"), [(0, 10), (7, 10), (10, 10), (9281, 10_000)])
def test_the_interval_is_wilsons(count, total):
    assert Proportion(count, total).interval == pytest.approx(
        tuple(binomtest(count, total).proportion_ci(method="wilson"))
    )


def test_a_summary_counts_failures_and_the_already_wrong():
    found = summarise(AttackRecords("a", "test", "l2", records=RECORDS))
    assert (found.clean_accuracy.count, found.robust_accuracy.count, found.success_rate.count) == (4, 2, 3)
    assert (found.median_distance, found.mean_queries) == (1.5, 12)
    assert summarise(AttackRecords("a", "test", "l2", threshold=1.0, records=RECORDS)).robust_accuracy.count == 3


def test_the_curve_steps_down_at_each_distance():
    (line,) = accuracy_curves({"a": AttackRecords("a", "test", "l2", records=RECORDS)}).axes[0].lines
    assert line.get_xydata()[:3].tolist() == [[0, 80], [0.5, 60], [1.5, 40]]


def test_a_pair_that_mostly_held_has_no_finite_distortion():
    records = [
        Record(n, 0, 0, 1, d < math.inf, d, 1, target)
        for n, (d, target) in enumerate([(1, 1), (3, 1), (1, 2), (math.inf, 2)])
    ]
    assert least_distortions(records) == {(0, 1): 2, (0, 2): math.inf}


def test_records_come_back_as_they_were_and_text_stays_text(tmp_path):
    texts = [Record(0, "=1+1", "'TIS", '-a,"b"\nc', True, 0.25, 3, "@é", "abc")]
    for kind, records in (("classes", RECORDS), ("speech", texts)):
        written = AttackRecords("a", "test", "l2", kind=kind, records=records, notes=["n"])
        written.write(tmp_path)
        assert AttackRecords.read(tmp_path) == written
    assert rows(tmp_path / "samples.csv")[0]["label"] == "'=1+1"
