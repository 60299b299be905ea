"""Each goal against the least perturbation of a linear model, from a formula or from a solver."""

import itertools
import math

import numpy as np
import pytest
import torch
from scipy import optimize
from torch import nn

from flashover.attacks import PGD, Audit, MinimumNorm
from flashover.errors import InputError
from flashover.goals import Embedding, MultiLabel, Segmentation, TopK
from tests.support import Around, linear_problem


def nearest_meeting(normals, lacking):
    """The length of the shortest step `d` with `normals @ d >= lacking`, from the dual."""
    matrix, goal = np.vstack([normals.T, lacking]), np.eye(normals.shape[1] + 1)[-1]
    residual = matrix @ optimize.nnls(matrix, goal)[0] - goal
    return np.linalg.norm(residual[:-1] / residual[-1])


def top_k_problem():
    model, inputs, labels = linear_problem(classes=5, samples=6)
    weight, logits, exact = model[1].weight.detach().double().numpy(), model(inputs).detach().double().numpy(), []
    for z, y in zip(logits, labels.tolist(), strict=True):
        pairs = map(list, itertools.combinations(set(range(5)) - {y}, 2))
        exact.append(min(nearest_meeting(weight[pair] - weight[y], z[y] - z[pair]) for pair in pairs))
    return TopK(2), model, inputs, labels, torch.tensor(exact).float()


def multi_label_problem():
    model, inputs, _ = linear_problem(classes=4, samples=6)
    above = model(inputs).detach() - math.log(0.7 / 0.3)
    return (
        MultiLabel(0.7),
        model,
        inputs,
        (above > 0).float(),
        (above.abs() / model[1].weight.norm(dim=1)).amin(1).detach(),
    )


def segmentation_problem():
    """Each pixel is of class 1 if it is brighter than a half, so the cheapest pixels are those nearest to that."""
    model, inputs = nn.Conv2d(1, 1, 1), 0.3 + 0.4 * torch.rand(6, 1, 6, 6)
    model.load_state_dict({"weight": torch.full((1, 1, 1, 1), 20.0), "bias": torch.tensor([-10.0])})
    labels = (inputs[:, 0] > 0.5).long()
    labels[:, 0] = 255
    cheapest = (inputs[:, 0, 1:] - 0.5).abs().flatten(1).topk(21, largest=False).values
    return Segmentation(0.7), model, inputs, labels, cheapest.norm(dim=1)


def embedding_problem():
    """The embedding is the input less a centre, so the nearest point of the cone is at its length times the sine."""
    inputs = 0.4 + 0.2 * torch.rand(6, 12)
    return Embedding(0.8), Around(nn.Identity(), lambda x: x - 0.5), inputs, None, 0.6 * (inputs - 0.5).norm(dim=1)


PROBLEMS = [top_k_problem, multi_label_problem, segmentation_problem, embedding_problem]
every_goal = pytest.mark.parametrize("problem", PROBLEMS)


@every_goal
def test_minimum_norm_lands_on_the_closed_form(problem):
    goal, model, inputs, labels, exact = problem()
    result = MinimumNorm(goal=goal)(model, inputs, labels)
    assert result.clean_correct.all()
    assert (result.distance >= 0.9999 * exact).all()
    assert torch.allclose(result.distance, exact, rtol=0.02, atol=2e-4)


@every_goal
@pytest.mark.parametrize(("make", "slack"), [(PGD, 1.6), (Audit, 1.03)])
def test_a_budget_breaks_what_the_closed_form_allows(problem, make, slack):
    goal, model, inputs, labels, exact = problem()
    eps = slack * 1.001 * float(exact.max() if make is Audit else exact.median())
    success = make(eps, "l2", goal=goal)(model, inputs, labels).success
    assert success[exact < eps / slack].all()
    assert not success[exact > eps].any()


@pytest.mark.parametrize("problem", [pytest.param(problem, marks=pytest.mark.slow) for problem in PROBLEMS])
def test_each_goal_runs_in_graphs_on_a_card(problem, gpu):
    goal, model, inputs, labels, exact = problem()
    result = MinimumNorm(goal=goal)(model.cuda(), inputs.cuda(), None if labels is None else labels.cuda())
    assert torch.allclose(result.distance.cpu(), exact, rtol=0.03, atol=2e-4)
    assert gpu.replays > 0
    assert gpu.failed_captures == 0


def test_perturb_reads_labels_as_the_goal_does():
    goal, model, inputs, _, exact = embedding_problem()
    moved = PGD(1.1 * float(exact.max()), "l2", goal=goal).perturb(model, inputs, torch.arange(6))
    assert (torch.cosine_similarity(model(moved), model(inputs)) < 0.8).all()


@pytest.mark.slow
def test_targets_are_reached():
    model, inputs, _ = linear_problem(classes=4, samples=4)
    weight, logits = model[1].weight.detach().double().numpy(), model(inputs).detach()
    wanted = (logits <= 0).long()
    result = MinimumNorm(goal=MultiLabel())(model, inputs, targets=wanted)
    signs = 2 * wanted.numpy() - 1
    exact = [nearest_meeting(s[:, None] * weight, -s * z) for s, z in zip(signs, logits.numpy(), strict=True)]
    assert result.distance.tolist() == pytest.approx(exact, rel=0.02)

    last = logits.argmin(1)
    moved = MinimumNorm(goal=TopK(2))(model, inputs, targets=last).adversarial
    assert (model(moved).topk(2).indices == last[:, None]).any(1).all()

    references = logits.roll(1, 0)
    moved = PGD(1.0, "l2", goal=Embedding(0.99))(model, inputs, targets=references).adversarial
    assert (torch.cosine_similarity(model(moved), references) > 0.99).all()


@pytest.mark.parametrize("squash", [torch.sigmoid, lambda z: 1 / (1 + (-z).exp())])
def test_probabilities_give_the_same_distances_as_logits(squash):
    goal, model, inputs, labels, exact = multi_label_problem()
    found = MinimumNorm(goal=goal)(Around(model, after=squash), inputs, labels).distance
    assert torch.allclose(found, exact, rtol=0.02, atol=2e-4)


def test_a_small_map_in_a_dict_is_judged_at_the_size_of_the_labels():
    _, model, inputs, _, _ = segmentation_problem()
    coarse = Around(model, nn.AvgPool2d(2), lambda z: {"aux": -z, "out": z})
    result = MinimumNorm("linf", goal=Segmentation(0.7))(coarse, inputs)
    maps = (nn.functional.interpolate(coarse(x)["out"], 6, mode="bilinear") > 0 for x in (inputs, result.adversarial))
    assert (torch.ne(*maps).flatten(1).float().mean(1) >= 0.7).all()


@pytest.mark.parametrize(
    ("problem", "spoil", "message"),
    [
        (multi_label_problem, lambda y: y[:, 0], "a 0 or 1 for each"),
        (multi_label_problem, lambda y: y - 1, "0 or 1"),
        (segmentation_problem, lambda y: y.clamp_max(9), "ignore_index"),
        (segmentation_problem, lambda y: y / 255, "whole class indices"),
        (segmentation_problem, lambda y: y[:, :3], "a class for each pixel"),
        (segmentation_problem, lambda y: y * 0 + 255, "no pixel"),
        (embedding_problem, lambda _: torch.ones(6, 5), "references of shape"),
    ],
)
def test_labels_that_do_not_fit_are_refused(problem, spoil, message):
    goal, model, inputs, labels, _ = problem()
    with pytest.raises(InputError, match=message):
        PGD(0.1, goal=goal)(model, inputs, spoil(labels))


def test_settings_that_could_never_be_met_are_refused():
    for make in (lambda: TopK(0), lambda: MultiLabel(1.0), lambda: Segmentation(50), lambda: Embedding(1.0)):
        with pytest.raises(InputError):
            make()
    with pytest.raises(InputError, match="more classes than 10"):
        PGD(0.1, goal=TopK(10))(*linear_problem())
