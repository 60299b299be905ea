"""The result, the callback, the report and the gate give one figure."""

import json
import math
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from flashover.attacks import FGSM, PGD, AttackResult, FunctionAttack, MinimumNorm
from flashover.callbacks import AttackCallback, attack
from flashover.cli import main
from flashover.errors import InputError
from flashover.evaluation.evaluator import Evaluator
from flashover.evaluation.records import AttackRecords, Record
from flashover.evaluation.summary import summarise
from flashover.evaluation.tensors import TensorAttacker
from flashover.goals import Classification, Goal
from flashover.metrics import Evidence
from flashover.reports.page import Report
from flashover.reports.tables import summary_table
from tests.callbacks.test_attack_callback import Theirs, loader, midway, run
from tests.support import Around, linear_problem, only


def test_a_budget_attack_gives_a_figure_at_its_own_budget_and_no_other():
    model, inputs, labels = linear_problem()
    result = PGD(0.02)(model, inputs, labels)
    assert result.accuracy_at(0.02).count == result.robust_accuracy.count == (~result.success).sum() < 24
    assert result.accuracy_at(0).count == 24
    for eps in (0.01, 0.03):
        with pytest.raises(InputError, match=r"searched L∞ 0\.02"):
            result.accuracy_at(eps)


def test_the_rounding_of_large_inputs_loses_no_example():
    model, inputs, labels = linear_problem(classes=2)
    model, inputs, bounds = Around(model, lambda x: x - 1000), inputs + 1000, (1000, 1001)
    made = FGSM(0.1, bounds=bounds)(model, inputs, labels).adversarial
    result = MinimumNorm("linf", bounds=bounds).judge(model, inputs, inputs + 0.1004 * (made - inputs).sign(), labels)
    assert result.success.all()
    assert (result.distance > 0.1004 * (1 + 1e-5)).all()  # as float32 has it
    assert (result.accuracy_at(0.1004).count, result.accuracy_at(0.1).count) == (0, 24)


@settings(max_examples=12, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    steps=st.lists(st.integers(0, 9), min_size=1, max_size=12),
    wrong=st.sets(st.integers(0, 11), max_size=3),
    bounds=st.sampled_from([(0.0, 1.0), (0.0, 255.0), (-3.0, 2.0), (500.0, 501.0)]),
    budget=st.integers(1, 8),
    has_budget=st.booleans(),
    batch_size=st.integers(1, 5),
)
def test_all_give_the_true_figure(steps, wrong, bounds, budget, has_budget, batch_size):
    """Each sample needs a known number of steps, so many lie exactly on the budget. With 9, the attack fails."""
    low, step = bounds[0], (bounds[1] - bounds[0]) / 30
    inputs = low + step * torch.tensor([[15.0 - count - 1, number] for number, count in enumerate(steps)])
    labels, eps = torch.tensor([int(number in wrong) for number in range(len(steps))]), budget * step
    model = Around(torch.nn.Identity(), after=lambda x: ((x[:, :1] - low) / step - 14.5) * torch.tensor([0.0, 1.0]))

    def to_the_boundary(model, x, y):
        needed = (15 - (x[:, 0] - low) / step).round()
        reachable = needed <= (budget if has_budget else 9)
        return x + torch.stack([step * needed * reachable, 0 * needed], 1)

    method = FunctionAttack(to_the_boundary, eps if has_budget else None, "linf", minimises=True, bounds=bounds)
    truth = sum(count + 1 > budget and number not in wrong for number, count in enumerate(steps))
    reliable = has_budget or all(count < 9 or number in wrong for number, count in enumerate(steps))
    figure = method(model, inputs, labels).accuracy_at(eps)
    assert (figure.count, figure.total, figure.reliable) == (truth, len(steps), reliable)

    root, batches = tempfile.mkdtemp(dir="."), loader(inputs, labels, batch_size)
    with mock.patch.object(attack, "show"), mock.patch.object(Report, "html", return_value=""):  # drawing is slow
        logged = run(
            Theirs(model), batches, AttackCallback(method, "a", eps=eps), root=root, logger=False
        ).callback_metrics
        assert logged["test/a/robust_accuracy"] == pytest.approx(figure.value)
        assert logged["test/a/unreliable"] == (not reliable)
        for least, expected in ((figure.value, 0 if reliable else 2), (min(1, figure.value + 0.01), 1))[
            : 1 + (figure.value < 1)
        ]:
            try:
                main(["report", root, f"--eps={eps}", f"--min_robust_accuracy={least}"])
                status = 0
            except SystemExit as stop:
                status = stop.code
            assert status == expected
    (summary,) = json.loads(Path(root, "report.json").read_text())["models"]
    for found in (summary["worst_cases"][0]["robust_accuracy"], summary["attacks"][0]["robust_accuracy"]):
        assert (found["count"], found["samples"], found["reliable"]) == (truth, len(steps), reliable)


@dataclass(frozen=True)
class AnyTag(Goal):
    """Each output is a tag of its own, and a label is a row of them."""

    def anchors(self, given, scores, what):
        return given

    def predict(self, scores):
        return (scores > 0).long()

    def margin(self, scores, anchor):
        return (scores * (1 - 2 * anchor)).amax(1, keepdim=True)


def test_a_goal_of_ones_own_has_its_own_worst_case():
    model, inputs, labels = linear_problem(classes=3)
    lengths = model[1].weight.data.abs().sum(1)  # made equal, so that the least margin is the nearest boundary
    model[1].weight.data /= lengths[:, None] / 50
    model[1].bias.data /= lengths / 50
    tags, distances = (model(inputs) > 0).long(), (model(inputs).abs() / model[1].weight.abs().sum(1)).amin(1).detach()
    eps = midway(distances, 12)
    run(Theirs(model), loader(inputs, tags), AttackCallback(MinimumNorm("linf", goal=AnyTag()), "tags", eps=eps))
    for name, goal in (("plain", None), ("named", Classification())):
        run(Theirs(model), loader(inputs, labels), AttackCallback(FGSM(eps, goal=goal), name))
    cases = [case for own in Report([Path()]).worst_cases.values() for case in own]
    assert [case.budget.goal for case in cases] == ["AnyTag()", ""]
    assert cases[0].robust_accuracy.count == 12
    assert AttackRecords.read(only(".", "tags")).records[0].label == tags[0].tolist()


def test_an_exported_png_that_fools_the_model_is_a_known_failure():
    extras = [{"png_success": found, "png_distance": "0.1"} for found in (True, "True", "False")]
    records = [Record(n, 0, 0, 0, False, math.inf, 1, True, False, extra=extra) for n, extra in enumerate(extras)]
    assert summarise(AttackRecords("a", "test", Evidence("linf", 0.1), records=records)).robust_accuracy.count == 1


@pytest.mark.parametrize("width", [3, 500])
def test_labels_may_be_rows_and_the_norm_any_name(width, tmp_path):
    """Predictions here never equal the labels, so only the verdicts can give the figures."""

    class Rows(TensorAttacker):
        def result(self, inputs, labels, targets, indices, mask):
            broken = inputs[:, 0] > 0.5
            verdicts = broken, torch.where(broken, 0.1, math.inf), torch.ones(len(inputs)).long()
            return AttackResult(
                inputs, *verdicts, labels, labels + 0.5, labels - 1, broken | True, broken, self.evidence
            )

    attacker = Rows(FGSM(0.1), torch.nn.Identity(), torch.device("cpu"))
    attacker.evidence = replace(attacker.evidence, norm="$mine")
    batches = [(torch.tensor([[0.1], [0.2], [0.9]]), torch.rand(3, width))]
    evaluator = Evaluator(attacker, batches, stop_at_chance=True)
    evaluator.add(batches[0])
    evaluator.save(evaluator.conclude(), tmp_path / "test" / "rows")
    found = AttackRecords.read(tmp_path / "test" / "rows")
    assert (summarise(found).clean_accuracy.count, summarise(found).robust_accuracy.count) == (3, 2)
    assert found.evidence == Evidence("$mine", 0.1)
    assert "$mine 0.1" in summary_table([found])
    assert "at $mine 0.1: 66.7%" in Report([tmp_path]).html()
