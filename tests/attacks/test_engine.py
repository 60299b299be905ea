import pytest
import torch
from scipy import stats
from torch import nn

from flashover import randomness
from flashover.attacks import APGD, PGD, Audit, CarliniWagnerL2, MinimumNorm, PreparedModel
from flashover.models import tuning
from flashover.models.isolation import isolated
from flashover.networks import ResNet8
from tests.support import Around, exact_distances, in_three_layers, linear_problem, smooth_problem


def with_statistics(network, shape):
    for _ in range(3):
        network.train()(torch.rand(16, *shape))
    return network.eval()


def prepared(model, inputs):
    found = PreparedModel(model)
    found.tune_now(inputs)
    return found


def test_the_copy_folds_every_batch_norm_and_agrees():
    model, inputs = with_statistics(ResNet8((3, 16, 16), width=8), (3, 16, 16)), torch.rand(4, 3, 16, 16)
    found = prepared(model, inputs)
    assert len(found.subject.diagnosis.anatomy.foldable) == 7
    assert found.exact is not found.subject.judge
    with torch.profiler.profile() as profile:
        logits = found.exact(inputs)
    assert not any("batch_norm" in event.name for event in profile.events())
    assert torch.allclose(logits, model(inputs), atol=1e-5)


class Reuses(nn.Module):
    """Folding would change what the skip connection sees, and view() minds the layout."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Linear(144, 3)

    def forward(self, x):
        raw = self.conv(x)
        return self.head((self.norm(raw).relu() + raw).view(len(x), -1))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("wrap", [lambda m: m, torch.jit.script], ids=["unfoldable", "scripted"])
def test_a_model_that_cannot_be_tuned_gets_the_same_answer(wrap):
    model, inputs = wrap(with_statistics(Reuses(), (1, 8, 8))), torch.rand(16, 1, 8, 8)
    fast, plain = (MinimumNorm()(PreparedModel(model, fast=fast), inputs) for fast in (True, False))
    assert torch.allclose(fast.distance, plain.distance, rtol=0.01)


def test_a_copy_that_disagrees_only_later_is_overruled(model, digits):
    found = prepared(model, digits[0])
    found.subject.networks.exact = found.subject.networks.coarse = lambda x: model(x) + 50 * torch.eye(10)[0]
    assert torch.equal(PGD(0.3)(found, *digits).success, PGD(0.3)(model, *digits).success)


@pytest.mark.parametrize("attack", [MinimumNorm(), CarliniWagnerL2(3, 100, 0.1, rate=0.003, finish=False)])
def test_bfloat16_finds_the_closed_form(attack, monkeypatch):
    model, inputs, labels = linear_problem(classes=2, samples=8)
    monkeypatch.setattr(tuning, "reduced_precision", lambda *_: torch.bfloat16)
    found = prepared(in_three_layers(model), inputs)
    assert found.coarse is not found.exact
    exact, rtol = exact_distances(model, inputs, labels), 0.02 if isinstance(attack, MinimumNorm) else 0.2
    assert torch.allclose(attack(found, inputs, labels).distance, exact, rtol=rtol, atol=rtol / 10)


@pytest.mark.parametrize("make", [PGD, APGD, Audit])
def test_reduced_precision_hides_no_narrow_success(make):
    model, inputs, labels = linear_problem(classes=2, samples=1)
    # A class far below gives the logits a spread that the perturbation does not change.
    wide = Around(model, after=lambda z: nn.functional.pad(z, (0, 3), value=-20))
    found = prepared(wide, inputs)
    found.subject.networks.resolution, lead = 2**-7, 0.15 * nn.functional.one_hot(labels, 5)
    found.subject.networks.coarse = lambda x: wide(x) + lead
    eps = 1.02 * float(exact_distances(model, inputs, labels, "linf"))
    result = make(eps)(found, inputs, labels)
    assert result.success.all()
    assert found.coarse(result.adversarial).argmax(1) == labels


def test_reduced_precision_does_not_blur_a_tiny_distance():
    model, inputs, labels = linear_problem(classes=2, samples=8)
    wide = Around(model, after=lambda z: nn.functional.pad(z, (0, 3), value=-200))
    found = prepared(wide, inputs)
    found.subject.networks.resolution, tilt = 2**-7, torch.randn(64, 5) / 3
    found.subject.networks.coarse = lambda x: wide(x) + x.flatten(1) @ tilt
    exact = MinimumNorm()(PreparedModel(wide, fast=False), inputs, labels).distance
    assert torch.allclose(MinimumNorm()(found, inputs, labels).distance, exact, rtol=0.01)


def test_groups_change_no_outcome(monkeypatch):
    model, inputs = smooth_problem()
    whole = PGD(0.05)(model, inputs)
    monkeypatch.setattr("flashover.attacks.hearing.group_size", lambda *_: 7)
    grouped = PGD(0.05)(model, inputs)
    assert 0 < whole.success.sum() < len(inputs)
    assert torch.equal(grouped.queries, whole.queries)
    assert torch.allclose(grouped.adversarial, whole.adversarial)


def test_a_failed_compilation_keeps_the_eager_copy(model, digits, monkeypatch):
    found = prepared(model, digits[0])
    eager = found.coarse
    monkeypatch.setattr(torch, "compile", lambda network, **_: lambda x: 1 / 0)
    found.subject.networks.compile()
    assert found.coarse is eager


@pytest.mark.parametrize("error", [RuntimeError, torch.OutOfMemoryError])
def test_a_compiled_copy_that_fails_later_is_given_up_at_the_same_capacity(error, monkeypatch):
    def fragile(network, **_):
        def compiled(x):
            if len(x) > 4:
                raise error
            return network(x)

        return compiled

    model, inputs, labels = linear_problem(classes=2)
    found = prepared(model, inputs)
    eager, capacity = found.coarse, found.subject.batches.capacity
    monkeypatch.setattr(torch, "compile", fragile)
    found.subject.networks.compile()
    assert found.coarse is not eager
    assert PGD(0.3)(found, inputs, labels).success.all()
    assert (found.coarse, found.subject.batches.capacity) == (eager, capacity)


@pytest.mark.slow
@pytest.mark.longest
def test_a_compiled_copy_gives_the_same_answer(model, digits):
    found = prepared(model, digits[0])
    eager, expected = found.coarse, PGD(0.1)(found, *digits)
    with isolated(model, torch.device("cpu"), 0):
        found.subject.networks.compile()
    assert found.coarse is not eager
    assert torch.equal(PGD(0.1)(found, *digits).success, expected.success)


def test_random_numbers_are_uniform_and_independent():
    draws = randomness.uniform(randomness.sample_keys(0, torch.arange(200)), 500)
    assert stats.kstest(draws.flatten(), "uniform").pvalue > 0.01
    assert (
        stats.kstest(randomness.normal(randomness.sample_keys(1, torch.arange(9)), 999).flatten(), "norm").pvalue > 0.01
    )
    assert (torch.corrcoef(draws) - torch.eye(200)).abs().max() < 0.25
