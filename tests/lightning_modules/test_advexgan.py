import json
from pathlib import Path
from unittest import mock

import pytest
import torch
from lightning.pytorch import Callback, seed_everything

from flashover.attacks import FGSM, GeneratorAttack
from flashover.callbacks import LastCheckpoint
from flashover.cli import main
from flashover.datamodules import MNISTSample
from flashover.errors import InputError
from flashover.evaluation.evaluator import Evaluator
from flashover.evaluation.tensors import TensorAttacker
from flashover.lightning_modules import AdvExGAN, ConvMuon
from flashover.networks import ConditionalGenerator, FlatGenerator, GatedGenerator, LeNet, ResNet8, load_network
from tests.support import QUIET, board, finish, rows, same_weights, start, trainer, weights


def gan(**settings):
    generator = ConditionalGenerator((1, 28, 28), width=8)
    return AdvExGAN(
        generator, optimizer=lambda p: torch.optim.Adam(p, 0.02), **{"eps": 0.3, "audit_samples": 4} | settings
    )


def trained(root, **settings):
    seed_everything(0)
    last = LastCheckpoint()
    trainer(root, last, max_epochs=2, log_every_n_steps=10).fit(gan(**settings), MNISTSample(batch_size=64))
    return last.path


@pytest.fixture(scope="module")
def generator(checkpoint, tmp_path_factory):
    return str(trained(tmp_path_factory.mktemp("gan"), classifier=checkpoint))


@pytest.fixture
def collapsed(generator):
    stored = torch.load(generator)
    for name, value in stored["state_dict"].items():
        value *= 0 if name.startswith("generator.decode.1.1.") and name.endswith(("weight", "bias")) else 1
    torch.save(stored, "collapsed.ckpt")
    return "collapsed.ckpt"


def test_the_generator_fools_held_out_images_and_the_classifier_stays_frozen(generator, checkpoint, model, digits):
    result = GeneratorAttack(generator)(model, *digits)
    assert result.robust_accuracy.count <= 2
    assert result.distance[result.success].max() <= 0.3 + 1e-6
    assert result.queries.max() == 2
    assert same_weights(load_network(generator).state_dict(), model.state_dict())
    tags = board(generator.removesuffix("checkpoints/last.ckpt")).Tags()
    assert {"train/generator_loss", "train/classifier_loss", "train/perturbation_rms", "val/audit_accuracy"} <= set(
        tags["scalars"]
    )
    assert "val/generator" in tags["images"]


@pytest.mark.slow
def test_a_targeted_generator_reaches_the_class_it_is_told(checkpoint, model, digits):
    attack = GeneratorAttack(trained(".", classifier=checkpoint, target="random"))
    assert attack(model, *digits, targets=(digits[1] + 3) % 10).success_rate.value > 0.7
    with pytest.raises(InputError, match="needs targets"):
        attack(model, *digits)


def test_the_gated_generator_learns_a_gradients_signs_at_any_size():
    """The best attack on two linear classes is the sign of their difference."""
    shape, labels = (2, 7, 9), torch.arange(32) % 2
    best = torch.randn(shape).sign() * (1 - 2 * labels).view(-1, 1, 1, 1)
    generator = GatedGenerator(shape, classes=2, width=8, hidden=16)
    optimizer = ConvMuon(generator.parameters(), 0.05)
    for _ in range(40):
        optimizer.zero_grad()
        (-generator(torch.rand(32, *shape), labels) * best).mean().backward()
        optimizer.step()
    outputs = generator.eval()(torch.rand(32, *shape), labels)
    assert outputs.abs().max() <= 1
    assert (outputs.sign() == best).float().mean() > 0.9


def test_the_published_loss_and_generator():
    module = AdvExGAN(FlatGenerator(), network=LeNet(), loss="likelihood", alpha=0.01, p=4, floor=1e-3)
    logits, outputs = torch.tensor([[0.2, 0.8], [0.6, 0.4]]).log(), torch.tensor([[0.5] * 16, [0.0] * 16])
    assert module.generator_loss(logits, outputs, torch.tensor([1, 1])).tolist() == pytest.approx([0.81, 0.40001])
    assert sum(p.numel() for p in module.generator.parameters()) == 2700 + 5 * 90_000 + 10_000 + 300


@pytest.mark.parametrize(("mode", "classifier_steps"), [("frozen", 0), ("joint", 3), ("adversarial", 6)])
@pytest.mark.slow
def test_modes_and_that_testing_trains_nothing(mode, classifier_steps):
    module = gan(network=ResNet8((1, 28, 28), width=4), mode=mode)
    fit = trainer(max_epochs=1, limit_train_batches=3, limit_val_batches=0, limit_test_batches=1)
    fit.fit(module, MNISTSample(batch_size=8))
    assert module.network.layers[0][1].num_batches_tracked == classifier_steps
    before = {name: value.clone() for name, value in module.state_dict().items()}
    fit.test(module, MNISTSample(eval_batch_size=8), verbose=False)
    assert same_weights(module.state_dict(), before)


def test_resuming_restores_both_optimizers():
    class Stops(Callback):
        def on_train_epoch_start(self, trainer, _):
            if trainer.current_epoch == 1:
                raise ZeroDivisionError

    def fit(*callbacks, **options):
        seed_everything(0)
        module = gan(network=LeNet((1, 28, 28)), mode="adversarial")
        trainer(".", *callbacks, max_epochs=2, limit_train_batches=3, limit_val_batches=0).fit(
            module, MNISTSample(batch_size=8), **options
        )
        return module.state_dict()

    with pytest.raises(ZeroDivisionError):
        fit(last := LastCheckpoint(), Stops())
    assert same_weights(fit(ckpt_path=last.path), fit())


class SavesEachRank(Callback):
    def on_train_end(self, trainer, module):
        torch.save({"state_dict": dict(module.named_parameters())}, f"rank{trainer.global_rank}.pt")


@pytest.mark.slow
def test_ranks_end_equal_under_plain_ddp_and_mixed_precision(checkpoint):
    recipe = [
        "--config=mnist/advexgan",
        "--data=MNISTSample",
        f"--model.classifier={checkpoint}",
        "--model.mode=adversarial",
    ]
    short = ["--trainer.max_epochs=1", "--trainer.limit_train_batches=4", "--model.audit_samples=3"]
    two = ["--trainer.strategy=ddp", "--trainer.devices=2", "--trainer.precision=bf16-mixed"]
    finish(
        start(
            "fit",
            *recipe,
            *short,
            *two,
            *QUIET,
            "--trainer.callbacks+=tests.lightning_modules.test_advexgan.SavesEachRank",
        )
    )
    assert same_weights(weights("rank0.pt"), weights("rank1.pt"))
    assert not torch.equal(
        weights("rank0.pt")["network.layers.0.weight"], weights(checkpoint)["network.layers.0.weight"]
    )


def test_collapse_is_a_failed_attack(collapsed, model, digits):
    with pytest.raises(InputError, match="collapsed"):
        GeneratorAttack(collapsed)(model, *digits)
    with pytest.warns(match="collapsed"):
        (metrics,) = trainer(limit_test_batches=1).test(
            AdvExGAN.load_from_checkpoint(collapsed), MNISTSample(), verbose=False
        )
    assert metrics["test/collapsed"] == 1
    assert metrics["test/generator_accuracy"] != metrics["test/generator_accuracy"]
    assert metrics["test/audit_accuracy"] == 0


@pytest.mark.slow
def test_the_transfer_matrix(generator, collapsed, checkpoint, model, digits, capsys):
    sources = [f"gan={generator}", f"dead={collapsed}", f"self={checkpoint}"]
    main(
        [
            "transfer",
            "--sources",
            *sources,
            "--targets",
            f"lenet={checkpoint}",
            "--eps",
            "51/255",
            "--max_samples=48",
            "--device=cpu",
        ]
    )
    cells = {row["source"]: row for row in rows("transfer/transfer.csv")}
    assert list(cells) == ["clean", "FGSM", "PGD", "Audit", "generator gan", "generator dead", "PGD on self"]
    assert float(cells["FGSM"]["accuracy"]) == FGSM(0.2)(model, *digits).robust_accuracy.value
    assert (
        float(cells["generator gan"]["accuracy"])
        == GeneratorAttack(generator, 0.2)(model, *digits).robust_accuracy.value
    )
    assert (cells["generator dead"]["accuracy"], cells["generator dead"]["against_fgsm"]) == ("", "collapsed")
    assert cells["PGD on self"]["against_fgsm"] == "stronger"
    assert "% (+)" in capsys.readouterr().out
    main(["report", "transfer"])
    (summary,) = json.loads(Path("transfer/report.json").read_text())["models"]
    assert summary["worst_cases"][0]["robust_accuracy"]["value"] <= float(cells["Audit"]["accuracy"])
    assert [attack["name"] for attack in summary["attacks"] if attack["doubts"]] == ["generator_dead"]


def small_transfer(checkpoint, *more):
    return [
        "transfer",
        "--sources",
        checkpoint,
        "--targets",
        checkpoint,
        "--eps=0.3",
        "--attack=FGSM",
        "--device=cpu",
        *more,
    ]


def test_a_transfer_that_was_cut_short_goes_on(checkpoint, monkeypatch):
    with mock.patch.object(Evaluator, "conclude", side_effect=OSError), pytest.raises(SystemExit):
        main(small_transfer(checkpoint, "--max_samples=5"))
    monkeypatch.setattr(TensorAttacker, "attack", lambda *_: pytest.fail("a sample was attacked again"))
    main(small_transfer(checkpoint, "--max_samples=5"))
    assert [row["samples"] for row in rows("transfer/transfer.csv")] == ["5"] * 5
    assert not Path("unfinished").exists()


@pytest.mark.slow
@pytest.mark.longest
def test_a_transfer_on_two_devices_is_that_on_one(checkpoint):
    finish(start(*small_transfer(checkpoint, "--max_samples=21", "--devices=2", "--out=two")))
    main(small_transfer(checkpoint, "--max_samples=21", "--out=one"))
    assert rows("two/transfer.csv") == rows("one/transfer.csv")
    assert json.loads(next(Path("two").rglob("attack.json")).read_text())["settings"]["devices"] == "2 × cpu"
