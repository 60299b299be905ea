import json
import socket

import pytest
import torch
from lightning.pytorch import LightningModule, seed_everything
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset
from torchvision.transforms.functional import to_tensor

from flashover.attacks import FGSM, PGD, MinimumNorm
from flashover.callbacks import AttackCallback
from flashover.datamodules import MNISTSample
from flashover.errors import InputError
from flashover.lightning_modules import Victim
from flashover.networks import CNNet
from tests.support import ACCELERATORS, QUIET, board, cli, finish, only, rows, same_weights, start, trainer


class Theirs(LightningModule):
    """Knows nothing of Flashover, and caches a tensor in its first forward pass."""

    def __init__(self, network, wrap=lambda logits: logits):
        super().__init__()
        self.network, self.wrap, self.gain = network, wrap, None

    def forward(self, x):
        self.gain = torch.ones(1) if self.gain is None else self.gain
        return self.wrap(self.network(x * self.gain))

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        self(batch["image"] if isinstance(batch, dict) else batch[0])


def loader(inputs, labels, batch_size=7):
    return DataLoader(TensorDataset(inputs, labels), batch_size)


def run(module, loaders, *callbacks, root=".", **options):
    tester = trainer(root, *callbacks, **options)
    tester.test(module, loaders, verbose=False)
    return tester


def test_records_and_metrics_are_those_of_the_attack_itself(model, digits):
    tester = run(
        Theirs(model), loader(*digits), AttackCallback(PGD(0.1)), AttackCallback(MinimumNorm(), "small", eps=1.0)
    )
    for name, result, eps in (("pgd", PGD(0.1)(model, *digits), 0.1), ("small", MinimumNorm()(model, *digits), 1.0)):
        stored = rows(only(".", f"{name}/samples.csv"))
        assert [int(row["index"]) for row in stored] == list(range(48))
        assert [row["success"] == "True" for row in stored] == result.success.tolist()
        assert [float(row["distance"]) for row in stored] == pytest.approx(result.distance.tolist(), rel=0.02)
        assert tester.callback_metrics[f"test/{name}/robust_accuracy"] == pytest.approx(result.accuracy_at(eps).value)
    events = board(tester.log_dir)
    assert {"test/pgd/examples", "test/small/accuracy_curve"} <= set(events.Tags()["images"])
    assert events.Histograms("test/small/distance")[0].histogram_value.num == 48
    assert events.Scalars("test/pgd/samples")[0].value == 48


@pytest.mark.parametrize("target", [3, "random", "least_likely", "all"])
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
def test_other_outputs_dict_batches_and_several_normalising_loaders(wrap, model, digits):
    inputs, labels = digits
    theirs = Theirs(torch.nn.Sequential(torch.nn.Identity(), model), wrap)
    theirs.network.register_forward_pre_hook(lambda _, given: given[0] * 0.3 + 0.1)
    samples = [{"image": (x - 0.1) / 0.3, "label": y} for x, y in zip(inputs, labels, strict=True)]
    callback = AttackCallback(FGSM(0.1), mean=[0.1], std=[0.3])
    tester = run(theirs, [DataLoader(samples[:30], 8), DataLoader(samples[30:], 1)], callback)
    expected = FGSM(0.1)(model, inputs, labels).success.tolist()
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
        assert float(row["png_distance"]) == pytest.approx(float(row["distance"]), rel=0.1, abs=0.03)


def test_mistakes_are_refused(model, digits):
    with pytest.raises(InputError, match="bf16-true"):
        run(Theirs(model), loader(*digits), AttackCallback(FGSM(0.1)), precision="bf16-true")
    with pytest.raises(InputError, match="Two attacks are named"):
        run(Theirs(model), loader(*digits), AttackCallback(FGSM(0.1)), AttackCallback(FGSM(0.2)))
    with pytest.raises(InputError, match="normalised"):
        run(Theirs(model), loader(digits[0] - 0.1, digits[1]), AttackCallback(FGSM(0.1)))


def test_no_run_overwrites_another(model, digits, tmp_path):
    for eps in (0.1, 0.2):
        run(Theirs(model), loader(*digits), AttackCallback(FGSM(eps)), logger=False)
    assert sorted(json.loads(path.read_text())["eps"] for path in tmp_path.rglob("attack.json")) == [0.1, 0.2]


class Stops(AttackCallback):
    def __init__(self, *args, groups=None, **kwargs):
        super().__init__(*args, **kwargs)
        self.groups, self.attacked = groups, 0

    def is_enough(self, waiting):
        return len(waiting) == 10

    def attack_group(self, samples, exports):
        if self.groups is not None and self.attacked == 10 * self.groups:
            raise ZeroDivisionError
        self.attacked += len(samples)
        return super().attack_group(samples, exports)


@pytest.mark.parametrize(("change", "reused"), [(None, 20), ("eps", 0), ("weights", 0), ("data", 19)])
def test_an_interrupted_run_reuses_only_its_own_records(change, reused, model, digits, tmp_path):
    inputs, labels = digits[0].clone(), digits[1]
    with pytest.raises(ZeroDivisionError):
        run(Theirs(model), loader(inputs, labels), Stops(PGD(0.1), groups=2, export_png=True))
    if change == "weights":
        next(model.parameters()).data += 1e-3
    inputs[0] *= 0.5 if change == "data" else 1
    attack = PGD(0.11 if change == "eps" else 0.1)
    resumed, unbroken = Stops(attack, export_png=True), Stops(attack, export_png=True)
    run(Theirs(model), loader(inputs, labels), resumed)
    run(Theirs(model), loader(inputs, labels), unbroken, root="elsewhere")
    assert resumed.attacked == 48 - reused
    assert [r.success for r in resumed.results[0].records] == [r.success for r in unbroken.results[0].records]
    assert len(list(resumed.results[0].folder.rglob("*.png"))) == len(list(unbroken.results[0].folder.rglob("*.png")))
    assert not (tmp_path / "elsewhere" / "unfinished").exists()


class Odd(MNISTSample):
    def read(self, train):
        return super().read(train).subset(torch.arange(101))


ODD_RUN = (
    "--data=tests.callbacks.test_attack_callback.Odd",
    "--data.eval_batch_size=16",
    "--attacks+=PGD",
    "--attacks.eps=0.1",
)


def outcomes(root):
    columns = ("index", "label", "clean_prediction", "success", "input_digest")
    return [[row[column] for column in columns] for row in rows(only(root, "samples.csv"))]


GLOO = ("--trainer.strategy=DDPStrategy", "--trainer.strategy.process_group_backend=gloo")
SET_UPS = [
    pytest.param(1, ["--trainer.strategy=ddp", "--trainer.devices=2"], id="two processes"),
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
