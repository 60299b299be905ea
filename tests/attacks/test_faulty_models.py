"""Models built to make attacks fail. Each is no more robust than the model inside it, and must not look so."""

import pytest
import torch
from torch import nn

from flashover.attacks import PGD, Audit, CarliniWagnerL2, MinimumNorm, minimum_norm
from flashover.models.prepared import PreparedModel
from tests.support import Around


def through_numpy(x):
    return torch.from_numpy(x.numpy())


FAULTS = {
    "logits times 1000": ({"after": lambda z: 1000 * z}, None),
    "logits over 1000": ({"after": lambda z: z / 1000}, None),
    "probabilities": ({"after": lambda z: z.softmax(1)}, "probabilities"),
    "saturated probabilities": ({"after": lambda z: (1000 * z).softmax(1)}, "probabilities"),
    "hand-made probabilities": ({"after": lambda z: z.exp() / z.exp().sum(1, keepdim=True)}, "probabilities"),
    "rounds its input": ({"before": lambda x: (x * 32).round() / 32}, "rounds"),
    "rounds in place": ({"before": lambda x: (x * 32).round_() / 32}, "rounds"),
    "noisy": ({"before": lambda x: x + 0.05 * torch.randn_like(x)}, "random"),
}
BLINDING = {
    "casts to integers": {"before": lambda x: (x * 255).to(torch.uint8) / 255},
    "leaves PyTorch": {"before": through_numpy},
    "NaN gradient": {"before": lambda x: x + (0 * x).sqrt()},
}


@pytest.fixture
def few(digits):
    return digits[0][:16], digits[1][:16]


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("attack", [PGD(0.25, steps=20), Audit(0.25)], ids=["PGD", "Audit"])
def test_a_budget_attack_sees_through(attack, fault, model, few):
    changes, word = FAULTS[fault]
    result = attack(Around(model, **changes), *few)
    assert result.robust_accuracy.count == 0
    assert result.notes == () if word is None else word in result.notes[0]


@pytest.mark.parametrize("fault", FAULTS)
def test_minimum_norm_sees_through(fault, model, few):
    found, plain = (MinimumNorm()(m, *few) for m in (Around(model, **FAULTS[fault][0]), model))
    assert found.success.all()
    assert found.distance.mean() < 1.15 * plain.distance.mean()


def test_carlini_wagner_is_not_thrown_by_the_scale_of_the_logits(model, few):
    attack = CarliniWagnerL2(search_steps=2, steps=50)
    scaled, plain = attack(Around(model, after=lambda z: 1000 * z), *few), MinimumNorm()(model, *few)
    assert scaled.distance.mean() < 1.1 * plain.distance.mean()


@pytest.mark.parametrize("fault", BLINDING)
@pytest.mark.parametrize("attack", [PGD(0.3, steps=5), Audit(0.3)], ids=["PGD", "Audit"])
def test_useless_gradients_bring_a_gradient_free_search(attack, fault, model, few):
    result = attack(Around(model, **BLINDING[fault]), *few)
    assert result.robust_accuracy.count == 0
    assert any("radient-free" in note for note in result.notes)


def test_minimum_norm_without_gradients_still_fools_every_sample(model, few):
    inputs, labels = (part[:4] for part in few)
    result = MinimumNorm("linf")(Around(model, through_numpy), inputs, labels)
    assert result.distance.mean() < 1.6 * MinimumNorm("linf")(model, inputs, labels).distance.mean()


def test_audit_beats_gradients_that_point_the_wrong_way(model, few):
    liar = Around(model, before=lambda x: 2 * x.detach() - x)
    assert PGD(0.25)(liar, *few).robust_accuracy.count > 10
    result = Audit(0.25)(liar, *few)
    assert result.robust_accuracy.count <= 1
    assert "Gradient-free search broke" in result.notes[0]


def test_steps_too_short_for_the_budget_are_made_up_for(model, few):
    result = PGD(0.25, steps=2, step_size=0.001, random_start=False)(model, *few)
    assert result.robust_accuracy.count == 0
    assert "could not reach" in result.notes[0]


def rugged_problem(seed, samples):
    """Twenty untrained normalised layers fold the boundary so finely that a short walk is far from done."""
    torch.manual_seed(seed)
    layers = [layer for _ in range(20) for layer in (nn.Linear(64, 64), nn.BatchNorm1d(64, momentum=1), nn.ReLU())]
    rugged, inputs = nn.Sequential(*layers, nn.Linear(64, 5)), torch.rand(samples, 64)
    rugged(inputs)
    return rugged, inputs


def test_a_search_that_is_still_improving_goes_on(monkeypatch):
    problem = rugged_problem(1, 200)
    monkeypatch.setattr(minimum_norm, "cross_ridges", lambda *_: None)  # it would make up for much of the loss
    result = MinimumNorm()(*problem)
    assert "still improving" in result.notes[0]
    monkeypatch.setattr(MinimumNorm, "_while_improving", lambda self, search, before, best: best)
    ratio = result.distance / MinimumNorm()(*problem).distance
    assert ratio.log().mean() < -0.01


@pytest.mark.parametrize("seed", [1, 3])
def test_a_walk_that_hovers_on_a_ridge_leaves_no_loose_distance(seed, monkeypatch):
    problem = rugged_problem(seed, 200)
    found, *others = (MinimumNorm(effort=effort)(*problem).distance for effort in (1, 0.7, 1.5))
    least = torch.stack([found, *others]).amin(0)
    assert found.mean() < 1.15 * least.mean()
    monkeypatch.setattr(minimum_norm, "cross_ridges", lambda *_: None)
    assert MinimumNorm()(*problem).distance.mean() > 1.15 * least.mean()


def test_examples_against_a_random_model_fool_its_mean(model, few):
    noisy = Around(model, before=lambda x: x + 0.1 * torch.randn_like(x))
    result = MinimumNorm()(noisy, *few)
    mean = sum(noisy(result.adversarial) for _ in range(500))
    assert (mean.argmax(1) != few[1]).all()


def test_a_model_that_mixes_its_batch_runs_each_sample_alone(model, few):
    mixing = Around(model, before=lambda x: x - 0.5 * x.mean(0) + 0.5 * x.mean())
    result = PGD(0.1, steps=5)(PreparedModel(mixing), *few)
    alone = torch.cat([mixing(x[None]) for x in result.adversarial]).argmax(1)
    assert torch.equal(alone, result.adversarial_prediction)
    assert "rest of its batch" in result.notes[0]
