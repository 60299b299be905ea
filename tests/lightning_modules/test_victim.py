import copy
import os
import signal

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback, seed_everything
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.utils.data import DataLoader, TensorDataset

from flashover.attacks import FGSM, PGD, PreparedModel
from flashover.callbacks import LastCheckpoint
from flashover.datamodules import MNISTSample
from flashover.errors import InputError
from flashover.lightning_modules import OneCycle, TwoStageCosine, Victim
from flashover.networks import FCNet, LeNet, ResNet8, load_network
from tests.support import board, cli, linear_problem, only, same_weights, trainer


def rates(kind, steps, **settings):
    optimizer = torch.optim.SGD([torch.zeros(1)], 5e-3)
    schedule, seen = kind(optimizer, **settings), []
    schedule.stretch(steps)
    for _ in range(steps):
        seen.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        schedule.step()
    return seen


def test_schedules():
    assert rates(OneCycle, 4, warmup=0.5) == pytest.approx([1.25e-3, 3.75e-3, 3.75e-3, 1.25e-3])
    e3 = rates(TwoStageCosine, 2500)
    assert [e3[n] for n in (0, 1000, 1999, 2000, 2499)] == pytest.approx([5e-3, 2.75e-3, 5e-4, 1e-3, 5e-4], rel=0.01)


def test_a_network_passed_in_eval_mode_still_trains_in_train_mode():
    network = ResNet8((1, 28, 28), width=4).eval()
    trainer(max_steps=1, limit_val_batches=0).fit(Victim(network), MNISTSample(batch_size=8))
    assert network.layers[0][1].num_batches_tracked == 1
    assert all(p.is_contiguous() for p in network.parameters())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x, y: (x, y + 3), "labels range"),
        (lambda x, y: (x * torch.nan, y), "NaN"),
        (lambda x, y: (x[..., :9], y), "does not fit"),
    ],
)
def test_bad_training_data_is_refused(change, cause, digits):
    with pytest.raises(InputError, match=cause):
        trainer(max_epochs=1).fit(Victim(FCNet()), DataLoader(TensorDataset(*change(*digits)), 48))


class Terminates(Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.step:
            os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.parametrize("step", [2, 4, 6])
@pytest.mark.slow
def test_sigterm_saves_and_resuming_reaches_the_same_weights(step):
    def fit(*callbacks, seed=0, **options):
        seed_everything(seed)
        victim = Victim(FCNet(), attack=PGD(0.1, steps=1), robust_samples=8)
        data = MNISTSample(batch_size=10, shift=1, val_share=0.99)  # five batches
        trainer(".", *callbacks, max_epochs=3, limit_val_batches=1).fit(victim, data, **options)
        return victim.state_dict()

    last, handler = LastCheckpoint(), signal.getsignal(signal.SIGTERM)
    with pytest.raises(SIGTERMException):
        fit(last, Terminates(step))
    signal.signal(signal.SIGTERM, handler)
    assert torch.load(last.path)["global_step"] == step + 1
    assert same_weights(fit(seed=1, ckpt_path=last.path), fit())


@pytest.mark.parametrize("attack", [FGSM(0.02), PGD(0.02, steps=3, step_size=0.02)])
def test_a_step_of_adversarial_training_is_the_closed_form_one(attack):
    """The worst input of a linear model of two classes moves each value by eps against its weight."""
    network, inputs, labels = linear_problem(classes=2)
    twin = copy.deepcopy(network)
    worst = inputs + 0.02 * (twin[1].weight[1 - labels] - twin[1].weight[labels]).sign().view_as(inputs).detach()
    F.cross_entropy(twin(worst), labels).backward()
    victim = Victim(
        network, optimizer=lambda p: torch.optim.SGD(p, 1.0), scheduler=None, attack=attack, mixed_precision=False
    )
    trainer(max_steps=1).fit(victim, DataLoader(TensorDataset(inputs, labels), len(inputs)))
    assert torch.allclose(network[1].weight, twin[1].weight - twin[1].weight.grad, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"attack": PGD(0.15, steps=3)}, {"attack": PGD(0.15, steps=3), "trades": 3.0}])
def test_adversarial_training_makes_a_robust_model(settings, model, digits):
    victim = Victim(LeNet((1, 28, 28)), optimizer=lambda p: torch.optim.AdamW(p, 0.01), attack_warmup=0.3, **settings)
    fit = trainer(max_epochs=3)
    fit.fit(victim, MNISTSample(batch_size=64))
    logged = [event.value for event in board(fit.log_dir).Scalars("val/robust_accuracy")]
    assert torch.load(victim.best_path)["flashover"]["best"]["robust_accuracy"] == pytest.approx(max(logged))
    robust, plain = (PGD(0.15)(m, *digits).robust_accuracy.value for m in (load_network(victim.best_path), model))
    assert robust > plain + 0.3


def test_training_examples_follow_the_changing_weights(digits):
    network = ResNet8((1, 28, 28), width=4).eval()
    prepared, passes = PreparedModel(network), []
    prepared.tune_now(digits[0])
    network.load_state_dict(ResNet8((1, 28, 28), width=4).state_dict())
    prepared.refresh()
    network.register_forward_pre_hook(lambda *_: passes.append(1))
    found = prepared.coarse(digits[0])
    assert not passes  # a copy did the work
    assert torch.allclose(found, network(digits[0]), atol=1e-5)


def test_catastrophic_overfitting_is_noticed_and_the_best_weights_kept(model):
    class Wrecks(Callback):
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1:
                module.network.load_state_dict(LeNet((1, 28, 28)).state_dict())

    victim = Victim(model, optimizer=lambda p: torch.optim.SGD(p, 0.0), attack=FGSM(0.05))
    fit = trainer(".", Wrecks(), max_epochs=2, limit_train_batches=1)
    with pytest.warns(match="Catastrophic overfitting"):
        fit.fit(victim, MNISTSample())
    assert fit.callback_metrics["val/catastrophic_overfitting"] == 1
    assert torch.load(victim.best_path)["epoch"] == 0


def test_no_fit_overwrites_anothers_best_checkpoint():
    kept = []
    for callbacks in ([], [], [LastCheckpoint()]):
        victim = Victim(FCNet(), attack=FGSM(0.05), robust_samples=4)
        fit = trainer(".", *callbacks, max_epochs=1, limit_train_batches=1, limit_val_batches=1, logger=False)
        fit.fit(victim, MNISTSample(batch_size=8, eval_batch_size=4))
        kept.append((victim.best_path, victim.network.state_dict()))
    assert all(same_weights(load_network(path).state_dict(), weights) for path, weights in kept)
    assert victim.best_path.parent == callbacks[0].path.parent


def test_resuming_from_the_best_checkpoint_reaches_the_same_weights():
    def fit(epochs, **options):
        seed_everything(0)
        victim = Victim(FCNet(), attack=FGSM(0.05), robust_samples=4, scheduler=None)
        trainer(max_epochs=epochs, limit_val_batches=1).fit(
            victim, MNISTSample(batch_size=20, val_share=0.99), **options
        )
        return victim

    assert same_weights(fit(2, ckpt_path=fit(1).best_path).state_dict(), fit(2).state_dict())


class Cramped(FCNet):
    """Runs out of memory on more than so many samples, under attack or in training."""

    def __init__(self, attacked, trained):
        super().__init__()
        self.most = {False: attacked, True: trained}

    def forward(self, x):
        if torch.is_grad_enabled() and len(x) > self.most[self.training]:
            raise torch.OutOfMemoryError
        return super().forward(x)


@pytest.mark.parametrize("trades", [None, 1.0])
def test_adversarial_training_recovers_from_a_full_memory_or_says_what_to_lower(trades):
    def fit(*most, eps=0.1):
        seed_everything(0)
        victim = Victim(
            Cramped(*most), attack=PGD(eps, steps=1), trades=trades, optimizer=lambda p: torch.optim.SGD(p, 0.1)
        )
        trainer(max_steps=2, limit_val_batches=0).fit(victim, MNISTSample(batch_size=32))
        return torch.cat([parameter.flatten() for parameter in victim.parameters()])

    roomy = fit(64, 64)
    assert (fit(5, 64) - roomy).norm() < 0.1 * (fit(64, 64, eps=1e-6) - roomy).norm()
    with pytest.raises(InputError, match=r"Lower .*--data\.batch_size"):
        fit(64, 5)


@pytest.mark.slow
@pytest.mark.longest
def test_the_mnist_recipe_reaches_99_percent(data_root):
    last = only(cli("fit", "--config=mnist/victim", f"--data.root={data_root}"), "last.ckpt")
    tested = cli("test", f"--ckpt_path={last}", root="tested")
    assert board(only(tested, "version_0")).Scalars("test/accuracy")[0].value >= 0.99

    copy = only(
        cli("fit", "--config=mnist/extraction", f"--model.victim={last}", f"--data.root={data_root}", root="copy"),
        "last.ckpt",
    )
    tested = cli("test", f"--ckpt_path={copy}", root="agreement")
    assert board(only(tested, "version_0")).Scalars("test/agreement")[0].value >= 0.99
    # A direct attack fools the victim on every image. With 200 of them, the share is good to about 0.05.
    assert board(only(tested, "version_0")).Scalars("test/transfer_rate")[0].value >= 0.75
