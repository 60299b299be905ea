"""What holds for every attack."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from flashover.attacks import (
    APGD,
    FGSM,
    PGD,
    Audit,
    CarliniWagnerL2,
    FunctionAttack,
    MinimumNorm,
    Square,
    Szegedy,
)
from flashover.errors import InputError
from flashover.networks import ResNet8
from tests.support import Around, linear_problem, slow_except, smooth_problem

ATTACKS = [
    FGSM(0.12),
    PGD(0.12, steps=10),
    PGD(1.5, "l2", steps=10, restarts=2),
    APGD(0.12, loss="dlr", steps=10, rivals=2),
    Square(0.2, queries=100),
    Square(4.0, "l2", queries=100),
    Audit(0.12),
    CarliniWagnerL2(search_steps=2, steps=20),
    Szegedy(search_steps=2, steps=20),
    MinimumNorm(effort=0.5),
    MinimumNorm("linf", effort=0.5),
    MinimumNorm("l1", effort=0.5),
]
every_attack = pytest.mark.parametrize("attack", ATTACKS, ids=lambda a: f"{type(a).__name__}-{a.space.norm.name}")


@every_attack
@pytest.mark.parametrize("levels", slow_except([None, 256], None))
def test_every_row_of_a_result_is_true(attack, levels, model, digits):
    inputs, labels = digits[0][:16], digits[1][:16].clone()
    labels[0] = (labels[0] + 1) % 10
    result = replace(attack, levels=levels)(model, inputs, labels)
    order = {"linf": torch.inf, "l2": 2, "l1": 1}[attack.space.norm.name]
    distances = (result.adversarial - inputs).flatten(1).norm(order, dim=1)
    one_at_a_time = torch.cat([model(x[None]) for x in result.adversarial]).argmax(1)

    assert result.success[1:].any()
    assert torch.equal(one_at_a_time != labels, result.success)
    assert torch.equal(one_at_a_time, result.adversarial_prediction)
    assert torch.allclose(result.distance, distances.where(result.success, torch.inf))
    assert (result.distance[0], result.queries[0]) == (0, 1)
    assert (distances[~result.success] == 0).all()
    assert torch.equal(result.adversarial, result.adversarial.clamp(0, 1))
    if attack.space.eps is None:
        assert result.success.all()
    else:
        assert distances.max() <= attack.space.eps * (1 + 1e-5)
    if levels:
        assert torch.equal((255 * result.adversarial).round() / 255, result.adversarial)


@every_attack
def test_a_sample_does_not_depend_on_its_batch(attack):
    model, inputs = smooth_problem(10)
    whole, part = attack(model, inputs), attack(model, inputs[[7, 2]], indices=torch.tensor([7, 2]))
    assert torch.allclose(whole.adversarial[[7, 2]], part.adversarial, atol=1e-5)
    assert torch.equal(whole.queries[[7, 2]], part.queries)


def test_the_seed_decides_the_random_numbers(model, digits):
    first, again, other = (PGD(0.2, seed=seed)(model, *digits).adversarial for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def state_of(model):
    flags = (
        torch.backends.cudnn.allow_tf32,
        torch.get_float32_matmul_precision(),
        torch.backends.cudnn.conv.fp32_precision,
    )
    return (
        {name: (value.tolist(), value.stride()) for name, value in model.state_dict().items()},
        [(p.requires_grad, p.grad is None) for p in model.parameters()],
        [(m.training, len(m._forward_hooks), len(m._forward_pre_hooks), "forward" in vars(m)) for m in model.modules()],
        torch.get_rng_state().tolist(),
        flags,
    )


def backward_attack(model, inputs, labels):
    inputs.requires_grad_()
    nn.functional.cross_entropy(model(inputs), labels).backward()
    return (inputs + 0.1 * inputs.grad.sign()).clamp(0, 1)


@pytest.mark.parametrize("attack", [PGD(0.1, steps=50), FunctionAttack(backward_attack)], ids=["PGD", "outside"])
@pytest.mark.parametrize("wrapped", [False, True], ids=["module", "function"])
@pytest.mark.parametrize("fails", [False, True])
def test_leaves_no_trace(attack, wrapped, fails):
    if wrapped and isinstance(attack, FunctionAttack):
        pytest.skip("a function hides its weights from an outside attack's backward()")
    calls = []

    def fail_later(logits):
        calls.append(1)
        if fails and len(calls) > 5:
            raise KeyError("broken")
        return logits

    model = Around(ResNet8((1, 8, 8), width=4), after=fail_later).train()
    model.model.layers[0].eval()
    next(model.parameters()).requires_grad_(False)
    inputs = torch.rand(8, 1, 8, 8)
    torch.set_float32_matmul_precision("high")
    before = state_of(model)
    try:
        attack((lambda x: model(x)) if wrapped else model, inputs)
        assert not fails
    except KeyError:
        assert fails
    finally:
        after = state_of(model)
        torch.set_float32_matmul_precision("highest")
    assert after == before


def test_works_inside_inference_mode_and_autocast(model, digits):
    expected = PGD(0.1)(model, *digits)
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        result = PGD(0.1)(model, digits[0].clone(), digits[1].clone())
    assert torch.equal(result.adversarial, expected.adversarial)


def test_queries_are_the_calls_that_the_model_saw():
    model, inputs, labels = linear_problem(samples=4)
    seen = []
    result = PGD(1e-6, steps=30)(lambda x: (seen.append(len(x)), model(x))[1], inputs, labels)
    assert result.queries.tolist() == [32] * 4
    assert 0 < sum(seen) - 4 * 32 <= 20  # the diagnosis


def test_running_out_of_memory_splits_the_batch():
    model, inputs = smooth_problem()

    def small_device(x):
        if len(x) > 10:
            raise torch.OutOfMemoryError
        return x

    expected = PGD(0.05)(model, inputs)
    assert torch.allclose(PGD(0.05)(Around(model, small_device), inputs).adversarial, expected.adversarial)


def test_the_referee_overrules_an_outside_attack(model, digits):
    inputs, labels = digits
    good = PGD(0.3)(model, inputs, labels)
    wrong = good.clean_prediction != labels
    for cheat in (lambda m, x, y: 1 - x, lambda m, x, y: x * torch.nan, lambda m, x, y: x - 0.2):
        result = FunctionAttack(cheat, eps=0.3, norm="linf")(model, inputs, labels)
        assert torch.equal(result.success, wrong)
        assert "outside attack" in result.evidence.doubts[0]
    honest = FunctionAttack(lambda m, x, y: PGD(0.3)(m, x, y).adversarial, eps=0.3, norm="linf")
    assert honest(model, inputs, labels).success.all()


def test_a_point_on_the_boundary_is_no_success():
    model, inputs = (lambda x: torch.cat([0 * x, x - 0.5], 1)), torch.full((2, 1), 0.25)
    verdict = FGSM(0.5).judge(model, inputs, torch.tensor([[0.5 + 1e-7], [0.51]]))
    assert verdict.success.tolist() == [False, True]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x, y: ((x - 0.13) / 0.31, y), "`mean` and `std`"),
        (lambda x, y: (x.index_fill(0, torch.tensor([3]), torch.nan), y), "Input 3 .* NaN"),
        (lambda x, y: (x, y + 5), "10 outputs"),
        (lambda x, y: (x, y - 1), "range from -1"),
        (lambda x, y: (x, y[:5]), "one class index for each"),
        (lambda x, y: (x.expand(-1, 3, -1, -1), y), "does not fit the data"),
        (lambda x, y: ((255 * x).byte(), y), "float"),
        (lambda x, y: (x.bfloat16(), y), "too coarse"),
        (lambda x, y: (x[:0], y[:0]), "nothing to attack"),
    ],
)
def test_bad_data_is_refused_by_name(change, cause, model, digits):
    with pytest.raises(InputError, match=cause):
        PGD(0.1)(model, *change(*digits))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: PGD(8), "8/255"),
        (lambda: PGD(-1), "eps"),
        (lambda: PGD(0.1, "l3"), "norm must be one of"),
        (lambda: PGD(0.1, steps=0), "steps"),
        (lambda: PGD(0.001, levels=256), "less than one"),
        (lambda: Szegedy(box="wrap"), "box must be one of"),
        (lambda: MinimumNorm(bounds=(1, 0)), "bounds"),
    ],
)
def test_bad_settings_are_refused_by_name(make, cause):
    with pytest.raises(InputError, match=cause):
        make()
