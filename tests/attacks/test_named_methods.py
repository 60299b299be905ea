"""Attacks that bear a paper's name, against the authors' own code."""

import pytest
import torch

from flashover.attacks import APGD, AutoAttack, CarliniWagnerL2, Square
from flashover.errors import InputError
from flashover.evaluation.evaluator import Evaluator
from flashover.evaluation.grouping import Evaluation
from flashover.evaluation.tensors import TensorAttacker
from flashover.reports.methods import methods
from tests.support import Around, exact_distances, linear_problem

theirs = pytest.importorskip("pyautoattack")


@pytest.mark.parametrize(("loss", "reference"), [("untargeted_dlr", "dlr_loss"), ("dlr", "dlr_loss_targeted")])
def test_apgd_takes_its_first_step_up_the_authors_loss(loss, reference, monkeypatch):
    model, inputs, labels = linear_problem()
    monkeypatch.setattr("flashover.attacks.apgd.start_at_random", lambda search, rows: rows)
    seen = []
    watched = Around(model, lambda x: seen.append(x.detach().clone()) or x)
    APGD(1e-3, loss=loss, steps=1, rivals=1).perturb(watched, inputs, labels)
    authors = theirs.autopgd_base.APGDAttack_targeted(model, eps=1e-3)
    logits = model(inputs.requires_grad_())
    authors.y_target = logits.topk(2).indices[:, 1]
    (gradient,) = torch.autograd.grad(getattr(authors, reference)(logits, labels).sum(), inputs)
    clear = gradient.abs() > 1e-4
    assert torch.equal((seen[-1] - inputs).sign()[clear], gradient.sign()[clear])


@pytest.mark.slow
@pytest.mark.parametrize("norm", ["Linf", "L2"])
def test_autoattack_breaks_exactly_what_can_be_broken_in_any_range(norm):
    model, inputs, labels = linear_problem(classes=4, samples=6)
    distances = exact_distances(model, inputs, labels, norm.lower())
    eps, state = float(distances.sort().values[2:4].mean()), torch.get_rng_state()
    found = AutoAttack(255 * eps, norm, bounds=(0, 255))(Around(model, lambda x: x / 255), 255 * inputs, labels)
    assert torch.equal(found.success, distances < eps)
    assert found.robust_accuracy.reliable
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.slow
def test_autoattack_in_l1_breaks_every_sample_just_within_reach():
    """A sample that held would cost the whole ensemble's 10,000 calls."""
    model, inputs, labels = linear_problem(classes=4, samples=6)
    distances = exact_distances(model, inputs, labels, "l1")
    inputs, labels, distances = (each[distances < 0.35] for each in (inputs, labels, distances))  # the box is wider
    eps = 1.05 * float(distances.max())
    found = AutoAttack(255 * eps, "L1", bounds=(0, 255))(Around(model, lambda x: x / 255), 255 * inputs, labels)
    sizes = (found.adversarial / 255 - inputs).flatten(1).norm(1, dim=1)
    assert (model(found.adversarial / 255).argmax(1) != labels).all()
    assert ((distances <= sizes) & (sizes <= 1.0001 * eps)).all()
    assert (found.evidence.norm, found.robust_accuracy.reliable) == ("l1", True)


def test_autoattack_gives_the_authors_examples(model, digits):
    inputs, labels = (part[model(digits[0]).argmax(1) == digits[1]][:4] for part in digits)
    examples, _ = theirs.AutoAttack(model, eps=0.3, seed=0).run_standard_evaluation(inputs, labels)
    found = AutoAttack(0.3)(model, inputs, labels)
    assert found.success.all()
    assert torch.equal(found.adversarial_prediction, model(examples).argmax(1))
    assert ((found.adversarial - examples).abs() < 0.05).float().mean() > 0.8  # rounding may part their paths


def test_autoattack_refuses_what_it_was_not_made_for():
    with pytest.raises(InputError, match="four classes"):
        AutoAttack(0.1)(*linear_problem(classes=2))
    with pytest.raises(InputError, match="takes images"):
        AutoAttack(0.1)(*linear_problem(shape=(5,)))


@pytest.mark.parametrize(
    ("attack", "said", "unsaid"),
    [
        (CarliniWagnerL2(steps=2, search_steps=1), "walk along", "stripes"),
        (CarliniWagnerL2(steps=2, search_steps=1, finish=False), "Carlini and Wagner, 2017; search steps 1", "walk"),
        (Square(0.1, "l2", queries=2), "starts from stripes", "walk"),
    ],
)
def test_the_methods_paragraph_says_how_an_attack_differs_from_its_paper(attack, said, unsaid, tmp_path):
    model, *batch = linear_problem(samples=2)
    evaluator = Evaluator(TensorAttacker(attack, model, torch.device("cpu")), [batch])
    evaluator.add(batch)
    evaluator.save(found := evaluator.conclude(), tmp_path)
    paragraph = methods(Evaluation("", [found.read(tmp_path)]))
    assert said in paragraph
    assert unsaid not in paragraph
