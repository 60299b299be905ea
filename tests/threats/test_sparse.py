"""L1, L0 and patches, against what a greedy choice of pixels does to a linear model."""

import pytest
import torch
import torch.nn.functional as F

from flashover.attacks import APGD, FGSM, PGD, Audit, MinimumNorm, Patch, Square
from flashover.errors import InputError
from flashover.threats import L0
from tests.support import Around, linear_problem


def problem(samples=8, shape=(3, 5, 5), lead=10):
    """Also the lead of the right class, and what each value can take off it, with the room that that needs."""
    model, inputs, _ = linear_problem(classes=2, samples=samples, shape=shape)
    model[1].bias.data[0] += lead
    inputs = (
        inputs + torch.rand(samples, 1, 1, 1) * 0.1 * (model[1].weight[0] - model[1].weight[1]).view(shape)
    ).clamp(0, 1)
    inputs = inputs.detach()
    slope = (model[1].weight[1] - model[1].weight[0]).detach().view(shape)
    room = (slope > 0).float() - inputs
    return model, inputs, -model(inputs).detach().diff(), slope * room, room.abs()


def fewest(gains, lead):
    return (gains.flatten(1).sort(1, descending=True).values.cumsum(1) <= lead).sum(1) + 1.0


def least_l1(lead, gains, room):
    slopes, order = (gains / room.clamp_min(1e-9)).flatten(1).sort(1, descending=True)
    gains = gains.flatten(1).gather(1, order)
    return ((lead - gains.cumsum(1) + gains).clamp_min(0).minimum(gains) / slopes.clamp_min(1e-9)).sum(1)


def without_gradients(model):
    return Around(model, after=lambda z: z.detach())


@pytest.mark.parametrize("levels", [None, 256])
@pytest.mark.parametrize("norm", ["l0", "l0-values"])
def test_the_fewest_changes_are_found(norm, levels):
    model, inputs, *_ = problem()
    inputs = (255 * inputs).round() / 255
    slope = (model[1].weight[1] - model[1].weight[0]).detach().view(3, 5, 5)
    gains, lead = slope * ((slope > 0).float() - inputs), -model(inputs).detach().diff()
    result = MinimumNorm(norm, levels=levels)(model, inputs)
    changed = result.adversarial != inputs
    assert torch.equal(result.distance, fewest(gains.sum(1) if norm == "l0" else gains, lead))
    assert torch.equal(result.distance, (changed.any(1) if norm == "l0" else changed).flatten(1).sum(1).float())


@pytest.mark.slow
def test_an_audit_in_l0_breaks_exactly_what_can_be_broken():
    model, inputs, lead, gains, _ = problem()
    exact = fewest(gains.sum(1), lead)
    assert torch.equal(Audit(eps := float(exact.min()), "l0")(model, inputs).success, exact <= eps)
    assert exact.max() > eps


@pytest.mark.parametrize(("make", "slack"), [(PGD, 1.05), (APGD, 1.02), (Audit, 1.01)])
def test_l1_budgets_use_the_box(make, slack):
    model, inputs, lead, gains, room = problem()
    exact = least_l1(lead, gains, room)
    eps = slack * 1.001 * float(exact.max() if make is Audit else exact.median())
    success = make(eps, "l1")(model, inputs).success
    assert success[exact < eps / slack].all()
    assert not success[exact > eps].any()


def patch_problem():
    model, inputs, lead, gains, _ = problem(shape=(3, 6, 7), lead=2)
    breakable = F.avg_pool2d(gains.sum(1, keepdim=True), 2, 1, divisor_override=1).flatten(1).amax(1) > lead[:, 0]
    assert 0 < breakable.sum() < len(inputs)
    return model, inputs, breakable


def test_a_patch_breaks_exactly_what_some_square_can():
    model, inputs, breakable = patch_problem()
    result = Patch(2)(model, inputs)
    assert torch.equal(result.success, breakable)
    for changed in (result.adversarial != inputs).any(1)[breakable]:
        assert (changed.nonzero().amax(0) - changed.nonzero().amin(0)).max() < 2


def test_the_referee_refuses_two_patches():
    model, inputs, _ = linear_problem(2)
    found = Patch(2)(model, inputs).adversarial
    assert Patch(2).judge(model, inputs, found).success.all()
    found[:, :, [0, -1], [0, -1]] += 1e-3 * (0.5 - found[:, :, [0, -1], [0, -1]]).sign()
    assert not Patch(2).judge(model, inputs, found).success.any()


@pytest.mark.slow
def test_a_model_without_gradients_is_broken_as_well():
    model, inputs, breakable = patch_problem()
    assert torch.equal(Patch(2, without=["surrogates"])(without_gradients(model), inputs).success, breakable)
    model, inputs, lead, gains, _ = problem()
    least = MinimumNorm("l0", without=["surrogates"])(without_gradients(model), inputs)
    assert (least.distance <= fewest(gains.sum(1), lead) + 1).all()


@pytest.mark.slow
def test_they_run_in_graphs_on_a_card(gpu):
    model, inputs, breakable = patch_problem()
    assert torch.equal(Patch(2)(model.cuda(), inputs.cuda()).success.cpu(), breakable)
    model, inputs, lead, gains, room = problem()
    model, inputs = model.cuda(), inputs.cuda()
    assert torch.equal(MinimumNorm("l0")(model, inputs).distance.cpu(), fewest(gains.sum(1), lead))
    assert PGD(1.1 * float(least_l1(lead, gains, room).max()), "l1")(model, inputs).success.all()
    assert gpu.replays > 0
    assert gpu.failed_captures == 0


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: PGD(3, "l0"), "not 'l0'"),
        (lambda: PGD(3, L0()), "PGD has no step for the norm l0"),
        (lambda: FGSM(3, "l1"), "not 'l1'"),
        (lambda: Square(3, "l1"), "not 'l1'"),
        (lambda: Audit(0.5, "l0"), "whole number"),
        (lambda: Audit([1, 2], "l1"), "linf or l2"),
        (lambda: Patch(9)(*linear_problem()), "does not fit"),
        (lambda: Patch(2)(*linear_problem(shape=(9,))), "needs images"),
        (lambda: Audit(2, "l0", levels=256)(*linear_problem()), "lie on that grid"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(make, message):
    with pytest.raises(InputError, match=message):
        make()
