import os
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import seed_everything
from PIL import Image

from flashover.callbacks import LastCheckpoint
from flashover.cli import main
from flashover.datamodules import Arrays, MNISTSample
from flashover.digests import digest
from flashover.errors import InputError
from flashover.lightning_modules import Extraction, Views
from flashover.lightning_modules.extraction import head, selection
from flashover.lightning_modules.extraction.answers import Disclosure
from flashover.lightning_modules.extraction.black_box import BlackBox
from flashover.networks import FCNet, LeNet, load_network
from tests.support import QUIET, board, finish, only, rows, same_weights, start, trainer

KINDS = ["probabilities", "top_k", "rounded", "label"]


class Counting:
    """A remote victim that remembers what it was asked, and may go wrong."""

    def __init__(self, model, fails_at=None, failure=None):
        self.model, self.fails_at, self.failure, self.asked = model, fails_at, failure, []

    def __call__(self, images):
        assert not images.requires_grad
        answers = self.model(images).softmax(1)
        if self.fails_at is not None and len(self.asked) >= self.fails_at:
            self.fails_at = None
            return self.failure(answers)
        self.asked += map(digest, images)
        return answers.numpy()


def extract(victim, *callbacks, epochs=5, seed=0, ckpt_path=None, root=".", **settings):
    seed_everything(seed)
    defaults = {
        "budget": 200,
        "selection": "uncertain",
        "query_batch_size": 25,
        "candidates": 500,
        "transfer_samples": 30,
    }
    module = Extraction(
        LeNet((1, 28, 28)), victim, optimizer=lambda p: torch.optim.AdamW(p, 0.005), **defaults | settings
    )
    fit = trainer(root, *callbacks, max_epochs=epochs)
    fit.fit(module, MNISTSample(batch_size=32), ckpt_path=ckpt_path)
    return module, fit


def test_the_budget_is_exact_and_measuring_is_counted_apart(model):
    victim = Counting(model)
    module, fit = extract(victim)
    assert len(victim.asked) == len(set(victim.asked)) == fit.callback_metrics["queries"] == 200
    (metrics,) = fit.test(module, MNISTSample(), verbose=False)
    assert metrics["test/queries"] == 200
    assert metrics["test/measurement_queries"] == len(victim.asked) - 200
    assert 170 < metrics["test/measurement_queries"] <= 200
    images, labels = MNISTSample().test_set.__getitems__(range(1000))
    agrees = (module(images).argmax(1) == model(images).argmax(1)).float()
    assert metrics["test/agreement"] == pytest.approx(agrees[:170].mean())
    module.max_queries = 5000
    (metrics,) = fit.test(module, MNISTSample(), verbose=False)
    assert metrics["test/agreement"] == pytest.approx(agrees.mean())
    assert metrics["test/accuracy"] == pytest.approx((module(images).argmax(1) == labels).float().mean())


def raises(_):
    raise ConnectionError


@pytest.mark.parametrize(
    ("failure", "resume"),
    [
        (raises, True),
        *((f, False) for f in (raises, lambda p: p * torch.nan, torch.log, lambda p: p[:, :4], lambda p: "busy")),
    ],
)
@pytest.mark.slow
def test_a_failing_victim_loses_no_answer(failure, resume, model):
    victim, last = Counting(model, 125, failure), LastCheckpoint()
    with pytest.raises(InputError, match="125 answers so far are kept"):
        extract(victim, last)
    # Another seed gives another student, which must not mean other queries for the round under way.
    module, fit = extract(victim, seed=1, ckpt_path=last.path if resume else None)
    assert len(set(victim.asked)) == 200
    assert len(victim.asked) == 200 + fit.callback_metrics["recheck_queries"] == 204
    if resume:
        assert same_weights(module.state_dict(), extract(Counting(model), root="unbroken")[0].state_dict())


def test_the_cache_is_tied_to_the_victim(model):
    first, same, other = Counting(model), Counting(model), Counting(FCNet())
    for victim in (first, same, other):
        extract(victim, epochs=1, selection="random")
    assert [len(victim.asked) for victim in (first, same, other)] == [200, 4, 200]


class Service:
    """A victim of which nothing can be seen from outside but its answers."""

    def __init__(self, answer):
        self.state = {"answer": answer, "asked": 0}

    def __call__(self, images):
        self.state["asked"] += len(images)
        return self.state["answer"](images)


def box(victim):
    return BlackBox(victim, "", 10, Path("cache"), 64, torch.device("cpu"))


@pytest.mark.parametrize(
    ("first", "second", "rechecks"),
    [
        (lambda z: z.softmax(1), lambda z: (1.2 * z).softmax(1), 4),
        (lambda z: z.argmax(1), lambda z: (z.argmax(1) + 1) % 10, 16),
    ],
)
def test_a_victim_that_has_changed_is_asked_again_and_neither_loses_its_answers(first, second, rechecks, model, digits):
    def answers(reveal):
        victim = Service(lambda images: reveal(model(images)))
        cache = box(victim)
        return cache.ask(digits[0]), victim.state["asked"], cache.rechecks

    before, after = answers(first), answers(second)
    assert not torch.allclose(before[0], after[0])
    truth = second(model(digits[0]))
    assert torch.allclose(after[0], truth if truth.ndim == 2 else F.one_hot(truth, 10).float(), atol=1e-5)
    assert (before[1:], after[1:]) == ((48, 0), (48 + rechecks, 2 * rechecks))
    for reveal, earlier in ((first, before), (second, after)):
        found, asked, counted = answers(reveal)
        assert torch.equal(found, earlier[0])
        assert asked == counted <= 3 * rechecks


def test_two_lambdas_that_nearly_always_agree_share_no_answers(model, digits):
    def remote(version, images):
        return model(images).argmax(1).where((images != digits[0][-1]).flatten(1).any(1), version)

    victims = lambda images: remote(1, images), lambda images: remote(2, images)
    assert [int(box(victim).ask(digits[0])[-1].argmax()) for victim in victims] == [1, 2]


def test_a_victim_that_adds_noise_keeps_its_cache(model, digits):
    noise = np.random.default_rng(0)
    victim = Service(lambda x: (model(x) + torch.from_numpy(noise.normal(0, 0.3, (len(x), 10)))).softmax(1))
    assert torch.equal(box(victim).ask(digits[0]), box(victim).ask(digits[0]))
    assert victim.state["asked"] == 48 + 8


def test_a_victim_that_has_changed_is_copied_as_if_there_were_no_cache(model):
    victim, small = Service(lambda images: model(images).softmax(1)), {"epochs": 2, "budget": 40, "rounds": 2}
    extract(victim, **small)
    victim.state["answer"] = lambda images: model(images).roll(1, 1).softmax(1)
    cached, fresh = (extract(victim, root=root, **small)[0].inquiry for root in (".", "elsewhere"))
    assert len(set(cached.asked.tolist()) & set(fresh.asked.tolist())) >= 38  # rounding may swap near ties
    assert torch.allclose(cached.answers[:10], fresh.answers[:10], atol=1e-4)


def test_a_fit_is_not_resumed_with_a_victim_that_has_changed(model):
    victim, last = Service(lambda images: model(images).softmax(1)), LastCheckpoint()
    extract(victim, last, epochs=1, selection="random", budget=30)
    victim.state["answer"] = lambda images: (2 * model(images)).softmax(1)
    with pytest.raises(InputError, match="another victim"):
        extract(victim, epochs=2, selection="random", budget=30, ckpt_path=last.path)


def logging_victim(images):
    with open("asked.txt", "a") as file:
        file.writelines(f"{digest(image)}\n" for image in images)
    return load_network(os.environ["VICTIM"])(images).argmax(1)


@pytest.mark.slow
def test_the_budget_is_exact_on_two_processes(checkpoint, monkeypatch):
    monkeypatch.setenv("VICTIM", checkpoint)
    recipe = ["--config=mnist/extraction", "--data=MNISTSample", "--model.budget=101", "--model.candidates=300"]
    two = ["--trainer.strategy=ddp", "--trainer.devices=2", "--trainer.max_epochs=3"]
    finish(start("fit", *recipe, "--model.victim=tests.lightning_modules.test_extraction.logging_victim", *two, *QUIET))
    asked = Path("asked.txt").read_text().split()
    assert len(asked) == len(set(asked)) == 101


@pytest.mark.parametrize("temperature", [1, 4, 100])
def test_recovered_targets_are_the_victims_own(temperature):
    victims, students = 5 * torch.randn(20, 10), torch.randn(20, 10)
    recovered = Disclosure().recovered_logits(victims.softmax(1), students)
    assert torch.allclose((recovered / temperature).softmax(1), (victims / temperature).softmax(1), atol=1e-6)
    softened = [(z.double() / temperature).log_softmax(1) for z in (students, victims)]
    expected = temperature**2 * F.kl_div(*softened, log_target=True, reduction="none").sum(1)
    assert torch.allclose(Disclosure().loss(students, victims.softmax(1), temperature), expected.float(), rtol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_zero_probabilities_give_a_finite_loss(kind):
    disclosure, logits = Disclosure(kind), torch.randn(8, 10, requires_grad=True)
    answers = disclosure.of((300 * torch.randn(8, 10)).softmax(1))
    assert (answers == 0).any()
    loss = disclosure.loss(logits, answers, 100).sum()
    loss.backward()
    assert loss.isfinite()
    assert logits.grad.isfinite().all()
    assert disclosure.regression_targets(answers).isfinite().all()


@pytest.mark.parametrize("kind", ["top_k", "rounded"])
def test_hidden_probabilities_are_bounds_and_not_values(kind):
    victims = 4 * torch.randn(50, 10)
    answers = Disclosure(kind).of(victims.softmax(1))
    perfect, shuffled = (Disclosure(kind).loss(z, answers, 100).mean() for z in (victims, victims.roll(1, 1)))
    assert perfect < 1e-3 * shuffled


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_each_kind_of_answer_teaches(kind, checkpoint):
    last = LastCheckpoint()
    module, fit = extract(
        checkpoint, last, answer=kind, budget=400, epochs=15, views=Views(shift=1, mixup=0.2), align=True
    )
    (metrics,) = fit.test(module, MNISTSample(), verbose=False)
    assert metrics["test/agreement"] > 0.85
    assert metrics["test/aligned_accuracy"] == pytest.approx(metrics["test/accuracy"], abs=0.05)
    stored = torch.load(last.path)["state_dict"]
    assert same_weights({f"network.{k}": v for k, v in load_network(last.path).state_dict().items()}, stored)


def test_a_fitted_head_chooses_the_rounds_and_starts_well(model):
    victim = Counting(model)
    module, _ = extract(victim, epochs=0, fit_head=True, selection="confident", budget=600, candidates=1500)
    images = MNISTSample().test_set.__getitems__(range(500))[0]
    assert len(set(victim.asked)) == 600
    assert (module(images).argmax(1) == model(images).argmax(1)).float().mean() > 0.5


def test_a_folder_of_any_images_is_a_pool(model, tmp_path):
    (tmp_path / "pool" / "sub").mkdir(parents=True)
    for n, (mode, suffix) in enumerate([("RGB", "JPG"), ("RGBA", "png"), ("P", "gif"), ("L", "bmp")] * 2):
        Image.effect_noise((20 + 9 * n, 50), 60).convert(mode).save(
            tmp_path / "pool" / "sub" / f"é{n}.{suffix}", suffix.replace("JPG", "JPEG")
        )
    (tmp_path / "pool" / "copy.bmp").write_bytes((tmp_path / "pool" / "sub" / "é3.bmp").read_bytes())
    (tmp_path / "pool" / "notes.txt").write_text("stray")
    with pytest.raises(InputError, match="has 8 distinct images"):
        extract(Counting(model), pool="pool", budget=9)
    victim = Counting(model)
    extract(victim, pool="pool", budget=8, epochs=1)
    assert len(set(victim.asked)) == 8


def test_an_unsplit_pool_keeps_nothing_back_for_testing(model, digits):
    np.savez("pool.npz", x=digits[0][:40].numpy(), y=digits[1][:40].numpy())
    module, _ = extract(model, epochs=1, budget=40, selection="random", pool_data=Arrays("pool.npz", val_share=0))
    assert module.queries == 40


def test_only_a_share_of_each_batch_is_varied(model):
    seen, views = [], Views(shift=3, rotate=20, mixup=1, share=0.25, temperature=3)
    module = Extraction(LeNet((1, 28, 28)), model, budget=32, held_out=0, views=views)
    module.network.register_forward_pre_hook(lambda net, given: seen.append(given[0]) if net.training else None)
    trainer(max_epochs=1).fit(module, MNISTSample(batch_size=32))
    asked = {digest(image / 255) for image in module.inquiry.pool.images[module.inquiry.asked]}
    assert [digest(image) in asked for image in seen[0]] == [False] * 8 + [True] * 24


@pytest.mark.parametrize("adjustment", [0, 0.75])
@pytest.mark.slow
def test_logit_adjustment_leaves_that_share_of_the_pools_leaning_out_of_the_student(adjustment, digits):
    leaning = torch.linspace(-2, 2, 10)
    settings = {"selection": "random", "held_out": 0.1, "logit_adjustment": adjustment, "epochs": 8}
    module, fit = extract(lambda images: leaning.softmax(0).expand(len(images), -1), **settings)
    logits = module.network(digits[0]).mean(0)
    torch.testing.assert_close(logits - logits.mean(), (1 - adjustment) * leaning, atol=0.15, rtol=0)
    assert fit.callback_metrics["val/loss"] < 0.05


def test_a_test_with_no_victim_says_what_it_left_out(model):
    _, fit = extract(Counting(model), last := LastCheckpoint(), epochs=1)
    copy = Extraction(LeNet((1, 28, 28)))
    with pytest.warns(UserWarning, match="Left out: agreement and transfer_rate.*--model.victim"):
        (metrics,) = fit.test(copy, MNISTSample(), ckpt_path=last.path, verbose=False)
    assert "test/accuracy" in metrics


def test_each_image_gets_its_own_low_resolution_crop():
    ramp = torch.linspace(0, 1, 32).expand(200, 1, 32, 32)
    views = Views(low_resolution=24)
    early = views.of(ramp, progress=0.5)
    widths = early[:, 0, 0, -1] - early[:, 0, 0, 0]
    assert early.shape[2:] == (24, 24)
    assert len(widths.unique()) > 100
    assert widths.min() > 0.55
    assert views.of(ramp, progress=0.8) is ramp


def test_groups_are_drawn_in_proportion_to_their_weight():
    groups = torch.cat([torch.zeros(30_000), torch.ones(10_000), torch.full((500,), 2)]).long()
    first = selection.by_group_weight(groups, torch.tensor([0.25, 1.0, 0.0]), torch.rand(len(groups))).argsort()[:1000]
    assert torch.bincount(groups[first], minlength=3).tolist() == pytest.approx([200, 800, 0], abs=40)


def test_ridge_recovers_a_linear_map():
    features, weight = torch.randn(30_000, 5), torch.randn(3, 5)
    found, bias = head.ridge(features + 2, features @ weight.T)
    assert torch.allclose(found, weight, atol=0.05)
    assert torch.allclose(bias, -2 * weight.sum(1), atol=0.2)


@pytest.mark.slow
def test_class_names_favour_the_tasks_own_kind():
    names = ["n02099601", "sports_car", "teapot", "volcano"]  # a golden retriever first
    weights = selection.name_similarity(
        names, ["dog", "cat", "automobile", "truck"], "sentence-transformers/all-MiniLM-L6-v2"
    )
    assert weights[:2].min() > weights[2:].max()


@pytest.mark.slow
def test_one_command_draws_the_curves(checkpoint):
    recipe = [
        "--config=mnist/extraction",
        "--data=MNISTSample",
        f"--model.victim={checkpoint}",
        "--model.candidates=200",
    ]
    small = ["--trainer.max_epochs=2", "--trainer.limit_test_batches=1", "--model.transfer_samples=10", *QUIET]
    main(["curve", *recipe, *small, "--budgets", "40", "80", "--answers", "top_k", "label"])
    assert [(row["answer"], row["queries"]) for row in rows("curve/curve.csv")] == [
        (answer, budget) for answer in ("label", "top 3") for budget in ("40", "80")
    ]
    assert [event.step for event in board("curve/by_budget/label").Scalars("by_budget/agreement")] == [40, 80]
    assert Image.open(only("curve", "curve.png")).width > 500
