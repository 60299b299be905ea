import numpy as np
import pytest
import torch
from scipy.optimize import linprog, minimize

from flashover.attacks import CarliniWagnerL2, MinimumNorm, Szegedy
from tests.support import exact_distances, linear_problem

DEFAULTS = [CarliniWagnerL2(), Szegedy(), MinimumNorm()]
CASES = {
    "ten classes": {},
    "two classes": {"classes": 2},
    "very negative logits": {"offset": -2e4},
    "flat inputs": {"shape": (50,)},
    "a batch of one": {"samples": 1},
}


def name(attack):
    return type(attack).__name__


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("attack", DEFAULTS, ids=name)
def test_lands_on_the_optimum_of_a_linear_model(attack, case):
    model, inputs, labels = linear_problem(**CASES[case])
    result, exact = attack(model, inputs, labels), exact_distances(model, inputs, labels)
    assert result.success.all()
    assert (result.distance >= exact - 1e-3).all()
    assert (result.distance <= 1.05 * exact + 0.002).all()


def boxed_program(model, x, source, target, norm):
    """The least perturbation that puts `target` above `source` inside the box, from SciPy."""
    weight, logits = model[1].weight.detach().double().numpy(), model(x[None])[0].detach().double().numpy()
    w, gap, x = weight[target] - weight[source], logits[source] - logits[target], x.flatten().double().numpy()
    room = np.where(w > 0, 1 - x, x)
    if norm == "l1":
        return linprog(np.ones(len(w)), [-abs(w)], [-gap], bounds=[(0, r) for r in room]).fun or np.inf
    rows = np.vstack([np.append(-abs(w), 0), np.hstack([np.eye(len(w)), -np.ones((len(w), 1))])])
    bounds = [*((0, r) for r in room), (0, None)]
    return linprog(np.eye(len(w) + 1)[-1], rows, np.append(-gap, np.zeros(len(w))), bounds=bounds).fun or np.inf


@pytest.mark.parametrize("norm", ["linf", "l1"])
def test_minimum_norm_matches_a_linear_program_when_the_box_binds(norm):
    model, inputs, _ = linear_problem(classes=4, samples=8, shape=(40,))
    inputs = (8 * inputs - 3.5).clamp(0, 1)
    labels = model(inputs).argmax(1)
    exact = [
        min(boxed_program(model, x, y, other, norm) for other in range(4) if other != y)
        for x, y in zip(inputs, labels.tolist(), strict=True)
    ]
    ratio = MinimumNorm(norm)(model, inputs, labels).distance / torch.tensor(exact)
    assert ratio.min() > 0.999
    assert ratio.max() < 1.05


@pytest.mark.parametrize("attack", DEFAULTS, ids=name)
def test_targeted_matches_a_quadratic_program(attack):
    model, inputs, labels = linear_problem(classes=5, samples=6, shape=(30,))
    targets, weight = (labels + 2) % 5, model[1].weight.detach().double().numpy()
    result = attack(model, inputs, labels, targets=targets)
    assert torch.equal(model(result.adversarial).argmax(1), targets)
    for x, target, distance in zip(inputs, targets, result.distance, strict=True):
        logits = model(x[None])[0].detach().double().numpy()
        wins = {"type": "ineq", "fun": lambda d, z=logits, t=target: (z + weight @ d)[t] - (z + weight @ d)}
        exact = minimize(lambda d: d @ d, np.zeros(30), constraints=wins, tol=1e-10).fun ** 0.5
        assert exact - 1e-3 <= distance <= 1.05 * exact + 0.002


def test_carlini_wagner_needs_no_finish_to_come_close():
    model, inputs, labels = linear_problem(classes=2)
    result = CarliniWagnerL2(finish=False)(model, inputs, labels)
    assert (result.distance <= 1.2 * exact_distances(model, inputs, labels) + 0.01).all()


@pytest.mark.parametrize("optimizer", ["adam", "lbfgs"])
@pytest.mark.parametrize("box", ["projection", "clamp", "sigmoid"])
@pytest.mark.parametrize("first_pixel", [0.5, 0.99], ids=["free", "at the bound"])
@pytest.mark.slow
def test_each_form_of_szegedy_comes_as_close_as_its_objectives_minimum(optimizer, box, first_pixel):
    """The objective is convex here, so SciPy finds its minimum. No success can be nearer than the boundary."""
    clean, weight, c = np.array([first_pixel, 0.2, 0.6]), np.array([30.0, 20.0, -10.0]), 8

    def least(objective, **more):
        box_left = [(-x, 1 - x) for x in clean]
        return np.linalg.norm(minimize(objective, weight / 5000, method="SLSQP", bounds=box_left, tol=1e-12, **more).x)

    boundary = least(lambda d: d @ d, constraints={"type": "ineq", "fun": lambda d: weight @ d - 6})
    minimum = least(lambda d: c * np.linalg.norm(d) + np.logaddexp(0, 6 - weight @ d))
    inputs = torch.tensor(clean)[None]
    attack = Szegedy(c, optimizer, box, steps=300, rate=0.02 if box == "sigmoid" else 0.004)
    result = attack(lambda x: (x - inputs) @ torch.tensor(weight) - 6, inputs, targets=torch.tensor([1]))
    assert boundary < minimum < 1.25 * boundary
    assert boundary <= result.distance <= 1.05 * minimum


@pytest.mark.parametrize("optimizer", ["adam", "lbfgs"])
@pytest.mark.slow
def test_szegedy_finds_a_c_that_fools_a_real_network_unaided(optimizer, model, digits):
    inputs, labels = (part[:6] for part in digits)
    result = Szegedy(optimizer=optimizer, finish=False)(model, inputs, labels, targets=(labels + 1) % 10)
    assert torch.equal(model(result.adversarial).argmax(1), (labels + 1) % 10)


def test_szegedy_with_too_large_a_fixed_c_fails_and_says_so(model, digits):
    inputs, labels = digits
    result = Szegedy(c=1000, steps=20)(model, inputs, labels)
    right = result.clean_prediction == labels
    assert result.success[right].float().mean() < 0.1
    assert torch.equal(result.adversarial[~result.success], inputs[~result.success])
    assert result.distance[~result.success].isinf().all()
    assert "attack's failure" in result.evidence.doubts[0]


def test_confidence_is_a_margin_in_logits():
    model, inputs, labels = linear_problem(classes=2)
    result = CarliniWagnerL2(confidence=2.0, search_steps=3, steps=100)(model, inputs, labels)
    lead = model(result.adversarial).diff().abs()[:, 0]
    assert ((lead >= 2) & (lead < 2.1)).all()


@pytest.mark.parametrize("kind", [CarliniWagnerL2, Szegedy, MinimumNorm])
def test_any_box_scales_the_distances(kind):
    model, inputs, labels = linear_problem(samples=8)
    result = kind(bounds=(-100, 155))(lambda x: model((x + 100) / 255), 255 * inputs - 100, labels)
    assert (result.distance / 255 <= 1.05 * exact_distances(model, inputs, labels) + 0.002).all()


def test_early_abort_saves_model_calls():
    model, inputs, labels = linear_problem(samples=4)
    full, aborted = (
        CarliniWagnerL2(search_steps=2, steps=300, abort_early=abort, finish=False)(model, inputs, labels).queries
        for abort in (False, True)
    )
    assert (full >= 600).all()
    assert (aborted < full).all()


@pytest.mark.slow
def test_effort_buys_tighter_distances(model, digits):
    quick, thorough = (MinimumNorm(effort=effort)(model, *digits) for effort in (0.3, 3))
    assert thorough.distance.mean() < quick.distance.mean()
    assert thorough.queries.sum() > 3 * quick.queries.sum()
