import json
import socket
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningModule, seed_everything
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from PIL import Image
from torch.utils.data import DataLoader, RandomSampler, Subset, TensorDataset
from torchvision.transforms import Normalize
from torchvision.transforms.functional import to_tensor

from flashover.attacks import FGSM, PGD, Audit, FunctionAttack, MinimumNorm
from flashover.callbacks import AttackCallback
from flashover.cli import main
from flashover.datamodules import MNISTSample
from flashover.errors import InputError
from flashover.lightning_modules import Victim
from flashover.networks import CNNet, LeNet
from tests.support import (
    ACCELERATORS,
    QUIET,
    Around,
    board,
    cli,
    exact_distances,
    finish,
    linear_problem,
    only,
    rows,
    same_weights,
    slow_except,
    start,
    trainer,
)


class Theirs(LightningModule):
    """Knows nothing of Flashover, and caches a tensor in its first forward pass."""

    def __init__(self, network, wrap=lambda logits: logits):
        super().__init__()
        self.network, self.wrap, self.gain = network, wrap, None

    def forward(self, x):
        self.gain = x.new_ones(1) if self.gain is None else self.gain
        return self.wrap(self.network(x * self.gain))

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        self(batch["image"] if isinstance(batch, dict) else batch[0])


def loader(inputs, labels, batch_size=7):
    return DataLoader(TensorDataset(inputs, labels), batch_size)


def run(module, loaders, *callbacks, root=".", **options):
    tester = trainer(root, *callbacks, **options)
    tester.test(module, loaders, verbose=False)
    return tester


@pytest.mark.parametrize("kind", [Victim, Theirs, lambda net: Theirs(torch.nn.Sequential(Normalize([0], [1]), net))])
@pytest.mark.slow
def test_a_quick_audit_of_a_module_is_as_quick_as_that_of_its_network(kind, model, digits):
    """It would be a thorough one if anything that the module does were taken for a defence."""
    attack, inputs, labels = Audit(0.05, effort=0.1), digits[0][:8], digits[1][:8]
    trainer(".", AttackCallback(attack)).test(kind(model), DataLoader(TensorDataset(inputs, labels), 8), verbose=False)
    through_callback = sum(int(row["queries"]) for row in rows(only(".", "samples.csv")))
    assert 8 < through_callback <= 1.5 * attack(model, inputs, labels).queries.sum()


def test_records_and_metrics_are_the_exact_ones():
    model, inputs, labels = linear_problem(classes=2, samples=48)
    linf, l2 = (exact_distances(model, inputs, labels, norm) for norm in ("linf", "l2"))
    callbacks = AttackCallback(PGD(midway(linf, 10))), AttackCallback(MinimumNorm(), "small", eps=midway(l2, 32))
    tester = run(Theirs(model), loader(inputs, labels), *callbacks)
    budgeted, least = (rows(only(".", f"{name}/samples.csv")) for name in ("pgd", "small"))
    assert [int(row["index"]) for row in budgeted] == list(range(48))
    assert [row["broken"] == "True" for row in budgeted] == (linf < midway(linf, 10)).tolist()
    assert [float(row["distance"]) for row in least] == pytest.approx(l2.tolist(), rel=0.01, abs=1e-3)
    for name, standing in (("pgd", 10), ("small", 32)):
        assert tester.callback_metrics[f"test/{name}/robust_accuracy"] == pytest.approx(standing / 48)
        assert tester.callback_metrics[f"test/{name}/unreliable"] == 0
    events = board(tester.log_dir)
    assert {"test/pgd/examples", "test/small/accuracy_curve"} <= set(events.Tags()["images"])
    assert events.Histograms("test/small/distance")[0].histogram_value.num == 48
    assert events.Scalars("test/pgd/samples")[0].value == 48


@pytest.mark.parametrize("target", slow_except([3, "random", "least_likely", "all"], "random"))
def test_targets(target, model, digits):
    inputs, labels = (part[:20] for part in digits)
    callback = AttackCallback(MinimumNorm(effort=0.3), target=target)
    tester = run(Theirs(model), loader(inputs, labels), callback)
    records = callback.results[0].records
    assert all(r.success and r.adversarial_prediction == r.target != r.label for r in records)
    targets = [r.target for r in records]
    if target == 3:
        assert targets == [3] * int((labels != 3).sum())
    elif target == "least_likely":
        assert targets == model(inputs).argmin(1).tolist()
    elif target == "random":
        assert len(set(targets)) > 5
    else:
        assert len({(r.index, r.target) for r in records}) == 180
        assert "test/minimum_norm/least_distortion" in board(tester.log_dir).Tags()["images"]


@pytest.mark.slow
def test_training_is_bit_identical_and_the_metric_can_be_monitored():
    def fitted(*callbacks):
        seed_everything(0)
        victim = Victim(CNNet(batch_norm=True))
        fit = trainer(".", *callbacks, max_epochs=4, limit_train_batches=2, limit_val_batches=1, num_sanity_val_steps=1)
        fit.fit(victim, MNISTSample(shift=2, batch_size=16, eval_batch_size=8))
        return victim.state_dict(), fit

    metric = {"monitor": "val/pgd/robust_accuracy", "mode": "max"}
    best = ModelCheckpoint(**metric)
    attacked, fit = fitted(
        AttackCallback(PGD(0.05, steps=3), max_samples=5, every_n_epochs=2), best, EarlyStopping(**metric, patience=9)
    )
    assert same_weights(attacked, fitted()[0])
    assert best.best_model_score is not None
    assert [event.value for event in board(fit.log_dir).Scalars("val/pgd/samples")] == [5, 5, 5]  # epochs 1, 2 and 4


@pytest.mark.parametrize(
    "wrap", [lambda z: (z, None), lambda z: {"logits": z}, lambda z: type("Out", (), {"logits": z})]
)
def test_other_outputs_dict_batches_and_several_normalising_loaders(wrap, linear):
    model, inputs, labels, eps = linear
    theirs = Theirs(torch.nn.Sequential(torch.nn.Identity(), model), wrap)
    theirs.network.register_forward_pre_hook(lambda _, given: given[0] * 0.3 + 0.1)
    samples = [{"image": (x - 0.1) / 0.3, "label": y} for x, y in zip(inputs, labels, strict=True)]
    callback = AttackCallback(FGSM(eps), mean=[0.1], std=[0.3])
    tester = run(theirs, [DataLoader(samples[:20], 8), DataLoader(samples[20:], 1)], callback)
    expected = (exact_distances(model, inputs, labels, "linf") < eps).tolist()
    assert [r.success for found in callback.results for r in found.records] == expected
    assert "test/fgsm/dataloader_1/robust_accuracy" in tester.callback_metrics


def test_exported_pngs_fool_the_model(model, digits):
    callback = AttackCallback(MinimumNorm(), export_png=True, max_samples=12)
    run(Theirs(model), loader(*digits), callback)
    folder = callback.results[0].folder
    stored = [row for row in rows(folder / "samples.csv") if float(row["distance"]) > 0]
    assert len(stored) >= 10
    for row in stored:
        image = to_tensor(Image.open(folder / row["file"]))
        assert model(image[None]).argmax() != int(row["label"])
        assert (image - digits[0][int(row["index"])]).norm() == pytest.approx(float(row["png_distance"]))
    ratios = torch.tensor([float(row["png_distance"]) / float(row["distance"]) for row in stored])
    assert ratios.median() == pytest.approx(1, abs=0.05)  # a single search may end at another boundary


def test_mistakes_are_refused(model, digits):
    with pytest.raises(InputError, match="bf16-true"):
        run(Theirs(model), loader(*digits), AttackCallback(FGSM(0.1)), precision="bf16-true")
    with pytest.raises(InputError, match="Two attacks are named"):
        run(Theirs(model), loader(*digits), AttackCallback(FGSM(0.1)), AttackCallback(FGSM(0.2)))
    with pytest.raises(InputError, match=r"no accuracy at 0\.15"):
        AttackCallback(PGD(0.3), eps=0.15)
    with pytest.raises(InputError, match="is a URL"):
        run(Theirs(model), loader(*digits), AttackCallback(FGSM(0.1)), root="memory://runs", logger=False)
    with pytest.raises(InputError, match="normalised"):
        run(Theirs(model), loader(digits[0] - 0.1, digits[1]), AttackCallback(FGSM(0.1)))


def test_no_run_overwrites_another(model, digits, tmp_path):
    for eps in (0.1, 0.2):
        run(Theirs(model), loader(*digits), AttackCallback(FGSM(eps)), logger=False)
    assert sorted(json.loads(path.read_text())["eps"] for path in tmp_path.rglob("attack.json")) == [0.1, 0.2]


def reported(*arguments):
    main(["report", ".", *arguments, "--out=page.html"])
    models = json.loads(Path("page.json").read_text())["models"]
    return [
        (case["robust_accuracy"]["count"], case["robust_accuracy"]["samples"])
        for m in models
        for case in m["worst_cases"]
    ]


def midway(distances, standing):
    """A budget that leaves that many samples, and is as far as can be from any of them."""
    above, below = distances.sort(descending=True).values[standing - 1 : standing + 1].tolist()
    assert above > 1.02 * below, "too close to call"
    return (above + below) / 2


@pytest.fixture
def linear():
    """A problem, and an L∞ budget at which exactly 10 of its 24 samples stand."""
    model, inputs, labels = linear_problem(classes=2)
    return model, inputs, labels, midway(exact_distances(model, inputs, labels, "linf"), 10)


def test_two_runs_on_a_shuffled_loader_are_one_evaluation(linear):
    model, inputs, labels, eps = linear
    for attack in (FGSM(eps), PGD(eps)):
        run(Theirs(model), DataLoader(TensorDataset(inputs, labels), 5, shuffle=True), AttackCallback(attack))
    assert reported() == [(10, 24)]


@pytest.mark.parametrize(
    ("make", "count"),
    [
        (lambda data: DataLoader(data, 7, sampler=RandomSampler(data, replacement=True, num_samples=100)), 3),
        (lambda data: DataLoader(data, batch_sampler=[[0, 1], [1, 2], [2, 0]]), 3),
        (lambda data: DataLoader(Subset(data, [0, 1, 2] * 30), 7), 3),
        (lambda data: DataLoader(data + data, 4), 6),  # equal rows of a table are samples in their own right
    ],
)
def test_a_sample_that_is_drawn_again_counts_once(make, count, linear):
    model, inputs, labels, eps = linear
    tester = run(Theirs(model), make(TensorDataset(inputs[:3], labels[:3])), AttackCallback(FGSM(eps)), logger=False)
    assert tester.callback_metrics["test/fgsm/samples"] == reported()[0][1] == count


def test_the_same_weights_with_a_defence_are_another_model(linear):
    model, inputs, labels, eps = linear
    inputs = (255 * inputs).round() / 255  # so that the defence changes nothing about a clean sample
    for before in (lambda x: x, lambda x: (255 * x).round() / 255, lambda x: 1 * x):
        run(Theirs(Around(model, before)), loader(inputs, labels), AttackCallback(FGSM(eps)), logger=False)
    reported()
    assert sorted(len(m["attacks"]) for m in json.loads(Path("page.json").read_text())["models"]) == [1, 2]


def test_a_failed_attack_is_unreliable_everywhere(linear, capsys):
    model, inputs, labels, eps = linear
    attack = FunctionAttack(lambda model, x, y: x + 2, eps, "linf", minimises=True)
    tester = run(Theirs(model), loader(inputs, labels), AttackCallback(attack, "broken"))
    assert "n=24) UNRELIABLE" in str(attack(model, inputs, labels))
    assert "n=24) UNRELIABLE" in capsys.readouterr().out
    assert tester.callback_metrics["test/broken/unreliable"] == 1
    assert json.loads(only(".", "attack.json").read_text())["reliable"] is False
    with pytest.raises(SystemExit) as stop:
        reported("--min_robust_accuracy=0.5")
    assert stop.value.code == 2
    (summary,) = json.loads(Path("page.json").read_text())["models"]
    assert not summary["worst_cases"][0]["robust_accuracy"]["reliable"]
    assert not summary["attacks"][0]["robust_accuracy"]["reliable"]
    assert Path("page.html").read_text(encoding="utf-8").count("UNRELIABLE") == 4  # headline, table and two classes


def test_accuracy_near_chance_stops_a_test_early_but_no_fit(model):
    images, labels = MNISTSample().test_set.__getitems__(range(1000))
    seen, shifted = [], loader(images, (labels + 1) % 10, 100)
    theirs = Theirs(model)
    theirs.test_step = lambda batch, batch_idx: seen.append(batch_idx)
    with pytest.raises(InputError, match=r"guessing gets 10\.0%.*`mean`, `std`.*allow_chance_accuracy"):
        run(theirs, shifted, AttackCallback(FGSM(0.1)), logger=False)
    assert len(seen) < 10
    assert not list(Path().rglob("samples.csv"))
    for options in ({"allow_chance_accuracy": True, "max_samples": 100}, {"max_samples": 20}):
        run(theirs, shifted, callback := AttackCallback(FGSM(0.1), **options), logger=False)
        assert len(callback.results[0].records) == options["max_samples"]
    untrained = Victim(LeNet((1, 28, 28)), optimizer=lambda p: torch.optim.SGD(p, 0.0))
    trainer(".", callback := AttackCallback(FGSM(0.1)), max_steps=1, val_check_interval=1).fit(untrained, MNISTSample())
    assert len(callback.results[0].records) == 250


def test_a_checkpoint_is_never_chosen_by_an_earlier_epochs_figure():
    saver = ModelCheckpoint(monitor="val/fgsm/robust_accuracy", mode="max", every_n_epochs=3)
    callback = AttackCallback(FGSM(0.05), max_samples=1, every_n_epochs=9)
    fit = trainer(".", callback, saver, max_epochs=5, limit_train_batches=1, limit_val_batches=1)
    fit.fit(Victim(LeNet((1, 28, 28))), MNISTSample(batch_size=8, eval_batch_size=2))
    assert [event.step for event in board(fit.log_dir).Scalars("val/fgsm/samples")] == [0, 2, 4]


class Odd(MNISTSample):
    def read(self, train):
        return super().read(train).subset(torch.arange(101))


ODD_RUN = (
    "--data=tests.callbacks.test_attack_callback.Odd",
    "--data.eval_batch_size=16",
    "--attacks+=FGSM",  # one step, so that no rounding of another batch can grow into another path
    "--attacks.eps=0.1",
)


def outcomes(root):
    columns = ("index", "label", "clean_prediction", "success", "input_digest")
    return [[row[column] for column in columns] for row in rows(only(root, "samples.csv"))]


GLOO = ("--trainer.strategy=DDPStrategy", "--trainer.strategy.process_group_backend=gloo")
SET_UPS = [
    pytest.param(1, ["--trainer.strategy=ddp", "--trainer.devices=2"], id="two processes", marks=pytest.mark.slow),
    pytest.param(2, [*GLOO, "--trainer.devices=1"], id="two nodes", marks=pytest.mark.slow),
    pytest.param(1, ["--trainer.strategy=ddp", "--trainer.devices=1"], id="one rank", marks=pytest.mark.slow),
]


@pytest.mark.parametrize("accelerator", ACCELERATORS)
@pytest.mark.parametrize(("nodes", "options"), SET_UPS)
def test_101_samples_under_ddp(nodes, options, accelerator, checkpoint):
    """On a GPU, the one rank runs under NCCL, and the two nodes share the card, which only gloo allows."""
    if accelerator == "cuda" and "--trainer.devices=2" in options and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    command = ["test", f"--ckpt_path={checkpoint}", *ODD_RUN, *QUIET, "--trainer.default_root_dir=two"]
    command += [*options, f"--trainer.num_nodes={nodes}", f"--trainer.accelerator={accelerator}"]
    with socket.create_server(("127.0.0.1", 0)) as free:
        torchrun = [
            "-m",
            "torch.distributed.run",
            "--nnodes=2",
            "--master-addr=127.0.0.1",
            f"--master-port={free.getsockname()[1]}",
        ]
    launchers = [[*torchrun, f"--node-rank={rank}"] for rank in (0, 1)] if nodes == 2 else [[]]
    for process in [start(*command, launcher=launcher) for launcher in launchers]:
        finish(process)
    one = cli("test", f"--ckpt_path={checkpoint}", *ODD_RUN, accelerator=accelerator)
    assert len(outcomes("two")) == 101
    assert outcomes("two") == outcomes(one)
    accuracy = [board(only(root, "version_0")).Scalars("test/accuracy")[0].value for root in ("two", one)]
    assert accuracy[0] == accuracy[1]
