"""The files in format_1/ were written by Flashover 0.1.0, and must go on opening."""

import json
import shutil
from pathlib import Path

import pytest

from flashover.cli import main
from flashover.lightning_modules.extraction.black_box import BlackBox
from flashover.reports import AttackRecords
from tests.support import REPOSITORY, board, cli, only, rows

STORED = REPOSITORY / "tests" / "format_1"


def test_the_checkpoint_is_tested_as_before_and_its_records_pair_with_new_ones():
    root = cli(
        "test", f"--ckpt_path={STORED / 'victim.ckpt'}", "--attacks+=PGD", "--attacks.eps=0.05", "--max_samples=20"
    )
    old, new = AttackRecords.read(STORED / "records"), AttackRecords.read(only(root, "pgd"))
    assert old.settings["weights_digest"] == new.settings["weights_digest"]
    for column in ("index", "input_digest", "clean_prediction", "success"):
        assert [getattr(r, column) for r in old.records] == [getattr(r, column) for r in new.records]
    main(["report", str(STORED / "records"), str(root), "--out=page.html"])
    (model,) = json.loads(Path("page.json").read_text())["models"]
    assert model["worst_cases"][0]["robust_accuracy"]["count"] == sum(
        row["success"] == "False" for row in rows(STORED / "records" / "samples.csv")
    )


def test_the_checkpoint_resumes():
    root = cli("fit", f"--ckpt_path={STORED / 'victim.ckpt'}", "--trainer.max_epochs=3")
    (accuracy,) = board(only(root, "version_0")).Scalars("val/accuracy")
    assert accuracy.value > 0.8


def test_no_answer_in_the_query_cache_is_paid_for_again(monkeypatch):
    shutil.copytree(STORED / "query_cache", "run/query_cache")
    monkeypatch.setattr(BlackBox, "_call", lambda *_: pytest.fail("the victim was asked"))
    student = "--model=Extraction", "--model.network=LeNet", "--model.network.input_shape=[1,28,28]"
    plan = f"--model.victim={STORED / 'victim.ckpt'}", "--model.budget=50", "--trainer.max_epochs=1"
    root = cli("fit", *student, *plan, "--data=MNISTSample")
    assert board(only(root, "version_0")).Scalars("queries")[0].value == 50
