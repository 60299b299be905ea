"""Models built to make attacks fail. Each gives the answers of a linear model, whose robustness has a closed form."""

import copy
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.hiding import defences
from flashover.attacks import FGSM, PGD, Audit, CarliniWagnerL2, FunctionAttack, MinimumNorm, PreparedModel
from flashover.callbacks import AttackCallback
from flashover.cli import main
from flashover.errors import InputError
from flashover.lightning_modules import Victim
from tests.support import Around, exact_distances, linear_problem, only, rows, slow_except, trainer


def through_numpy(x):
    return torch.from_numpy(x.numpy())


def in_numpy(model):
    """A true black box, with no layer of PyTorch's inside."""
    weight, bias = (p.detach().numpy() for p in model[1].parameters())
    return lambda x: x.numpy().reshape(len(x), -1) @ weight.T + bias


def after_a_search(x):
    """A purifier with an optimizer of its own, which ends where it began."""
    with torch.enable_grad():
        optimizer = torch.optim.SGD([purified := x.detach().clone().requires_grad_()], 0.1)
        (purified - x.detach()).square().sum().backward()
        optimizer.step()
    return purified.detach()


def with_lying_hook(x):
    x = x.clone()
    if x.requires_grad:
        x.register_hook(torch.neg)
    return x


BY_GRADIENTS = {"without": ["gradient_free"]}
# Each with a word of the note that it must get.
HIDING = {
    "rounds": (lambda m, x: m((x * 4096).round() / 4096), "rounding"),
    "rounds in place": (lambda m, x: m((x * 4096).round_() / 4096), "rounding"),
    "casts": (lambda m, x: m((x * 4096 + 0.5).int() / 4096), "no gradient"),
    "looks up": (lambda m, x: m(torch.linspace(0, 1, 4097)[(4096 * x + 0.5).long()]), "no gradient"),
    "leaves PyTorch": (lambda m, x: m(through_numpy(x)), "no gradient"),
    "normalises outside": (lambda m, x: m(torch.from_numpy((x.numpy() - 0.5) / 0.2) * 0.2 + 0.5), "no gradient"),
    "detaches, and leaks": (lambda m, x: m(x.detach()) + 1e-5 * x.flatten(1)[:, :4], "no gradient"),
    "points the wrong way": (lambda m, x: m(2 * x.detach() - x), "no gradient"),
    "no_grad": (lambda m, x: torch.no_grad()(m)(x), "without gradients"),
    "inference mode": (lambda m, x: torch.inference_mode()(m)(x), "without gradients"),
    "reentrant checkpoint": (lambda m, x: checkpoint(m, x, use_reentrant=True), "backward pass"),
    "lying function": (lambda m, x: m(defences.Reversed.apply(x)), "backward pass"),
    "searches by itself": (lambda m, x: m(after_a_search(x)), "no gradient"),
    "lying hook": (lambda m, x: m(with_lying_hook(x)), "backward pass"),
    "ripples": (lambda m, x: m(x + 1e-4 * torch.sin(1e5 * x)), "ripple"),
    "NaN gradient": (lambda m, x: m(x + (0 * x).sqrt()), "preprocessing"),
    "saturated percentages": (lambda m, x: 100 * (1e4 * m(x)).softmax(1), "head"),
    "ranks": (lambda m, x: defences.ranks(m(x)), "head"),
    "one-hot, in NumPy": (lambda m, x: np.eye(4)[m(x).detach().numpy().argmax(1)], "head"),
    "saw tooth": (defences.saw_tooth, "head"),
    "stacked": (lambda m, x: defences.ranks(torch.no_grad()(m)(through_numpy(x))), "head"),
}
HARMLESS = {
    "logits times 1000": lambda m, x: 1000 * m(x),
    "logits over 100": lambda m, x: m(x) / 100,
    "log-probabilities": lambda m, x: m(x).log_softmax(1),
    "probabilities": lambda m, x: m(x).softmax(1),
    "saturated probabilities": lambda m, x: (1000 * m(x)).softmax(1),
    "hand-made probabilities": lambda m, x: m(x).exp() / m(x).exp().sum(1, keepdim=True),
    "an ensemble": lambda m, x: 0.3 * m(x) + 0.7 * m(x),
    "its own straight-through estimator": lambda m, x: m(x + ((x * 4096).round() / 4096 - x).detach()),
    "float64 outputs": lambda m, x: m(x).double(),
    "a keyword": lambda m, *, x: m(x),
}


@pytest.fixture
def problem():
    """The model, its inputs and labels, their exact distances in L∞, and a budget well between two of those."""
    model, inputs, labels = linear_problem(classes=4, samples=12)
    exact = exact_distances(model, inputs, labels, "linf")
    ranked = exact.sort().values[3:-3]
    widest = (ranked[1:] / ranked[:-1]).argmax()
    return model, inputs, labels, exact, float(ranked[widest : widest + 2].mean())


def wrapped(forward, model):
    return (lambda *, x: forward(model, x=x)) if forward is HARMLESS["a keyword"] else lambda x: forward(model, x)


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("name", slow_except(HIDING, "rounds", "ranks"))
def test_a_surrogate_gives_the_closed_form(name, problem):
    (forward, word), (model, inputs, labels, exact, eps) = HIDING[name], problem
    prepared = PreparedModel(wrapped(forward, model))
    result = Audit(eps, **BY_GRADIENTS)(prepared, inputs, labels)
    assert torch.equal(result.success, exact < eps)
    assert result.robust_accuracy.reliable
    assert word in " ".join(result.notes)
    assert f"Samples broken by a surrogate: {int((exact < eps).sum())}." in str(result)
    assert torch.allclose(
        MinimumNorm("linf", **BY_GRADIENTS)(prepared, inputs, labels).distance, exact, rtol=0.06, atol=3e-4
    )


@pytest.mark.parametrize("name", HARMLESS)
def test_a_harmless_model_gets_the_closed_form_and_no_alarm(name, problem):
    model, inputs, labels, exact, _ = problem
    result = MinimumNorm("linf")(wrapped(HARMLESS[name], model), inputs, labels)
    assert torch.allclose(result.distance, exact, rtol=0.03, atol=3e-4)
    assert result.robust_accuracy.reliable
    assert not any(result.remedies)
    assert "surrogate" not in str(result)


def outside_fgsm(model, inputs, labels):
    nn.functional.cross_entropy(model(inputs.requires_grad_()), labels).backward()
    return (inputs + 0.2 * inputs.grad.sign()).clamp(0, 1)


@pytest.mark.parametrize("name", ["leaves PyTorch", "ranks"])
@pytest.mark.parametrize("attack", [FGSM(0.2), PGD(0.2, steps=3), FunctionAttack(outside_fgsm, 0.2, "linf")])
def test_every_attack_gets_the_surrogate(attack, name, problem):
    model, inputs, labels, *_ = problem
    defended = wrapped(HIDING[name][0], model)
    assert replace(attack, **BY_GRADIENTS)(defended, inputs, labels).success.all()
    if isinstance(attack, PGD):
        assert (model(attack.perturb(defended, inputs, labels)).argmax(1) != labels).all()


def test_a_black_box_is_searched_without_gradients_and_its_survivors_are_unreliable(problem):
    model, inputs, labels, exact, _ = problem
    eps = 1.5 * float(exact.max())
    result = PGD(eps, steps=2)(in_numpy(model), inputs, labels)
    assert result.robust_accuracy.count == 0
    assert result.robust_accuracy.reliable
    assert set(result.remedies) == {"gradient-free search"}
    tight = PGD(0.5 * float(exact.min()), steps=2, **BY_GRADIENTS)(in_numpy(model), inputs, labels)
    assert "UNRELIABLE" in str(tight)
    assert "surrogate" in tight.evidence.doubts[0]


def test_a_named_surrogate_makes_up_for_a_black_box(problem):
    model, inputs, labels, exact, eps = problem
    result = Audit(eps, surrogate=model, **BY_GRADIENTS)(in_numpy(model), inputs, labels)
    assert torch.equal(result.success, exact < eps)
    assert result.robust_accuracy.reliable


def test_a_remedy_that_is_switched_off_leaves_no_figure_to_trust(problem):
    model, inputs, labels, _, eps = problem
    off = PGD(eps, without=["surrogates", "gradient_free"])
    assert not off(wrapped(HIDING["no_grad"][0], model), inputs, labels).robust_accuracy.reliable
    with pytest.raises(InputError, match="without takes"):
        PGD(eps, without=["luck"])


def test_a_clamp_at_the_bounds_changes_no_distance():
    model, inputs, _ = linear_problem(classes=2, samples=8)
    inputs = (inputs > 0.5).float()
    plain, clamped = (MinimumNorm("linf")(m, inputs) for m in (model, Around(model, lambda x: x.clamp(0, 1))))
    assert torch.allclose(clamped.distance, plain.distance, rtol=1e-3)
    assert clamped.notes == ()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_quantised_network_is_no_more_robust_than_pgd_on_its_float_form_shows(dynamic, model, digits):
    from torch.ao import quantization

    inputs, labels = (part[:24] for part in digits)
    layers = nn.Sequential(quantization.QuantStub(), *model.layers, quantization.DeQuantStub()).eval()
    if dynamic:
        layers = quantization.quantize_dynamic(layers)
    else:
        layers.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
        (layers := quantization.prepare(layers))(model.normalise(digits[0]))
        layers = quantization.convert(layers)
    quantised = PreparedModel(nn.Sequential(model.normalise, layers))
    transferred = PGD(0.1).judge(quantised, inputs, PGD(0.1).perturb(model, inputs, labels), labels)
    result = PGD(0.12, steps=20, **BY_GRADIENTS)(quantised, inputs, labels)
    assert result.robust_accuracy.count <= transferred.robust_accuracy.count < 22
    assert "quantised layers" in " ".join(result.notes)


class KeepsAGenerator(nn.Module):
    def __init__(self, model, generator, draw):
        super().__init__()
        self.model, self.generator, self.draw = model, generator, draw

    def forward(self, x):
        return self.model(x + 0.02 * (self.draw(self.generator) - 0.5))


SOURCES = {
    "torch": lambda: (None, lambda _: torch.rand(())),
    "NumPy": lambda: (None, lambda _: np.random.rand()),
    "Python": lambda: (None, lambda _: random.random()),
    "a torch generator": lambda: (torch.Generator(), lambda own: torch.rand((), generator=own)),
    "a NumPy generator": lambda: (np.random.default_rng(), lambda own: own.random()),
    "a Python generator": lambda: (random.Random(), lambda own: own.random()),
}


@pytest.mark.parametrize("source", SOURCES)
def test_randomness_is_noticed_seeded_and_put_back(source, problem):
    model, inputs, labels, *_ = problem
    noisy, states = KeepsAGenerator(model, *SOURCES[source]()), (torch.get_rng_state(), random.getstate())
    numpy_next, own_next = (
        copy.deepcopy(np.random.get_state()),
        noisy.draw(copy.copy(noisy.generator)) if source == "a Python generator" else None,
    )
    first, second = (PGD(0.02, steps=3)(noisy, inputs[:4], labels[:4]) for _ in range(2))
    assert "random" in first.notes[0]
    assert torch.equal(first.adversarial, second.adversarial)
    assert torch.equal(first.queries, second.queries)
    assert torch.equal(torch.get_rng_state(), states[0])
    assert random.getstate() == states[1]
    assert np.array_equal(np.random.get_state()[1], numpy_next[1])
    assert np.random.get_state()[2] == numpy_next[2]
    assert own_next is None or own_next == noisy.draw(noisy.generator)


@pytest.mark.slow
def test_a_random_model_is_as_robust_as_its_mean_and_clear_verdicts_take_few_draws(problem):
    model, inputs, labels, exact, eps = problem
    noisy = Around(model, before=lambda x: x + 0.01 * torch.randn_like(x))
    assert torch.equal(
        PGD(eps, steps=10, restarts=2)(noisy, inputs, labels).success | (exact >= 0.7 * eps), torch.ones(12).bool()
    )
    least = MinimumNorm("linf", effort=0.5)(noisy, inputs, labels)
    assert (model(least.adversarial).argmax(1) != labels).all()
    assert (least.distance < 1.1 * exact + 0.004).all()
    hopeless = FGSM(0.2).judge(noisy, inputs, inputs, labels).queries[exact > exact.median()]
    assert 1 < hopeless.float().mean() < 16


def test_carlini_wagner_is_not_thrown_by_the_scale_of_the_logits():
    model, inputs, labels = linear_problem(samples=8)
    result = CarliniWagnerL2(search_steps=2, steps=50)(Around(model, after=lambda z: 1000 * z), inputs, labels)
    assert torch.allclose(result.distance, exact_distances(model, inputs, labels), rtol=0.05, atol=2e-3)


def test_steps_too_short_for_the_budget_are_made_up_for(problem):
    model, inputs, labels, *_ = problem
    result = PGD(0.25, steps=2, step_size=0.001, random_start=False)(model, inputs, labels)
    assert result.robust_accuracy.count == 0
    assert "could not reach" in result.notes[0]


@pytest.mark.slow
def test_a_walk_that_hovers_on_a_ridge_leaves_no_loose_distance():
    """Twenty untrained layers fold the boundary finely. Random search is slow there, but no ridge stops it."""
    layers = [layer for _ in range(20) for layer in (nn.Linear(64, 64), nn.BatchNorm1d(64, momentum=1), nn.ReLU())]
    rugged, inputs = nn.Sequential(*layers, nn.Linear(64, 5)), torch.rand(200, 64)
    rugged(inputs)
    inputs, directions = inputs[:40], nn.functional.normalize(torch.randn(100, 1, 64), dim=2)
    labels, by_chance = rugged.eval()(inputs).argmax(1), torch.full((40,), torch.inf)
    for radius in torch.logspace(0.5, -2, 12):
        answers = rugged((inputs + radius * directions).clamp(0, 1).flatten(0, 1)).argmax(1).view(100, 40)
        by_chance[(answers != labels).any(0)] = radius
    result = MinimumNorm()(rugged, inputs)
    assert result.robust_accuracy.reliable
    assert (result.distance > by_chance).sum() <= 2
    assert (result.distance / by_chance).median() < 0.5


def test_a_model_that_thresholds_its_input_needs_a_few_large_changes():
    """A value counts only above 0.3, so the best example raises the few of greatest weight, each in proportion."""
    weights = torch.rand(200) ** 4
    ranked = weights.sort(descending=True).values
    exact = min(float((0.3 + 1.5 * ranked[:k] / ranked[:k].square().sum()).norm()) for k in range(3, 30))

    def model(x):
        return (x - 0.3).relu() @ weights + 1e-3 * x.sum(1) - 1.5

    inputs = 0.01 * torch.rand(6, 200)
    assert (MinimumNorm()(model, inputs).distance < 1.1 * exact).all()
    assert Audit(1.1 * exact, "l2")(model, inputs).success.all()


def winners(x):
    return x - x.topk(16).values[:, -1:]


def random_network(activation):
    torch.manual_seed(0)
    first, last = nn.Linear(256, 128), nn.Linear(128, 10)
    nn.init.normal_(first.weight, std=0.2)
    inputs = torch.rand(200, 256)
    model = Around(Around(last, activation), lambda x: first(x - 0.5))
    return model, inputs, model(inputs).argmax(1)


@pytest.mark.parametrize(
    ("activation", "relaxed"),
    [
        (lambda x: x * (winners(x) >= 0), lambda x: x * torch.sigmoid(4 * winners(x))),
        (lambda x: x * (winners(x) >= 0).to(x), lambda x: x * torch.sigmoid(4 * winners(x))),
        (lambda x: x.sign() + 0.1 * x, lambda x: torch.tanh(3 * x) + 0.1 * x),
    ],
)
@pytest.mark.slow
@pytest.mark.longest
def test_jumps_inside_a_network_are_no_defence(activation, relaxed):
    """As in k-winners-take-all (Xiao et al. 2020). The gradient is exact between the jumps, and blind to them."""
    model, inputs, labels = random_network(activation)
    told = random_network(lambda x: activation(x).detach() + relaxed(x) - relaxed(x).detach())[0]
    informed, plain = (PGD(0.004, without=["surrogates"])(each, inputs, labels).success.sum() for each in (told, model))
    assert plain + 10 < informed <= Audit(0.004)(model, inputs, labels).success.sum()


def test_a_model_that_mixes_its_batch_runs_each_sample_alone(problem):
    model, inputs, labels, _, eps = problem
    mixing = Around(model, before=lambda x: x - 0.5 * x.mean(0) + 0.5 * x.mean())
    result = PGD(eps, steps=5)(PreparedModel(mixing), inputs, labels)
    alone = torch.cat([mixing(x[None]) for x in result.adversarial]).argmax(1)
    assert torch.equal(alone, result.adversarial_prediction)
    assert "rest of its batch" in result.notes[0]


def test_the_callback_records_each_remedy_and_its_gate_refuses_a_model_that_stays_hidden(problem):
    model, inputs, labels, exact, eps = problem
    victim, loader = Victim(Around(model, through_numpy)), DataLoader(TensorDataset(inputs, labels), 5)
    seen, hidden = (AttackCallback(PGD(eps, without=without)) for without in ([], ["surrogates", "gradient_free"]))
    for name, callback in {"seen": seen, "hidden": hidden}.items():
        trainer(name, callback).test(victim, loader, verbose=False)
    remedies = [row["remedy"] for row in rows(only("seen", "samples.csv"))]
    assert not any(remedy for remedy, distance in zip(remedies, exact, strict=True) if distance > eps)
    assert f"Samples broken by a surrogate: {remedies.count('a surrogate')}." in seen.results[0].notes
    main(["report", "seen", "--min_robust_accuracy=0.1"])
    with pytest.raises(SystemExit):
        main(["report", "hidden", "--min_robust_accuracy=0.1"])
