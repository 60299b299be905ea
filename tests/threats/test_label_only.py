import copy

import pytest
import torch

from flashover.attacks import PGD, Audit, LabelOnly, MinimumNorm, Square
from flashover.errors import InputError
from tests.support import exact_distances, linear_problem


def problem(classes=2, shape=(1, 4, 4)):
    model, inputs, labels = linear_problem(classes, samples=6, shape=shape)
    return model, lambda x: model(x).argmax(1), inputs, labels


@pytest.mark.parametrize(("norm", "slack"), [("l2", 1.1), ("linf", 1.2)])
@pytest.mark.slow
def test_classes_alone_lead_to_the_closed_form(norm, slack):
    model, ask, inputs, labels = problem()
    result = LabelOnly(norm, max_queries=600)(ask, inputs, labels)
    ratio = result.distance / exact_distances(model, inputs, labels, norm)
    assert 0.999 < ratio.min() <= ratio.max() < slack
    assert torch.equal(result.adversarial_prediction, ask(result.adversarial))
    assert result.queries.max() <= 600


def test_a_tensor_an_array_and_a_list_are_the_same_answer():
    _, ask, inputs, labels = problem(classes=5)
    forms = ask, lambda x: ask(x).numpy(), lambda x: ask(x).tolist(), lambda x: list(ask(x).int().numpy())
    first, *others = (LabelOnly(max_queries=40)(form, inputs, labels).distance for form in forms)
    assert first.isfinite().all()
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.slow
def test_a_good_surrogate_saves_queries_and_a_bad_one_costs_few():
    model, ask, inputs, labels = problem(shape=(1, 12, 12))
    near, unlike = copy.deepcopy(model), linear_problem(2, shape=(1, 12, 12), seed=1)[0]
    near[1].weight.data += 0.3 * torch.randn_like(near[1].weight)
    alone, helped, misled = (
        (LabelOnly(surrogate=s, max_queries=n)(ask, inputs, labels).distance / exact_distances(model, inputs, labels))
        for s, n in ((None, 400), (near, 130), (unlike, 400))
    )
    assert helped.mean() < min(1.2, alone.mean())
    assert misled.mean() < 1.25 * alone.mean()


def test_audit_chooses_it_for_a_function_that_names_classes():
    model, ask, inputs, labels = problem()
    exact = exact_distances(model, inputs, labels, "linf")
    result = Audit(eps := 1.2 * float(exact.max()))(ask, inputs, labels)
    assert result.success.all()
    assert (result.adversarial - inputs).abs().max() <= eps * 1.0001
    assert "only classes" in str(result)


@pytest.mark.parametrize("attack", [PGD(0.1), Square(0.1), MinimumNorm(), Audit(3, "l0")])
def test_an_attack_that_needs_scores_refuses_classes(attack):
    with pytest.raises(InputError, match=r"LabelOnly|verdicts"):
        attack(*problem()[1:])


def test_answers_that_are_no_classes_are_refused():
    *_, inputs, labels = problem()
    for bad, message in (
        (lambda x: ["cat"] * len(x), "class index"),
        (lambda x: torch.randint(2, (len(x),)), "random"),
    ):
        with pytest.raises(InputError, match=message):
            LabelOnly()(bad, inputs, labels)
    with pytest.raises(InputError, match="not 'l1'"):
        LabelOnly("l1")


@pytest.mark.slow
def test_it_runs_on_a_card(gpu):
    model, ask, inputs, labels = problem()
    exact, surrogate = exact_distances(model, inputs, labels), copy.deepcopy(model)
    model.cuda()
    found = LabelOnly(surrogate=surrogate, max_queries=150)(ask, inputs.cuda(), labels.cuda()).distance.cpu()
    assert torch.allclose(found, exact, rtol=0.1)
    assert gpu.failed_captures == 0


def test_audit_steers_by_a_named_surrogate_and_judges_by_the_classes():
    model, ask, inputs, labels = problem(classes=3)
    eps = 1.05 * float(exact_distances(model, inputs, labels, "linf").max())
    result = Audit(eps, surrogate=copy.deepcopy(model))(ask, inputs, labels)
    assert (ask(result.adversarial) != labels).all()
    assert result.queries.max() < 200
