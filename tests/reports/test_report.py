import json
import math
from pathlib import Path

import pytest
from scipy.stats import binomtest

from flashover.cli import main
from flashover.reports import AttackRecords, Record
from flashover.reports.analysis import Comparison


def write(run, name, distances, eps=None, weights="a", norm="linf"):
    records = [
        Record(n, 0, 0, int(d < math.inf), d < math.inf, d, 1, None, f"digest{n}") for n, d in enumerate(distances)
    ]
    found = AttackRecords(name, "test", norm, eps, settings={"weights_digest": weights}, records=records)
    found.class_names, found.notes = ["<script>alert(1)</script>", r"$\bad{$"], ["<b>a note</b>"]
    found.write(Path(run, "test", name))


def report(*arguments):
    main(["report", *arguments, "--out=page.html"])
    return json.loads(Path("page.json").read_text())


def worst(summary, model=0):
    return {case["eps"]: case["robust_accuracy"]["count"] for case in summary["models"][model]["worst_cases"]}


HELD = math.inf


def test_the_worst_case_takes_each_samples_best_attack_within_the_budget():
    write("run", "first", [0.1, HELD, HELD, HELD, HELD], eps=0.1)
    write("run", "second", [HELD, 0.1, HELD, HELD, HELD], eps=0.1)
    write("run", "least", [0.3, 0.3, 0.05, 0.2, 0.3])
    write("run", "other_norm", [0.01] * 5, norm="l2")
    assert worst(report("run")) == {0.1: 2}
    assert report("run", "--eps=1/4")["models"][0]["worst_cases"][0]["robust_accuracy"]["count"] == 1


def test_the_threshold_sets_the_exit_status():
    write("run", "pgd", [0.1, HELD, HELD, HELD], eps=0.1)
    report("run", "--min_robust_accuracy=0.75")
    for arguments, status in ((["--min_robust_accuracy=0.8"], 1), (["--min_robust_accuracy=0.1", "--eps=0.2"], 2)):
        with pytest.raises(SystemExit) as stop:
            report("run", *arguments)
        assert stop.value.code == status


def test_two_models_are_compared_on_paired_samples():
    write("one", "pgd", [HELD] * 8 + [0.1] * 4, eps=0.1)
    write("two", "pgd", [0.1] * 7 + [HELD] * 2 + [0.1], eps=0.1, weights="b")
    (found,) = report("one", "two")["comparisons"]
    assert (found["samples"], found["only_first"], found["only_second"]) == (10, 7, 1)
    assert found["p_value"] == pytest.approx(binomtest(1, 8).pvalue)
    assert Comparison("", "", ("l2", 1), 10_000, 1500, 1400).p_value == pytest.approx(binomtest(1400, 2900).pvalue)


def test_the_page_is_self_contained_and_text_stays_text():
    write("run", "pgd", [0.1, HELD], eps=0.1)
    report("run")
    page = Path("page.html").read_text(encoding="utf-8")
    assert "<script" not in page
    assert "<b>" not in page
    assert "&lt;script&gt;" in page
    assert page.count('src="') == page.count('src="data:') > 0


def test_a_folder_without_records_is_refused(capsys):
    with pytest.raises(SystemExit):
        report(".")
    assert "no records" in capsys.readouterr().err
