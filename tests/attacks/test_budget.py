from functools import partial

import pytest
import torch
import torch.nn.functional as F

from flashover.attacks import APGD, FGSM, PGD, Audit, FunctionAttack, MinimumNorm, Square
from flashover.errors import InputError
from flashover.threats import L2
from tests.support import exact_distances, linear_problem


def test_fgsm_is_the_sign_of_the_cross_entropy_gradient(model, digits):
    inputs, labels = digits
    leaf = inputs.double().requires_grad_()
    (gradient,) = torch.autograd.grad(F.cross_entropy(model.double()(leaf), labels), leaf)
    expected = (inputs + 0.15 * gradient.sign().float()).clamp(0, 1)
    result = FGSM(0.15)(model.float(), inputs, labels)
    moved = result.success & (result.distance > 0)
    assert moved.sum() > 10
    assert ((result.adversarial - expected)[moved].abs() > 1e-6).float().mean() < 0.01


@pytest.mark.parametrize("classes", [2, 3, pytest.param(10, marks=pytest.mark.slow)])
@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("make", [Audit, lambda *a: APGD(*a, loss="margin", steps=20)], ids=["Audit", "APGD"])
def test_breaks_exactly_the_samples_that_a_linear_model_allows(make, norm, classes):
    model, inputs, labels = linear_problem(classes, samples=40)
    exact = exact_distances(model, inputs, labels, norm)
    eps = float(exact.mean())
    result, clear = make(eps, norm)(model, inputs, labels), (exact / eps - 1).abs() > 0.01
    assert torch.equal(result.success[clear], (exact < eps)[clear])


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize(
    ("make", "slack"),
    [
        (FGSM, 1.02),
        (PGD, 1.05),
        (APGD, 1.02),
        (lambda *a: APGD(*a, loss="dlr"), 1.02),
        (lambda *a: Square(*a, 1000), 1.6),
    ],
)
@pytest.mark.parametrize("targeted", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_two_classes_fall_just_past_the_optimum(make, slack, norm, targeted):
    model, inputs, labels = linear_problem(classes=2, samples=30)
    exact = exact_distances(model, inputs, labels, norm)
    eps = float(exact.median())
    result = make(eps, norm)(model, inputs, labels, 1 - labels if targeted else None)
    assert result.success[exact < eps / slack].all()
    assert not result.success[exact > eps].any()


@pytest.mark.parametrize("shape", [(37,), (5, 6), (3, 7, 5), (2, 3, 4, 4)])
@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.slow
def test_square_takes_any_shape_and_no_gradient(shape, norm):
    model, inputs, labels = linear_problem(classes=2, samples=8, shape=shape)
    eps = 2 * float(exact_distances(model, inputs, labels, norm).max())
    result = Square(eps, norm, queries=500)(lambda x: model(x).detach(), inputs, labels)
    assert result.success.all()
    assert result.notes == ()


@pytest.mark.slow
@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.1), ("l2", 1.4)])
def test_audit_breaks_whatever_the_others_do(norm, eps, model, digits):
    """They get a slightly smaller budget, since a sample on the very edge falls or stands by rounding."""
    inputs, labels, inside = digits[0][:24], digits[1][:24], 0.98 * eps
    others = [PGD(inside, norm, restarts=2), APGD(inside, norm, "dlr", steps=30, rivals=3), Square(inside, norm, 300)]
    broken = [attack(model, inputs, labels).success for attack in others]
    broken = torch.stack([*broken, MinimumNorm(norm)(model, inputs, labels).distance < inside]).any(0)
    assert 2 < broken.sum() < 23
    assert Audit(eps, norm)(model, inputs[broken], labels[broken]).success.all()


def test_broken_samples_leave_early(model, digits):
    result = PGD(0.1, steps=100)(model, *digits)
    assert result.queries[~result.success].min() >= 100
    assert result.queries[result.success].float().mean() < 60


@pytest.mark.parametrize("eps", [0.01, 0.03, 0.1])
@pytest.mark.parametrize("make", [partial(Audit, effort=0.1), lambda eps, norm: PGD(eps, norm, 1, 2 * eps, 1, False)])
@pytest.mark.slow
def test_rounding_loses_no_example_of_a_large_input_at_a_small_budget(make, eps):
    """Halving a step leaves half of the values on a tie, and all of those may round outward."""
    generator = torch.Generator().manual_seed(0)
    clean = 0.6 + 0.3 * torch.rand(20, 3 * 64 * 64, generator=generator)
    for one in clean[:, None]:
        way = F.normalize(torch.randn(one.shape, generator=generator))
        assert make(eps, "l2")(lambda x, one=one, way=way: F.linear(x - one, way) - eps / 2, one).success


def test_examples_that_stray_outside_the_budget_leave_no_figure_to_trust():
    class Loose(L2):
        def project(self, delta, radius):
            return super().project(delta, 2 * radius)

    model, inputs, labels = linear_problem()
    eps = float(exact_distances(model, inputs, labels).median())
    assert PGD(eps, L2())(model, inputs, labels).robust_accuracy.reliable
    assert not PGD(eps, Loose())(model, inputs, labels).robust_accuracy.reliable


def test_a_budget_of_zero_leaves_the_clean_accuracy(model, digits):
    result = PGD(0.0, steps=2)(model, *digits)
    assert result.robust_accuracy == result.clean_accuracy


def test_apgd_judges_its_last_iterate():
    """Its first step has twice the budget's length, so from any start it ends in the best corner of a linear model."""
    model, inputs, labels = linear_problem(classes=2, samples=30)
    exact = exact_distances(model, inputs, labels, "linf")
    eps = float(exact.sort().values[14:16].mean())
    assert torch.equal(APGD(eps, steps=1)(model, inputs, labels).success, exact < eps)


def test_an_outside_attack_gives_a_curve_only_if_it_is_said_to_minimise():
    model, inputs, labels = linear_problem(classes=2)

    def far(network, x, y):
        return PGD(0.3, steps=1, step_size=1)(network, x, y).adversarial

    with pytest.raises(InputError, match="minimises"):
        FunctionAttack(far, norm="linf")(model, inputs, labels).accuracy_at(0.1)
    assert FunctionAttack(far, norm="linf", minimises=True)(model, inputs, labels).accuracy_at(0.31).count == 0


@pytest.mark.slow
@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.09), ("l2", 1.2)])
def test_more_effort_keeps_every_example_that_less_has_found(norm, eps, model, digits):
    inputs, labels = (part[:12] for part in digits)
    quick, *others = results = [Audit(eps, norm, effort=effort)(model, inputs, labels) for effort in (0.1, 1, 3)]
    assert 0 < quick.success.sum() < len(inputs)
    assert quick.queries.float().mean() < 35
    for less, more in zip(results, others, strict=False):
        assert torch.equal(more.adversarial[less.success], less.adversarial[less.success])
        assert (more.queries[~more.success] > less.queries[~more.success]).all()


def test_audit_spends_its_restarts_on_a_loss_with_plateaus_and_not_on_a_smooth_one():
    def calls(steepness):
        weights = torch.randn(256, 64, generator=torch.Generator().manual_seed(0)).sign()

        def model(x):
            units = torch.tanh(steepness * (x - 0.5) @ weights) / min(1, 2 * steepness)
            return units @ torch.tensor([[0, 1 / 64]]).expand(64, 2) + torch.tensor([2, 0])

        inputs = 0.4 + 0.2 * torch.rand(8, 256, generator=torch.Generator().manual_seed(1))
        result = Audit(0.05)(model, inputs, torch.zeros(8, dtype=torch.long))
        assert not result.success.any()
        return result.queries.float().median()

    assert calls(0.001) < 50 < 200 < calls(5)


@pytest.mark.slow
@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
def test_the_search_for_near_misses_keeps_to_the_budget_and_the_mask(norm):
    net, inputs, labels = linear_problem(samples=4)
    free = torch.rand_like(inputs) < 0.7
    least = MinimumNorm(norm)(net, inputs, labels, mask=free).distance
    result = Audit(0.97 * float(least.min()), norm, effort=3)(net, inputs, labels, mask=free)
    assert not result.success.any()
    assert result.queries[least.argmin()] > result.queries[least.argmax()] + 1500
