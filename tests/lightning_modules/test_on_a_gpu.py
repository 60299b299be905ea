"""The callback and the modules under a Trainer, on a pretend card and on a real one where there is one."""

import pytest
import torch
from PIL import Image
from torchvision.transforms.functional import to_tensor

from flashover.attacks import PGD, SpeechAttack
from flashover.callbacks import AttackCallback, LastCheckpoint
from flashover.datamodules import MNISTSample, SpeechClips
from flashover.datamodules.tensors import Images
from flashover.lightning_modules import AdvExGAN, Extraction, SpeechVictim, Victim, Views
from flashover.networks import ConditionalGenerator, LeNet, load_network
from tests import tiny_speech
from tests.callbacks.test_attack_callback import Theirs, loader, midway
from tests.support import exact_distances, linear_problem, only, trainer


@pytest.fixture
def on_card(gpu):
    """Makes Trainers for the card, in deterministic mode, which they would leave on for the whole process."""
    benchmark = torch.backends.cudnn.benchmark
    yield lambda *callbacks, **options: trainer(".", *callbacks, deterministic=True, **gpu.trainer_options(), **options)
    torch.use_deterministic_algorithms(False)
    torch.backends.cudnn.benchmark = benchmark


class Few(MNISTSample):
    def read(self, train):
        return super().read(train).subset(torch.arange(40 if train else 16))


def test_pixels_become_the_same_floats_as_on_the_host(gpu):
    levels = torch.arange(256, dtype=torch.uint8).view(1, 1, 16, 16)
    served, _ = Images(levels.cuda(), torch.zeros(1).long().cuda()).__getitems__([0])
    assert served.is_cuda
    assert torch.equal(served.cpu(), levels / 255)


@pytest.mark.parametrize("options", [{}, {"mean": [0.0], "std": [1.0]}])
@pytest.mark.slow
def test_the_callback_gives_the_exact_figure(options, on_card):
    model, inputs, labels = linear_problem(classes=2)
    callback = AttackCallback(PGD(midway(exact_distances(model, inputs, labels, "linf"), 10), steps=12), **options)
    (metrics,) = on_card(callback).test(Theirs(model), loader(inputs, labels), verbose=False)
    assert metrics["test/pgd/robust_accuracy"] == pytest.approx(10 / 24)
    assert callback.results[0].settings["devices"] == "1 × cuda"
    assert only(".", "examples.png")


@pytest.mark.slow
def test_exported_pngs_reach_their_targets_on_the_host(model, digits, on_card):
    callback = AttackCallback(PGD(102 / 255, steps=12), target="random", export_png=True, max_samples=4)
    on_card(callback).test(Theirs(model), loader(*digits), verbose=False)
    (found,) = callback.results
    saved = [record for record in found.records if record.extra["png_success"]]
    assert len(saved) >= 3
    for record in saved:
        assert model.cpu()(to_tensor(Image.open(found.folder / record.extra["file"]))[None]).argmax() == record.target


def test_a_speech_attack_is_recorded(tmp_path, on_card):
    tiny_speech.save(tmp_path / "clips" / "a.wav", tiny_speech.clip(0.3))
    victim = SpeechVictim(network=tiny_speech.TinyCTC(), symbols=tiny_speech.SYMBOLS)
    callback = AttackCallback(SpeechAttack(start_db=-20, patience=1, steps=150))
    on_card(callback).test(victim, SpeechClips("clips", "AB"), verbose=False)
    assert [record.adversarial_prediction for record in callback.results[0].records] == ["AB"]
    assert only(".", "wav/a.wav")


@pytest.mark.parametrize("trades", [None, 3.0])
@pytest.mark.slow
def test_adversarial_training_takes_the_steps_that_it_takes_on_the_host(trades, on_card):
    def step(make_trainer, eps):
        network, inputs, labels = linear_problem(classes=2)
        sgd = {"optimizer": lambda p: torch.optim.SGD(p, 0.1), "scheduler": None, "mixed_precision": False}
        torch.manual_seed(0)
        victim, batches = Victim(network, attack=PGD(eps, steps=12), trades=trades, **sgd), loader(inputs, labels, 12)
        make_trainer(max_epochs=1).fit(victim, batches, batches)
        return load_network(victim.best_path)[1].weight.detach().cpu()

    host, unattacked = step(trainer, 0.02), step(trainer, 1e-6)
    assert (step(on_card, 0.02) - host).norm() < 0.1 * (unattacked - host).norm()


@pytest.mark.parametrize(("mode", "target"), [("frozen", None), ("adversarial", "random")])
@pytest.mark.slow
def test_advexgan_trains_and_is_audited(mode, target, model, on_card):
    generator = ConditionalGenerator((1, 28, 28), width=4)
    before = [parameter.detach().clone() for parameter in generator.parameters()]
    module = AdvExGAN(generator, network=model, mode=mode, target=target, eps=0.5, audit_samples=2)
    fit = on_card(max_epochs=1)
    fit.fit(module, Few(batch_size=16, val_share=0.2, shift=1))
    assert fit.callback_metrics["val/audit_accuracy"] == fit.callback_metrics["val/collapsed"] == 0
    assert all(
        now.isfinite().all() and not torch.equal(now.cpu(), then)
        for now, then in zip(generator.parameters(), before, strict=True)
        if now.ndim == 4
    )
    assert only(".", "generator.png")


@pytest.mark.parametrize(
    "settings", [{"selection": "uncertain"}, {"selection": "confident", "fit_head": True, "align": True}]
)
@pytest.mark.slow
def test_extraction_asks_about_the_hosts_floats_and_measures_the_copy(settings, checkpoint, model, on_card):
    asked, last, data = [], LastCheckpoint(), Few(batch_size=16)

    def victim(images):
        asked.append(images)
        return model(images).softmax(1)

    views, plan = Views(shift=1, flip=True, mixup=0.5), {"budget": 24, "rounds": 2, "held_out": 0.1}
    module = Extraction(LeNet((1, 28, 28)), victim, views=views, transfer_samples=2, **plan, **settings)
    on_card(last, max_epochs=2).fit(module, data)
    pixels = torch.cat(asked)
    assert len(pixels) == 24
    assert torch.equal((255 * pixels).round() / 255, pixels)

    # A victim from a checkpoint runs on the card too.
    tested = Extraction.load_from_checkpoint(last.path, victim=checkpoint)
    (metrics,) = on_card().test(tested, data, verbose=False)
    images, _ = data.test_set.__getitems__(range(16))
    agreement = (load_network(last.path)(images).argmax(1) == model(images).argmax(1)).float().mean()
    assert metrics["test/agreement"] == pytest.approx(agreement, abs=1 / 16)  # a barely trained student has near ties
    assert metrics["test/measurement_queries"] == 18


def test_mixup_draws_its_weights_on_the_host(gpu, monkeypatch):
    """Apple's MPS cannot draw from a Dirichlet distribution."""
    draw = torch._sample_dirichlet
    monkeypatch.setattr(torch, "_sample_dirichlet", lambda x: pytest.fail("on the card") if x.is_cuda else draw(x))
    weights = Views(mixup=0.5).blend_weights(torch.zeros(4000, 1).cuda())
    assert weights.is_cuda
    assert (float(weights.mean()), float(weights.var())) == pytest.approx((0.5, 1 / 8), abs=0.03)
