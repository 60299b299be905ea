"""The files in format_1/ were written by Flashover 0.1.0, and those in its 0.2.0/ by that release. They must open."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from flashover.cli import main
from flashover.evaluation.summary import summarise
from flashover.lightning_modules import Extraction, Victim
from flashover.lightning_modules.extraction.black_box import BlackBox
from flashover.reports import AttackRecords
from tests.format_1 import service
from tests.support import REPOSITORY, board, cli, only, rows

STORED = REPOSITORY / "tests" / "format_1"
LATER = STORED / "0.2.0"


def test_the_checkpoint_is_tested_as_before_and_its_records_pair_with_new_ones():
    root = cli(
        "test", f"--ckpt_path={STORED / 'victim.ckpt'}", "--attacks+=PGD", "--attacks.eps=0.05", "--max_samples=20"
    )
    old, new = AttackRecords.read(STORED / "records"), AttackRecords.read(only(root, "pgd"))
    assert old.settings["weights_digest"] == new.settings["weights_digest"]
    for column in ("index", "input_digest", "clean_prediction", "clean_correct"):
        assert [getattr(r, column) for r in old.records] == [getattr(r, column) for r in new.records]
    main(["report", str(STORED / "records"), str(root), "--out=page.html"])
    (model,) = json.loads(Path("page.json").read_text())["models"]
    both = zip(rows(STORED / "records" / "samples.csv"), rows(only(root, "samples.csv")), strict=True)
    standing = sum(a["success"] == b["success"] == "False" for a, b in both)
    assert model["worst_cases"][0]["robust_accuracy"]["count"] == standing == pytest.approx(14, abs=1)


def test_the_checkpoint_resumes():
    root = cli("fit", f"--ckpt_path={STORED / 'victim.ckpt'}", "--trainer.max_epochs=3")
    (accuracy,) = board(only(root, "version_0")).Scalars("val/accuracy")
    assert accuracy.value > 0.8


def test_the_query_cache_is_used_after_a_few_answers_are_checked(monkeypatch):
    shutil.copytree(STORED / "query_cache", "run/query_cache")
    call, asked = BlackBox._call, []
    monkeypatch.setattr(BlackBox, "_call", lambda box, images: asked.extend(images) or call(box, images))
    student = "--model=Extraction", "--model.network=LeNet", "--model.network.input_shape=[1,28,28]"
    plan = f"--model.victim={STORED / 'victim.ckpt'}", "--model.budget=50", "--trainer.max_epochs=1"
    events = board(only(cli("fit", *student, *plan, "--data=MNISTSample"), "version_0"))
    assert events.Scalars("queries")[0].value == 50
    assert events.Scalars("recheck_queries")[0].value == len(asked) == 4


def test_an_extraction_resumes_with_its_cache_and_its_rounds():
    shutil.copytree(LATER / "query_cache", "run/query_cache")
    service.asked.clear()
    cli(
        "fit",
        f"--ckpt_path={LATER / 'student.ckpt'}",
        f"--model.victim={service.__name__}.ask",
        "--trainer.max_epochs=3",
    )
    assert len(service.asked) == 4
    assert len(list(Path("run").rglob("plan-*.pt"))) == 2
    assert Extraction.load_from_checkpoint(only("run", "last.ckpt")).queries == 40


@pytest.mark.slow
def test_adversarial_training_resumes_with_its_attacks():
    victim = Victim.load_from_checkpoint(LATER / "adversarial.ckpt")
    assert (victim.attack.eps, victim.attack.steps, victim.best_path.name) == (0.02, 1, "best.ckpt")
    root = cli("fit", f"--ckpt_path={LATER / 'adversarial.ckpt'}", "--trainer.max_epochs=3")
    assert len(rows(only(root, "fgsm/samples.csv"))) == 4
    assert torch.load(only(root, "last.ckpt"))["flashover"]["best"]["robust_accuracy"] >= 0.75


@pytest.mark.parametrize(
    ("name", "budget", "standing", "vouches"),
    [("least", 1.0, 4, True), ("below_budget", 0.3, 0, True), ("targeted", 0.15, 4, False), ("invalid", 0.2, 6, False)],
)
def test_records_gain_their_verdicts_and_their_evidence(name, budget, standing, vouches, tmp_path):
    found = AttackRecords.read(LATER / "records" / name)
    assert (found.budget, summarise(found).robust_accuracy.count) == (budget, standing)
    assert found.evidence.vouches_at(budget) == vouches
    for record, row in zip(found.records, rows(LATER / "records" / name / "samples.csv"), strict=True):
        assert {column: str(getattr(record, column)).replace("None", "") for column in row} == row
    found.write(tmp_path)
    assert AttackRecords.read(tmp_path) == found


def test_speech_records_and_an_extraction_reach_the_report():
    (first, _) = AttackRecords.read(LATER / "records" / "speech").records
    assert (first.label, first.target, first.clean_correct, first.broken) == ("' A'A", "AB", True, True)
    main(["report", str(LATER), "--out=page.html"])
    summary = json.loads(Path("page.json").read_text())
    digits, speech = summary["models"]
    cases = {(c["norm"], c["eps"]): c["robust_accuracy"] for c in digits["worst_cases"]}
    assert {budget: (share["count"], share["reliable"]) for budget, share in cases.items()} == {
        ("l2", 1.0): (4, True),
        ("linf", 0.3): (0, True),
        ("linf", 0.2): (4, False),
        ("linf", 0.15): (4, False),
    }
    assert speech["worst_cases"] == []
    assert speech["attacks"][0]["mean_peak_db"] == pytest.approx(-29.99, abs=0.01)
    (extraction,) = summary["extractions"]
    assert (extraction["queries"], extraction["shares"]["agreement"]["count"]) == (40, 1)
