from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

import flashover
from flashover.attacks import (
    APGD,
    PGD,
    Audit,
    CarliniWagnerL2,
    FunctionAttack,
    LabelOnly,
    MinimumNorm,
    Patch,
    Service,
    Square,
)
from flashover.callbacks import AttackCallback
from flashover.errors import InputError
from flashover.evaluation.evaluator import Evaluator, feed
from flashover.evaluation.grouping import evaluations
from flashover.evaluation.tensors import TensorAttacker
from flashover.goals import TopK
from tests.support import Around, linear_problem


class Counting(nn.Module):
    """Knows each sample by its first value, which attacks are told to leave alone, as probes nearly do."""

    def __init__(self, model, inputs, gradients=True):
        super().__init__()
        self.model, self.gradients, self.marks = model, gradients, inputs[:, 0, 0, 0].clone()
        self.asked = [0] * len(inputs)

    def forward(self, x):
        for sample in (x[:, 0, 0, :1] - self.marks).abs().argmin(1).tolist():
            self.asked[sample] += 1
        return self.model(x) if self.gradients else self.model(x).detach()


def marked_problem(samples=5):
    model, inputs, _ = linear_problem(samples=samples)
    inputs[:, 0, 0, 0] = torch.linspace(0, 1, samples)
    return model, inputs, model(inputs).argmax(1)


@pytest.mark.parametrize(
    ("attack", "gradients"),
    [
        (PGD(0.01, steps=10), False),
        (APGD(0.01, loss="margin"), True),
        (Audit(0.01), True),
        (Audit(0.05, "l2"), False),
        (Square(0.01), False),
        (MinimumNorm(), True),
        (MinimumNorm("l0", goal=TopK(9)), True),
        (CarliniWagnerL2(), True),
        (Patch(1), False),
        (LabelOnly(), False),
    ],
    ids=lambda value: type(value).__name__,
)
def test_no_sample_is_asked_about_more_often(attack, gradients):
    model, inputs, labels = marked_problem()
    counting = Counting(model, inputs, gradients)
    result = replace(attack, max_queries=30, fixed_columns=[0], without=["surrogates"])(counting, inputs, labels)
    assert (torch.tensor(counting.asked) <= result.queries).all()
    assert 28 < result.queries.max() <= 30
    assert torch.equal(model(result.adversarial).argmax(1) != labels, result.success)
    assert isinstance(attack, LabelOnly) != any("max_queries" in doubt for doubt in result.evidence.doubts)


def test_a_limit_that_is_not_reached_changes_nothing():
    model, inputs, labels = marked_problem()
    free, limited = (PGD(0.03, steps=10, max_queries=n)(model, inputs, labels) for n in (None, 100))
    assert torch.allclose(free.adversarial, limited.adversarial)
    assert limited.robust_accuracy.reliable


def test_the_size_of_the_batch_costs_a_sample_nothing():
    model, inputs, labels = linear_problem(samples=1100, shape=(8,))
    few, many = (Square(0.1, max_queries=12)(model, inputs[:n], labels[:n]) for n in (9, 1100))
    assert torch.equal(few.queries, many.queries[:9])


@pytest.mark.slow
def test_a_limit_holds_on_a_card(gpu):
    model, inputs, labels = marked_problem()
    result = Audit(0.01, max_queries=40)(model.cuda(), inputs.cuda(), labels.cuda())
    assert result.queries.max() == 39
    assert gpu.replays == 0


def test_what_cannot_keep_to_a_limit_is_refused():
    model, inputs, labels = marked_problem()
    greedy = FunctionAttack(lambda m, x, y: [m(x) for _ in range(99)] and x, max_queries=50)
    for call, message in (
        (lambda: PGD(0.1, max_queries=2)(model, inputs), "examining this model takes more"),
        (lambda: PGD(0.1, max_queries=500)(Around(model, lambda x: x + torch.rand_like(x)), inputs), "random"),
        (lambda: greedy(model, inputs), "outside attack"),
        (lambda: PGD(0.1, max_queries=50).perturb(model, inputs, labels), "perturb"),
        (lambda: AttackCallback(PGD(0.1, max_queries=50), export_png=True), "export_png"),
        (lambda: AttackCallback(PGD(0.1, max_queries=50), target="all"), "choose one `target`"),
        (lambda: PGD(0.1, max_queries=0), "max_queries"),
    ):
        with pytest.raises(InputError, match=message):
            call()


def evaluated(attack, model, batch, **options):
    evaluator = Evaluator(TensorAttacker(attack, model, torch.device("cpu"), **options), [batch], root=Path())
    feed([evaluator], [batch])
    return evaluator, evaluator.conclude()


@pytest.mark.parametrize("target", [None, "least_likely"])
def test_an_evaluation_asks_nothing_beyond_the_limit(target):
    model, inputs, labels = marked_problem()
    counting, attack = Counting(model, inputs, False), Square(0.001, max_queries=20, fixed_columns=[0])
    evaluator, found = evaluated(attack, counting, (inputs, labels), target=target)
    evaluator.save(found, Path("run"))
    assert all(asked <= record.queries <= 20 for asked, record in zip(counting.asked, found.records, strict=True))
    assert max(counting.asked) >= 19


def test_a_model_that_names_classes_is_pushed_to_a_target():
    model, inputs, labels = linear_problem(classes=3, samples=6)
    service = Flaky(model)
    found = evaluated(LabelOnly(max_queries=40), service, (inputs, labels), target=1)[1]
    assert [record.index for record in found.records] == (labels != 1).nonzero()[:, 0].tolist()
    assert {record.adversarial_prediction for record in found.records} == {1}
    assert service.answered <= 40 * len(found.records) + (labels == 1).sum()


def test_a_limited_run_resumes_only_if_the_model_repeats_its_answers():
    model, inputs, labels = marked_problem()
    attack, first, again = LabelOnly(max_queries=30), Flaky(model), Flaky(model)
    expected = evaluated(attack, first, (inputs, labels))[1].records
    assert evaluated(attack, again, (inputs, labels))[1].records == expected
    assert again.answered == 2 * len(inputs)
    other = evaluated(attack, Flaky(lambda x: -model(x)), (inputs, labels))[1]
    assert not any(record.clean_correct for record in other.records)


def test_two_services_that_were_not_probed_stay_two_models():
    model, inputs, labels = marked_problem()
    for out in ("one", "two"):
        flashover.audit(service := Flaky(model), (inputs, labels), 0.001, max_queries=20, out=out, progress=False)
        assert service.answered <= 20 * len(inputs)
    assert len(evaluations([Path("one"), Path("two")])) == 2


class Flaky:
    def __init__(self, model, fails_after=None):
        self.model, self.fails_after, self.answered = model, fails_after, 0

    def __call__(self, images):
        if self.fails_after is not None and self.answered >= self.fails_after:
            raise ConnectionError
        self.answered += len(images)
        return self.model(images).argmax(1).tolist()


def test_a_service_that_fails_is_paid_for_nothing_twice():
    model, inputs, _ = marked_problem()
    attack, sound, flaky = LabelOnly(max_queries=60), Flaky(model), Flaky(model, 150)
    expected = attack(sound, inputs)
    with pytest.raises(ConnectionError) as failure:
        attack(flaky, inputs)
    (path,) = Path().glob("answers-*.jsonl")
    assert path.name in failure.value.__notes__[0]
    with path.open("a") as file:
        file.write('\n{"inputs": ["cut sh')
    flaky.fails_after = None
    assert torch.equal(attack(Service(flaky, path), inputs).adversarial, expected.adversarial)
    assert flaky.answered == sound.answered
    attack(Service(flaky, path), inputs)
    assert flaky.answered == sound.answered


def test_a_file_of_another_kind_is_left_alone():
    Path("notes.txt").write_text("mine")
    with pytest.raises(InputError, match="no file of answers"):
        Service(print, "notes.txt")
    assert Path("notes.txt").read_text() == "mine"
