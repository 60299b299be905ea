import math

import pytest
from scipy.stats import binomtest

from flashover.errors import InputError
from flashover.evaluation.records import AttackRecords, Record
from flashover.evaluation.summary import summarise
from flashover.metrics import Evidence, Proportion
from flashover.reports.curves import attack_series, chart
from flashover.reports.plots import accuracy_curves, least_distortions
from tests.support import rows

LEAST = Evidence("l2", None)
RECORDS = [
    Record(0, 1, 2, 2, True, 0.0, 1, False, True),  # already wrong
    Record(1, 1, 1, 3, True, 0.5, 10, True, True),
    Record(2, 1, 1, 3, True, 1.5, 10, True, True),
    Record(3, 1, 1, 1, False, math.inf, 19, True, False),
    Record(4, 1, 1, 1, False, math.inf, 20, True, False),
]


@pytest.mark.parametrize(("count", "total"), [(0, 10), (7, 10), (10, 10), (9281, 10_000)])
def test_the_interval_is_wilsons(count, total):
    assert Proportion(count, total).interval == pytest.approx(
        tuple(binomtest(count, total).proportion_ci(method="wilson"))
    )


def test_a_summary_counts_failures_and_the_already_wrong():
    found = summarise(AttackRecords("a", "test", LEAST, records=RECORDS))
    assert (found.clean_accuracy.count, found.robust_accuracy.count, found.success_rate.count) == (4, 2, 3)
    assert (found.median_distance, found.mean_queries) == (1.5, 12)
    assert summarise(AttackRecords("a", "test", LEAST, threshold=1.0, records=RECORDS)).robust_accuracy.count == 3


def drawn(found):
    return accuracy_curves(chart([attack_series("a", found)], found.evidence.norm, [found])).axes[0].lines


def test_the_curve_steps_down_at_each_distance():
    (line,) = drawn(AttackRecords("a", "test", LEAST, records=RECORDS))
    assert line.get_xydata()[:3].tolist() == [[0, 80], [0.5, 60], [1.5, 40]]


def test_nothing_is_drawn_between_zero_and_a_fixed_budget():
    (line,) = drawn(AttackRecords("a", "test", Evidence("mine", 1.5), records=RECORDS))
    assert (line.get_xydata().tolist(), line.get_linestyle()) == ([[0, 80], [1.5, 40]], "None")


def test_a_pair_that_mostly_held_has_no_finite_distortion():
    records = [
        Record(n, 0, 0, 1, d < math.inf, d, 1, True, d < math.inf, target)
        for n, (d, target) in enumerate([(1, 1), (3, 1), (1, 2), (math.inf, 2)])
    ]
    assert least_distortions(records) == {(0, 1): 2, (0, 2): math.inf}


def test_records_come_back_as_they_were_and_text_stays_text(tmp_path):
    numbers = [Record(0, [1, 0], [0.5, -2.0], [1e-9, 3.0], True, 0.25, 3, True, True, [0, 1])]
    texts = [Record(0, "=1+1", "12", '-a,"b"\nc', True, 0.25, 3, True, True, "@é", "abc")]
    for records in (RECORDS, numbers, texts):
        evidence = Evidence("mine", 0.5, True, ("a doubt",), 255.0)
        written = AttackRecords("a", "test", evidence, goal="g", records=records, notes=["n"])
        written.write(tmp_path)
        assert AttackRecords.read(tmp_path) == written
    assert rows(tmp_path / "samples.csv")[0]["label"] == "'=1+1"


@pytest.mark.parametrize(("old", "new"), [("0.5", "nan"), ("True", "yes"), ("broken", "other")])
def test_damaged_records_are_refused(old, new, tmp_path):
    AttackRecords("a", "test", LEAST, records=RECORDS).write(tmp_path)
    (tmp_path / "samples.csv").write_text((tmp_path / "samples.csv").read_text().replace(old, new))
    with pytest.raises(InputError, match="damaged"):
        AttackRecords.read(tmp_path)
