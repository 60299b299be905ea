import copy
import json
import math
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from flashover.attacks import FGSM, PGD, FunctionAttack, MinimumNorm
from flashover.callbacks import AdversarialTraining, AttackCallback
from flashover.errors import InputError
from flashover.lightning_modules import Victim
from flashover.metrics import CleanAccuracy, MedianDistance, RobustAccuracy, SuccessRate
from flashover.training import TRADES
from tests.support import REPOSITORY, exact_distances, linear_problem, same_weights, trainer

EPS, MEAN, STD = 0.02, 0.5, 0.25


class Theirs(LightningModule):
    """Takes dict batches of normalised images, and a site that shifts the logits."""

    def __init__(self, net: nn.Module | None = None):
        super().__init__()
        self.net, self.seen = net, []

    def forward(self, photo, site=0):
        return self.net(photo * STD + MEAN) + site * torch.tensor([0.0, 0.1], device=photo.device)

    def training_step(self, batch, batch_idx):
        self.seen.append(batch["photo"] * STD + MEAN)
        return F.cross_entropy(self(batch["photo"], batch.get("site", 0)), batch["kind"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1.0)


def loader(inputs, labels, size, **more):
    columns = {"photo": (inputs - MEAN) / STD, "kind": labels, **more}
    return DataLoader([{name: column[n] for name, column in columns.items()} for n in range(len(inputs))], size)


def worst(net, inputs, labels):
    """A linear model of two classes is worst off with each value moved by eps against its weight."""
    return inputs + EPS * (net[1].weight[1 - labels] - net[1].weight[labels]).sign().view_as(inputs).detach()


def swapping(**options):
    return AdversarialTraining(PGD(EPS, steps=3, step_size=EPS), [MEAN], [STD], **options)


def stepped(net, loss, gamma=None):
    """The weights after one step of SGD on `loss(net)`, with the gradient taken at perturbed weights."""
    twin = copy.deepcopy(net)
    if gamma:
        (gradient,) = torch.autograd.grad(loss(twin), twin[1].weight)
        twin[1].weight.data += gamma * twin[1].weight.norm() * gradient / gradient.norm()
    return net[1].weight.detach() - torch.autograd.grad(loss(twin), twin[1].weight)[0]


@pytest.mark.parametrize(("parts", "gamma", "sites"), [(1, None, 0), (2, None, 0), (2, None, 3), (1, 0.2, 3)])
def test_a_step_is_the_closed_form_one(parts, gamma, sites):
    net, inputs, labels = linear_problem(classes=2)
    more = {"site": (torch.arange(24.0) % sites)[:, None]} if sites else {}
    examples = (worst(net, inputs, labels) - MEAN) / STD
    expected = stepped(net, lambda twin: F.cross_entropy(Theirs(twin)(examples, **more), labels), gamma)
    fit = trainer(".", swapping(weight_perturbation=gamma), max_steps=1, accumulate_grad_batches=parts, logger=False)
    fit.fit(Theirs(net), loader(inputs, labels, 24 // parts, **more))
    assert torch.allclose(net[1].weight, expected, atol=1e-5)
    assert "training_step" not in vars(fit.strategy)


@pytest.mark.parametrize("sites", [0, 3])
def test_each_sample_keeps_to_its_own_mask(sites):
    net, inputs, labels = linear_problem(classes=2)
    free, more = torch.rand_like(inputs) < 0.5, {"site": (torch.arange(24.0) % sites)[:, None]} if sites else {}
    expected, module = torch.where(free, worst(net, inputs, labels), inputs), Theirs(net)
    trainer(".", swapping(), max_epochs=1).fit(module, loader(inputs, labels, 24, attack_mask=free, **more))
    assert torch.allclose(module.seen[0], expected, atol=1e-6)


def test_the_budget_warms_up_and_is_exact_under_mixed_precision():
    net, inputs, labels = linear_problem(classes=2)
    fit = trainer(".", swapping(warmup=0.75), max_epochs=4, precision="bf16-mixed", logger=False)
    fit.fit(module := Theirs(net), loader(inputs, labels, 24))
    sizes = [float((seen - inputs).abs().max()) for seen in module.seen]
    assert sizes == pytest.approx([EPS / 3, 2 * EPS / 3, EPS, EPS], abs=1e-6)


def test_the_callbacks_can_be_sent_to_a_spawned_process():
    for callback in (swapping(weight_perturbation=0.01), AttackCallback(FGSM(EPS))):
        assert pickle.loads(pickle.dumps(callback)).attack == callback.attack


def test_on_a_card(gpu):
    net, inputs, labels = linear_problem(classes=2)
    examples = worst(net, inputs, labels)
    fit = trainer(".", swapping(weight_perturbation=0.01), max_steps=1, logger=False, **gpu.trainer_options())
    module = Theirs(net)
    fit.fit(module, loader(inputs, labels, 24))
    assert torch.allclose(module.seen[0].cpu(), examples, atol=1e-6)


def test_only_the_training_pass_reaches_batch_norm():
    net, inputs, labels = linear_problem(classes=2)
    module = Theirs(nn.Sequential(norm := nn.BatchNorm2d(1, momentum=None), net))
    trainer(".", swapping(weight_perturbation=0.01), max_epochs=2, logger=False).fit(module, loader(inputs, labels, 24))
    assert norm.num_batches_tracked == 2
    assert float(norm.running_mean) == pytest.approx(float(torch.cat(module.seen).mean()), abs=1e-6)


def test_normalised_batches_without_their_statistics_are_refused():
    net, inputs, labels = linear_problem(classes=2)
    with pytest.raises(InputError, match="`mean` and `std`"):
        trainer(".", AdversarialTraining(FGSM(EPS)), logger=False).fit(Theirs(net), loader(inputs, labels, 24))


@pytest.mark.slow
def test_two_ranks_take_the_step_of_one():
    Path("fit.py").write_text(
        "from tests.callbacks.test_adversarial_training import *\n"
        "net, inputs, labels = linear_problem(classes=2)\n"
        "options = dict(max_steps=1, accumulate_grad_batches=2, devices=2, strategy='ddp', logger=False)\n"
        "fit = trainer('.', swapping(weight_perturbation=1e-7), **options)\n"
        "fit.fit(Theirs(net), loader(inputs, labels, 6))\n"
        "torch.save(net.state_dict(), f'{fit.global_rank}.pt')\n"
        "fit.strategy.barrier()\n"
    )
    subprocess.run(
        [sys.executable, "fit.py"], env={**os.environ, "PYTHONPATH": str(REPOSITORY)}, check=True, timeout=200
    )
    net, inputs, labels = linear_problem(classes=2)
    expected = stepped(net, lambda twin: F.cross_entropy(twin(worst(net, inputs, labels)), labels))
    assert same_weights(torch.load("0.pt"), torch.load("1.pt"))
    assert torch.allclose(torch.load("0.pt")["1.weight"], expected, atol=1e-5)


def test_trades_is_the_papers_loss():
    """With two classes the divergence grows either way along the weights, so its maxima are the two corners."""
    net, inputs, labels = linear_problem(classes=2)
    trades = TRADES(PGD(EPS, steps=3, step_size=EPS), beta=3)
    torch.manual_seed(1)
    examples = trades.examples(net, inputs, labels)
    corner = worst(net, inputs, labels) - inputs
    toward = ((examples - inputs) * corner).flatten(1).sum(1).sign().view(-1, 1, 1, 1)
    assert torch.allclose(examples, inputs + toward * corner, atol=1e-6)
    assert set(toward.flatten().tolist()) == {-1, 1}  # the labels have no say
    divergence = F.kl_div(net(examples).log_softmax(1), net(inputs).softmax(1), reduction="batchmean")
    expected = F.cross_entropy(net(inputs), labels) + 3 * divergence
    torch.manual_seed(1)
    found = trades(net, inputs, labels)
    assert torch.allclose(*(torch.autograd.grad(loss, net[1].weight)[0] for loss in (found, expected)), atol=1e-6)
    start = TRADES(PGD(EPS, steps=1, step_size=1e-9)).examples(net, inputs, labels) - inputs
    assert float(start.std()) == pytest.approx(0.001, rel=0.1)


def test_a_victim_perturbs_its_weights_and_keeps_the_users_checkpoint_callback():
    net, inputs, labels = linear_problem(classes=2)
    expected = stepped(net, lambda twin: F.cross_entropy(twin(worst(net, inputs, labels)), labels), 0.2)
    options = {"optimizer": lambda p: torch.optim.SGD(p, 1.0), "scheduler": None, "mixed_precision": False}
    victim, own = Victim(net, attack=FGSM(EPS), weight_perturbation=0.2, **options), ModelCheckpoint("own")
    trainer(".", own, max_epochs=1).fit(victim, *[DataLoader(TensorDataset(inputs, labels), 24)] * 2)
    for path in (own.best_model_path, victim.best_path):
        assert torch.allclose(torch.load(path)["state_dict"]["network.1.weight"], expected, atol=1e-5)


def test_a_fraction_works_in_the_users_own_command_line(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["theirs"])
    attack = {"class_path": "flashover.attacks.PGD", "init_args": {"eps": "8/255", "step_size": "2 / 255"}}
    callback = {"class_path": "flashover.callbacks.AdversarialTraining", "init_args": {"attack": attack}}
    built = LightningCLI(
        Theirs, run=False, args=[f"--trainer.callbacks+={json.dumps(callback)}"], seed_everything_default=0
    )
    (found,) = (each.attack for each in built.trainer.callbacks if isinstance(each, AdversarialTraining))
    assert found == PGD(8 / 255, step_size=2 / 255)
    assert type(found.eps) is float


def test_the_metrics_log_from_a_validation_step_of_ones_own():
    net, inputs, labels = linear_problem(classes=2, samples=11)
    exact = exact_distances(net, inputs, labels)
    labels[0], exact[0] = 1 - labels[0], 0
    eps = float(exact.sort().values[6:8].mean())

    class Validating(LightningModule):
        def __init__(self):
            super().__init__()
            metrics = {"robust": RobustAccuracy(eps), "clean": CleanAccuracy(), "fooled": SuccessRate()}
            self.net, self.metrics = net, nn.ModuleDict(metrics | {"median": MedianDistance()})

        def validation_step(self, batch, batch_idx):
            result = MinimumNorm(effort=0.2)(self.net, *batch)
            for name, metric in self.metrics.items():
                metric.update(result)
                self.log(name, metric)

    (found,) = trainer(logger=False).validate(Validating(), DataLoader(TensorDataset(inputs, labels), 8), verbose=False)
    assert found == pytest.approx(
        {"robust": 4 / 11, "clean": 10 / 11, "fooled": 1, "median": float(exact.median())}, rel=0.02
    )

    failed = FunctionAttack(lambda _, x, y: x + 5, eps=0.1)(net, inputs, labels)
    assert math.isnan((robust := RobustAccuracy())(failed))
    assert str(robust.proportion()).endswith("n=11) UNRELIABLE")
