"""Each test runs on the pretend device, and on a real card where there is one."""

import itertools
from dataclasses import dataclass

import pytest
import torch
from torch import nn

from flashover.attacks import (
    APGD,
    FGSM,
    PGD,
    Audit,
    BudgetAttack,
    CarliniWagnerL2,
    FunctionAttack,
    MinimumNorm,
    PreparedModel,
    SpeechAttack,
    Square,
    Szegedy,
)
from flashover.attacks.speech import decoding
from flashover.attacks.speech.prepared import PreparedRecogniser
from tests.support import Around, exact_distances, in_three_layers, linear_problem, needs_cuda
from tests.tiny_speech import clip, recogniser

slow = pytest.mark.slow


def deep_linear(samples=6, classes=3):
    """The model, inputs and labels on the card, and the model as one layer on the host."""
    model, inputs, labels = linear_problem(classes, samples, shape=(1, 4, 4))
    return in_three_layers(model).cuda(), inputs.cuda(), labels.cuda(), model


def tuned(model, inputs):
    prepared = PreparedModel(model)
    prepared.tune_now(inputs)
    return prepared


@pytest.mark.parametrize(
    ("make", "norm", "slack"),
    [
        (FGSM, "linf", 1.05),
        (lambda *a: PGD(*a, steps=20), "linf", 1.1),
        (lambda *a: APGD(*a, steps=13), "l2", 1.1),
        (lambda *a: Square(*a, queries=41), "linf", 2),
        pytest.param(lambda *a: Square(*a, queries=100), "l2", 3, marks=slow),
        pytest.param(lambda *a: PGD(*a, steps=20, levels=4096), "l2", 1.2, marks=slow),
        pytest.param(Audit, "linf", 1.02, marks=slow),
        pytest.param(Audit, "l2", 1.02, marks=slow),
        (lambda e, n: FunctionAttack(lambda *a: FGSM(e)(*a).adversarial, e, n), "linf", 1.05),
    ],
)
def test_a_budget_attack_breaks_what_the_closed_form_allows(make, norm, slack, gpu):
    model, inputs, labels, flat = deep_linear(classes=2)
    exact = exact_distances(flat, inputs.cpu(), labels.cpu(), norm)
    eps = 0.9 * float(exact.max())
    success = make(eps, norm)(tuned(model, inputs), inputs, labels).success.cpu()
    assert success[exact < eps / slack].all()
    assert success.any()
    assert not success[exact > eps].any()
    assert gpu.failed_captures == 0


@pytest.mark.parametrize(
    "attack",
    [
        MinimumNorm(),
        *(pytest.param(MinimumNorm(norm), marks=slow) for norm in ("linf", "l1")),
        pytest.param(MinimumNorm(levels=2**16), marks=slow),
        pytest.param(CarliniWagnerL2(search_steps=2, steps=20), marks=slow),
        *(pytest.param(Szegedy(optimizer=o, search_steps=2, steps=20), marks=slow) for o in ("adam", "lbfgs")),
    ],
    ids=lambda attack: f"{type(attack).__name__}-{attack.space.norm.name}",
)
def test_a_minimising_attack_lands_on_the_closed_form_through_graphs_in_float16(attack, gpu):
    model, inputs, labels, flat = deep_linear()
    exact, prepared = exact_distances(flat, inputs.cpu(), labels.cpu(), attack.space.norm.name), tuned(model, inputs)
    assert prepared.subject.networks.resolution == torch.finfo(torch.float16).eps
    assert torch.allclose(attack(prepared, inputs, labels).distance.cpu(), exact, rtol=0.05, atol=2e-3)
    assert gpu.replays > 0
    assert gpu.failed_captures == 0


@slow
@pytest.mark.parametrize("attack", [PGD(0.15, steps=20), MinimumNorm("linf")], ids=["PGD", "MinimumNorm"])
def test_a_convolutional_network_gives_the_hosts_figure(attack, model, digits, gpu):
    inputs, labels = (part[:16] for part in digits)
    expected, result = attack(model, inputs, labels), attack(model.cuda(), inputs.cuda(), labels.cuda())
    assert abs(result.accuracy_at(0.15).count - expected.accuracy_at(0.15).count) <= 1
    assert torch.equal(model.cpu()(result.adversarial.cpu()).argmax(1), result.adversarial_prediction.cpu())
    assert gpu.replays > 0


def test_many_captures_hold_no_more_memory_than_a_few(gpu):
    model, inputs, labels, _ = deep_linear()
    prepared, reserved = tuned(model, inputs), []
    for seed in range(5):
        PGD(0.01, steps=12).perturb(prepared, inputs, labels, seed)
        reserved.append(torch.cuda.memory_reserved())
    assert gpu.replays == 5 * 11
    assert reserved[-1] <= reserved[1]


def test_a_saturated_loss_keeps_its_gradient_in_float16(gpu):
    model, inputs, labels, flat = deep_linear(classes=2)
    lead = Around(model, after=lambda z: z + 25 * nn.functional.one_hot(z.argmax(1), 2))

    def wrong_class_probability(logits, rows):
        return logits.softmax(1).gather(1, 1 - rows.anchor)

    attack = PGD(0.01, steps=1, random_start=False)
    found = attack.perturb(tuned(lead, inputs), inputs, labels, 0, wrong_class_probability)
    uphill = (flat[1].weight[1 - labels.cpu()] - flat[1].weight[labels.cpu()]).sign()
    assert torch.equal((found - inputs).flatten(1).sign().cpu(), uphill)


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    strict = not torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(False)
    assert strict


@pytest.mark.filterwarnings("ignore:.*deterministic")
def test_deterministic_mode_with_a_layer_that_has_no_such_backward_pass(deterministic, gpu):
    model, inputs, labels, _ = deep_linear()
    resizing = Around(model, before=lambda x: nn.functional.interpolate(x, 4, mode="bicubic"))
    assert PGD(0.3, steps=3)(resizing, inputs, labels).success.all()


@pytest.mark.parametrize("together", [None, pytest.param(True, marks=slow)])
def test_speech_in_deterministic_mode(together, deterministic, gpu):
    model, clips = recogniser().cuda(), [clip(0.2).cuda(), clip(0.25, 1).cuda()]
    attack = SpeechAttack(mode="unbounded", start_db=-10, rate=0.2)
    for result in attack(PreparedRecogniser(model, together), clips, targets="A"):
        assert result.success
        assert decoding.greedy(model([result.adversarial])[0], model.alphabet) == "A"


def test_every_level_is_a_files_and_either_way_of_dividing_counts(gpu):
    levels = torch.arange(256.0).view(1, -1)
    attack, clean = FGSM(1, levels=256), torch.zeros(1, 256).cuda()
    assert torch.equal(attack.domain.like(clean).round((levels / 255).cuda()).cpu(), levels / 255)
    for example in ((levels / 255).cuda(), levels.cuda() / 255):
        assert attack.judge(lambda x: x.sum(1) - 1, clean, example).success.all()


def test_a_model_that_draws_on_the_device_is_seen_to_be_random(gpu):
    model, inputs, labels, _ = deep_linear()
    seldom = Around(model, before=lambda x: x + 0.1 * (torch.rand_like(x[:, :, :1, :1]) < 1e-3))
    before = torch.cuda.get_rng_state()
    assert "random" in FGSM(0.01)(seldom, inputs, labels).notes[0]
    assert torch.equal(torch.cuda.get_rng_state(), before)


@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: lambda x: m(x)], ids=["module", "function"])
def test_a_recurrent_network(wrap, gpu):
    reader = Around(nn.LSTM(3, 4, batch_first=True), after=lambda found: 20 * found[0][:, -1]).cuda()
    assert PGD(1, steps=5)(wrap(reader), torch.rand(4, 5, 3).cuda()).queries.max() < 10
    assert torch.backends.cudnn.enabled


def test_an_attack_of_the_users_may_keep_a_counter_and_make_a_field(gpu):
    counter, seen = itertools.count(), []

    @dataclass(frozen=True)
    class Late(BudgetAttack):
        def search(self, search):
            def step(r):
                _, gradient = search.gradient(r, r.x, lambda logits: search.goal.margin(logits, r.anchor))
                r.total = getattr(r, "total", 0) + gradient
                seen.append(next(counter))
                r.x = search.space.project(r.x + (seen[-1] == 19) * r.total.sign(), r.clean)

            search.run(step, search.rows(), 20)

    model, inputs, labels, _ = deep_linear(classes=2)
    assert Late(0.3)(model, inputs, labels).success.all()
    assert seen == list(range(20))


def waits(x):
    return x * (x.sum().item() >= 0)


def full_under_capture(x):
    if torch.cuda.is_current_stream_capturing():
        raise torch.OutOfMemoryError
    return x


def drifts_under_capture(x):
    return x.flip(3) if torch.cuda.is_current_stream_capturing() else x


@pytest.mark.parametrize("fault", [waits, full_under_capture, drifts_under_capture])
def test_a_capture_that_fails_costs_neither_the_answer_nor_the_capacity(fault, gpu):
    model, inputs, labels, _ = deep_linear(samples=32)
    attack, prepared = PGD(0.01, steps=12), tuned(Around(model, fault), inputs)
    capacity = prepared.subject.batches.capacity
    found = attack.perturb(prepared, inputs, labels)
    assert gpu.failed_captures == 1
    assert torch.allclose(found, attack.perturb(tuned(model, inputs), inputs, labels), atol=1e-6)
    assert prepared.subject.batches.capacity == capacity


@needs_cuda
def test_a_card_that_really_runs_out_of_memory_gives_the_same_answer():
    def greedy(x):
        torch.empty(len(x) * torch.cuda.mem_get_info()[1] // 20, dtype=torch.uint8, device="cuda")
        return x

    model, inputs, labels, _ = deep_linear(samples=48)
    found = PreparedModel(Around(model, greedy), fast=False)
    assert torch.equal(FGSM(0.03)(found, inputs, labels).success, FGSM(0.03)(model, inputs, labels).success)
    assert found.subject.batches.capacity < 20
