import base64
import csv
import json
import math
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from scipy.stats import binomtest

from flashover.cli import main
from flashover.evaluation.records import AttackRecords, Record
from flashover.evaluation.worst_case import Comparison
from flashover.metrics import Evidence
from flashover.metrics.evidence import size_name
from flashover.reports.page import Report
from tests.support import REPOSITORY


def write(run, name, distances, eps=None, weights="a", norm="linf", goal="", data="", **evidence):
    records = [
        Record(n, 0, 0, int(d < math.inf), d < math.inf, d, 1, True, d < math.inf, None, f"{data}digest{n}")
        for n, d in enumerate(distances)
    ]
    about = {"goal": goal, "settings": {"weights_digest": weights}}
    found = AttackRecords(name, "test", Evidence(norm, eps, **evidence), **about, records=records)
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
    assert worst(report("run", "--eps=linf=1/4")) == {0.25: 1}


def status(*arguments):
    try:
        report("run", *arguments)
    except SystemExit as stop:
        return stop.code
    return 0


def headline():
    (model,) = json.loads(Path("page.json").read_text())["models"]
    return [(case["robust_accuracy"]["count"], case["robust_accuracy"]["samples"]) for case in model["worst_cases"]]


def test_a_search_that_stops_at_its_first_success_speaks_for_no_smaller_budget(capsys):
    write("run", "audit", [0.3] * 10, eps=0.3)
    assert status("--eps=0.15", "--min_robust_accuracy=0.9") == status("--eps=0.15") == 2
    assert "No attack searched L∞ 0.15" in capsys.readouterr().out
    assert headline() == []
    assert status("--eps=0.3", "--min_robust_accuracy=0.9") == 1


def test_one_eps_is_never_applied_to_two_norms(capsys):
    write("run", "linf", [0.2, 0.05])
    write("run", "mine", [2.0, 3.0], norm="mine")
    assert status("--eps=0.1") == 2
    assert "`--eps linf=0.1` or `--eps mine=0.1`" in capsys.readouterr().err
    assert worst(report("run", "--eps=linf=0.1", "--eps=mine=1")) == {0.1: 1, 1: 2}
    assert status("--eps=linf=0.1", "--eps=l2=1", "--min_robust_accuracy=0") == 2
    write("run", "pgd", [HELD, HELD], eps=0.1)
    assert worst(report("run", "--eps=0.1")) == {0.1: 1}


@pytest.mark.parametrize(
    "larger",
    [{"eps": 0.1}, {"eps": 0.05}, {"eps": 0.3}, {"eps": 0.1, "targeted": True}, {"eps": 0.1, "doubts": ("d",)}, {}],
)
def test_a_small_run_hides_no_failure_of_a_large_one(larger):
    write("run", "small", [HELD] * 5, eps=0.1)
    write("run", "large", [HELD] * 100 + [0.05] * 900, **larger)
    assert status("--eps=0.1", "--min_robust_accuracy=0.5") == 1
    assert headline() == [(100, 1000)]


@pytest.mark.parametrize(("small", "expected"), [([0.1] * 50 + [HELD] * 50, (50, 100)), ([0.1, HELD], (999, 1000))])
def test_a_small_run_sets_the_figure_only_if_it_is_stronger(small, expected):
    write("run", "small", small, eps=0.1)
    write("run", "large", [0.1] + [HELD] * 999, eps=0.1)
    report("run")
    assert headline() == [expected]


@pytest.mark.parametrize("weak", [{"targeted": True}, {"doubts": ("a doubt",)}])
def test_a_targeted_or_failed_attack_vouches_for_nothing_but_its_failures_count(weak):
    write("run", "weak", [0.1] + [HELD] * 9, eps=0.1, **weak)
    assert status("--min_robust_accuracy=0.5") == 2
    write("run", "sound", [HELD] * 4, eps=0.1)
    assert status("--min_robust_accuracy=0.5") == 0
    assert headline() == [(3, 4)]


def test_goals_and_data_sets_are_never_combined():
    write("run", "plain", [0.1, HELD], eps=0.1)
    write("run", "top_5", [HELD, 0.1], eps=0.1, goal="top 5")
    assert status() == 0
    assert headline() == [(1, 2), (1, 2)]
    write("run", "elsewhere", [HELD] * 50, eps=0.1, data="other")
    assert [len(model["worst_cases"]) for model in report("run")["models"]] == [1, 2]


@pytest.mark.parametrize("arguments", [["--eps=-1"], ["--eps=1/0"], ["--eps=1", "--eps=2"], ["memory://runs"]])
def test_bad_options_are_refused(arguments):
    write("run", "least", [0.1])
    assert status(*arguments) == 2


def test_making_a_report_imports_neither_torch_nor_matplotlib():
    write("run", "pgd", [0.1, HELD], eps=0.1)
    program = "import sys, flashover.cli; flashover.cli.main(['report', 'run']); "
    program += "print('torch' in sys.modules or 'matplotlib' in sys.modules)"
    environment = {**os.environ, "PYTHONPATH": str(REPOSITORY)}
    output = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, check=True).stdout
    assert b"1 of 2 samples" in output
    assert output.split()[-1] == b"False"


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
    write("one", "audit", [0.1] * 12, eps=0.1)  # which the other has not met
    (found,) = report("one", "two")["comparisons"]
    assert (found["samples"], found["only_first"], found["only_second"]) == (10, 7, 1)
    assert found["attacks"] == ["pgd"]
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


def test_the_pages_curve_steps_down_where_its_axes_say():
    write("run", "least", [0.1, 0.2, 0.2, 0.4])
    write("other", "least", [0.3], weights="b")
    report("run", "other", "--name=<a> & \x01b", "--name=c")
    drawing = re.search(r"svg\+xml;base64,([^\"]+)", Path("page.html").read_text(encoding="utf-8"))[1]
    parts = list(ElementTree.fromstring(base64.b64decode(drawing)))
    texts = {part.text: (float(part.get("x")), float(part.get("y"))) for part in parts if part.text}
    assert "<a> & b" in texts
    curve = next(part.get("d") for part in parts if part.get("stroke-width"))
    across, down = (list(map(float, each)) for each in zip(*re.findall(r"H([\d.]+)V([\d.]+)", curve), strict=True))
    assert across[1:4] == [texts[tick][0] for tick in ("0.1", "0.2", "0.4")]
    per_cent = (texts["20"][1] - texts["100"][1]) / 80
    assert [100 - (y - down[0]) / per_cent for y in down] == pytest.approx([100, 75, 25, 0, 0], abs=0.3)


def test_a_folder_without_records_is_refused(capsys):
    with pytest.raises(SystemExit):
        report(".")
    assert "no records" in capsys.readouterr().err


AWKWARD = "=a_b & 5% $x$ {#} \\input ~^ <i>|[1]* é 模"


def table(style, capsys):
    write("one", "audit", [HELD] * 3 + [4 / 255], eps=4 / 255)
    write("one", "least", [0.1, 0.2, 0.3, 0.01])
    write("two", "audit", [HELD] * 4, eps=4 / 255, weights="b", doubts=("a doubt",))
    main(["report", "one", "two", f"--format={style}", "--name=Plain", f"--name={AWKWARD}", "--figures=pdf"])
    assert Path("one", "report_linf.pdf").read_bytes().startswith(b"%PDF")
    return capsys.readouterr().out


@pytest.mark.filterwarnings("ignore:Glyph")
def test_several_models_share_a_table_in_which_text_stays_text(capsys):
    plain, odd = csv.DictReader(table("csv", capsys).splitlines())
    assert (plain["robust accuracy at L∞ 4/255"], plain["reliable at L∞ 4/255"]) == ("0.75", "True")
    assert float(plain["median distance in L∞"]) == pytest.approx(0.15)
    assert (odd["model"], odd["reliable at L∞ 4/255"]) == (f"'{AWKWARD}", "False")
    _, _, plain, odd = table("markdown", capsys).splitlines()
    assert plain == "| Plain | 4 | 100.0 | 75.0 (30.1–95.4) | 0.15 |"
    assert odd.count("|") == plain.count("|")
    assert "UNRELIABLE" in odd
    assert not set("<[*$\\") & set(odd)


@pytest.mark.slow
def test_the_latex_table_compiles(capsys):
    Path("table.tex").write_text(text := table("latex", capsys), encoding="utf-8")
    assert r"Plain & 4 & 100.0 & 75.0 (30.1--95.4) & 0.15 \\" in text
    assert r"=a\_b \& 5\% \$x\$ \{\#\} \textbackslash{}input" in text
    if not shutil.which("pdflatex"):
        pytest.skip("needs pdflatex")
    Path("paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{table}\end{document}"
    )
    done = subprocess.run(["pdflatex", "-halt-on-error", "paper"], capture_output=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stdout


def test_a_minimising_attack_shows_distances_and_no_accuracy_of_zero(capsys):
    write("run", "least", [0.1, 0.2, 0.3])
    report("run")
    page = Path("page.html").read_text(encoding="utf-8")
    assert "A change of L∞ 0.2 fools it on half of the samples" in page
    assert ">0.0%" not in page
    assert ">0% " not in page


@pytest.mark.parametrize(
    ("held", "doubts", "words"),
    [
        (0, (), "Not robust"),
        (3, (), "Mostly fooled"),
        (6, (), "Partly"),
        (10, (), "Largely"),
        (10, ("d",), "No verdict"),
    ],
)
def test_the_verdict_is_in_plain_words(held, doubts, words):
    write("run", "audit", [HELD] * held + [0.1] * (10 - held), eps=0.1, doubts=doubts)
    assert Report([Path("run")]).text().splitlines()[1].startswith(f"  {words}")


def test_budgets_are_written_as_the_field_writes_them():
    sizes = 4 / 255, 0.5 / 255, 128 / 255, 0.2, 0.3, 0.031, 1.0, 0.0
    assert list(map(size_name, sizes)) == ["4/255", "0.5/255", "128/255", "0.2", "0.3", "0.031", "1", "0"]
