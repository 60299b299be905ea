"""Masks, and ranges, budgets and whole numbers for each feature."""

from dataclasses import dataclass, replace

import pytest
import torch
from PIL import Image
from torch import nn

from flashover.attacks import (
    APGD,
    FGSM,
    PGD,
    Audit,
    BudgetAttack,
    CarliniWagnerL2,
    FunctionAttack,
    LabelOnly,
    MinimumNorm,
    Patch,
    Square,
    Szegedy,
)
from flashover.errors import InputError
from tests.support import linear_problem

LOW, HIGH = torch.tensor([18.0, 0.0, 0.0, -5.0]), torch.tensor([90.0, 2e5, 1.0, 5.0])
BUDGET = torch.tensor([2.5, 5e3, 0.05, 0.3])


@dataclass(frozen=True)
class Noise(BudgetAttack):
    """Somebody's own attack, which knows nothing of masks."""

    def search(self, search):
        def step(rows):
            rows.x = search.space.project(rows.clean + torch.randn_like(rows.clean), rows.clean)
            search.logits(rows, rows.x)

        search.run(step, search.rows(), 20)


def masked_problem():
    model, inputs, labels = linear_problem(classes=2, samples=8)
    free = torch.rand(inputs.shape) < 0.5
    slopes = (model[1].weight[0] - model[1].weight[1]).detach() * free.flatten(1)
    return model, inputs, labels, free, model(inputs).detach().diff()[:, 0].abs(), slopes


@pytest.mark.parametrize(
    "attack",
    [
        FGSM(0.2),
        PGD(1.0, "l1", steps=5),
        APGD(0.5, "l2", steps=5),
        Square(1.0, "l2", queries=20),
        CarliniWagnerL2(search_steps=1, steps=5),
        Szegedy(search_steps=1, steps=5),
        Audit(8, "l0"),
        Patch(5),
        LabelOnly(max_queries=60),
        Noise(0.3),
    ],
    ids=lambda attack: type(attack).__name__,
)
def test_masked_values_stay_bit_for_bit_in_every_query(attack):
    model, inputs, labels, free, *_ = masked_problem()
    inputs[:, :, 0], free[:, :, 0], seen = 0.4321, False, []
    labels = model(inputs).argmax(1)
    result = attack(lambda x: seen.append(x.detach()) or model(x), inputs, labels, mask=free)
    assert result.success.any()
    assert torch.equal(result.adversarial[~free], inputs[~free])
    assert (torch.cat(seen)[:, :, 0] == inputs[0, 0, 0, 0]).all()


@pytest.mark.parametrize(("norm", "dual"), [("l2", 2), ("linf", 1)])
def test_a_mask_for_each_sample_gives_the_closed_form(norm, dual):
    model, inputs, labels, free, lead, slopes = masked_problem()
    exact = lead / slopes.norm(dual, dim=1)
    assert torch.allclose(MinimumNorm(norm)(model, inputs, labels, mask=free).distance, exact, rtol=0.01, atol=1e-5)
    eps = 1.01 * float(exact.median())
    assert torch.equal(Audit(eps, norm)(model, inputs, labels, mask=free).success, exact < eps)


def test_a_mask_may_be_a_setting_or_a_picture():
    model, inputs, labels, free, *_ = masked_problem()
    Image.fromarray(free[0, 0].numpy()).save("free.png")
    expected = PGD(0.2)(model, inputs, labels, mask=free[0]).adversarial
    for attack in (PGD(0.2, mask=free[0, 0].tolist()), PGD(0.2, mask="free.png")):
        assert torch.equal(attack(model, inputs, labels).adversarial, expected)
        assert attack.evidence.norm != "linf"
    assert torch.equal(attack.perturb(model, inputs, labels)[:, ~free[0]], inputs[:, ~free[0]])


def test_examples_from_elsewhere_are_held_to_the_mask():
    model, inputs, labels, free, *_ = masked_problem()
    unmasked = FGSM(0.2)(model, inputs, labels).adversarial
    assert not FGSM(0.2).judge(model, inputs, unmasked, labels, mask=free).success.any()
    careless = FunctionAttack(lambda *a: FGSM(0.2)(*a).adversarial, 0.2, "linf")(model, inputs, labels, mask=free)
    assert torch.equal(careless.adversarial[~free], inputs[~free])
    assert not careless.robust_accuracy.reliable
    careful = FunctionAttack(lambda m, x, y, mask: FGSM(0.2)(m, x, y, mask=mask).adversarial, 0.2, "linf")
    assert careful(model, inputs, labels, mask=free).robust_accuracy.reliable


def table(samples=60):
    inputs, layer = LOW + (HIGH - LOW) * torch.rand(samples, 4), nn.Linear(4, 2).requires_grad_(False)
    inputs[:, 0].round_()
    layer.weight /= HIGH - LOW
    layer.bias -= layer(inputs).mean(0)
    labels = layer(inputs).argmax(1)
    return layer, inputs, labels, layer.weight[1 - labels] - layer.weight[labels]


@pytest.mark.parametrize(
    "make",
    [FGSM, PGD, APGD, pytest.param(Audit, marks=pytest.mark.slow), lambda eps, **k: Square(eps, queries=60, **k)],
)
@pytest.mark.parametrize(
    ("columns", "reach"),
    [({}, BUDGET), ({"whole_columns": [0], "fixed_columns": [-1]}, torch.tensor([2, 5e3, 0.05, 0]))],
)
def test_each_column_has_its_own_range_and_budget(make, columns, reach):
    layer, inputs, labels, slopes = table()
    breakable = layer((inputs + reach * slopes.sign()).clamp(LOW, HIGH)).argmax(1) != labels
    result = make(BUDGET, bounds=(LOW, HIGH), **columns)(layer, inputs, labels)
    assert 0 < breakable.sum() < len(inputs)
    assert torch.equal(result.success, breakable)
    assert ((result.adversarial - inputs).abs() <= reach * 1.0001).all()
    assert not columns or (result.adversarial[:, 0] % 1 == 0).all()


def test_a_large_range_lends_no_slack_to_a_small_budget():
    layer, inputs, labels, slopes = table()
    attack = Audit(BUDGET.tolist(), bounds=(-1e6, 1e6))
    inside = inputs + BUDGET * slopes.sign()
    assert torch.equal(attack.judge(layer, inputs, inside).success, layer(inside).argmax(1) != labels)
    inside[:, 2] += 0.001 * slopes[:, 2].sign()
    assert not attack.judge(layer, inputs, inside).success.any()


def test_the_least_change_respects_each_range():
    layer, inputs, labels, slopes = table(12)
    low, high = torch.zeros(12, 1), torch.full((12, 1), 1e12)
    for _ in range(80):  # the optimum is a clipped multiple of the slopes
        middle = (low + high) / 2
        fooled = (layer((inputs + middle * slopes).clamp(LOW, HIGH)).argmax(1) != labels)[:, None]
        low, high = low.where(fooled, middle), middle.where(fooled, high)
    exact = ((inputs + high * slopes).clamp(LOW, HIGH) - inputs).norm(dim=1)
    found = MinimumNorm(bounds=(LOW, HIGH))(layer, inputs, labels).distance
    assert torch.allclose(found, exact, rtol=0.03)
    whole = MinimumNorm(bounds=(LOW, HIGH), whole_columns=[0])(layer, inputs, labels)
    assert (whole.adversarial[:, 0] % 1 == 0).all()
    assert (whole.distance <= 1.03 * exact + 1).all()


def test_settings_survive_being_copied():
    attack = PGD(BUDGET, bounds=(LOW, HIGH), mask=[1, 1, 0, 1], whole_columns=[0])
    assert replace(attack) == attack
    assert attack.identity() != replace(attack, mask=[1, 1, 1, 0]).identity()


def test_they_run_in_graphs_on_a_card(gpu):
    layer, inputs, labels, _ = table(8)
    attack, free = PGD(BUDGET, bounds=(LOW, HIGH), whole_columns=[0], steps=20), torch.rand(8, 4) < 0.8
    expected = attack(layer, inputs, labels, mask=free).success
    assert torch.equal(attack(layer.cuda(), inputs.cuda(), labels.cuda(), mask=free).success.cpu(), expected)
    assert gpu.replays > 0
    assert gpu.failed_captures == 0


@pytest.mark.parametrize(
    ("settings", "mask", "message"),
    [
        ({"eps": [1, 2, 3]}, None, "does not broadcast"),
        ({"eps": [1, 2, 3, -1]}, None, "zero or more"),
        ({"bounds": ([0, 0], [1, 1])}, None, "do not broadcast"),
        ({"bounds": (LOW, HIGH / 2 + LOW / 2)}, None, "outside that feature's bounds"),
        ({"whole_columns": [2]}, None, "not whole numbers"),
        ({"whole_columns": [0], "levels": 256}, None, "do not go together"),
        ({"fixed_columns": [4]}, None, "4 columns"),
        ({"fixed_columns": ["age"]}, None, "indices"),
        ({}, torch.ones(3), "does not broadcast"),
        ({}, torch.full((4,), 0.5), "true or 1"),
    ],
)
def test_settings_that_do_not_fit_the_data_are_refused(settings, mask, message):
    with pytest.raises(InputError, match=message):
        PGD(**{"eps": BUDGET, "bounds": (LOW, HIGH)} | settings)(*table()[:3], mask=mask)
