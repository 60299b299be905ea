import pytest
import torch
from torch import nn

from flashover import networks
from flashover.callbacks import LastCheckpoint
from flashover.datamodules import MNISTSample
from flashover.errors import InputError
from flashover.lightning_modules import Victim
from flashover.networks import load_network
from flashover.networks.small import ByteDropout
from tests.support import same_weights, trainer


@pytest.mark.parametrize(
    ("kind", "parameters"),
    [
        (networks.FCNet, 784 * 512 + 512 * 256 + 256 * 128 + 1280 + 906),
        (networks.CNNet, 1_199_882),  # PyTorch's MNIST example
        (networks.LeNet, 62_006),  # PyTorch's CIFAR-10 tutorial
        (networks.ResNet18, 11_173_962),
    ],
)
def test_sizes_are_the_published_ones(kind, parameters):
    assert sum(p.numel() for p in kind().parameters()) == parameters


@pytest.mark.parametrize("kind", ["FCNet", "CNNet", "LeNet", "VGG16", "GoogLeNet", "ResNet18", "ResNet8"])
@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 32, 32)])
def test_every_network_takes_either_data_set_and_refuses_the_other(kind, shape):
    network = getattr(networks, kind)(shape, classes=7).eval()
    assert network(torch.rand(2, *shape)).shape == (2, 7)
    with pytest.raises(InputError, match="does not fit the data"):
        network(torch.rand(2, 2, 30, 30))


class Mine(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.width = width
        self.layers = nn.Sequential(nn.Flatten(), nn.Linear(784, width), nn.Linear(width, 10))

    def forward(self, x):
        return self.layers(x)


class Forgetful(Mine):
    def __init__(self, hidden):
        super().__init__(hidden)


def saved(network):
    last = LastCheckpoint()
    trainer(".", last, max_steps=2, limit_val_batches=0).fit(Victim(network), MNISTSample())
    return last.path


@pytest.mark.parametrize(
    "make",
    [
        lambda: networks.CNNet(dropout=0.2, batch_norm=True),
        lambda: networks.Normalised(
            nn.Sequential(nn.Conv2d(1, 2, 3, 2, bias=False), nn.Flatten(), nn.Linear(338, 10)), [0.1], [0.3]
        ),
    ],
)
def test_a_network_built_in_python_loads_from_its_checkpoint(make, digits):
    network = make()
    path = saved(network)
    assert torch.equal(load_network(path)(digits[0]), network.eval()(digits[0]))
    assert same_weights(Victim.load_from_checkpoint(path).network.state_dict(), network.state_dict())


def test_a_class_of_the_users_is_imported_only_when_named():
    path = saved(Mine(5))
    with pytest.raises(InputError, match="trust"):
        load_network(path)
    assert load_network(path, trust=[f"{Mine.__module__}.Mine"]).width == 5


def test_arguments_that_cannot_be_known_are_not_guessed():
    path = saved(Forgetful(5))
    with pytest.raises(InputError, match="cannot say how"):
        load_network(path, trust=[f"{Mine.__module__}.Forgetful"])
    with pytest.raises(InputError, match="do not fit"):
        load_network(path, Forgetful(6))
    assert load_network(path, Forgetful(5)).width == 5


def test_files_that_are_no_checkpoint_are_refused_by_name(checkpoint, tmp_path):
    torch.save(Mine(), "whole.pt")
    torch.save({"flashover": {"format": 99}}, "later.ckpt")
    (tmp_path / "cut.ckpt").write_bytes(open(checkpoint, "rb").read(5000))  # noqa: SIM115
    for path, cause in {
        "whole.pt": "convert it",
        "cut.ckpt": "cut off",
        "none": "no file",
        "later.ckpt": "upgrade",
    }.items():
        with pytest.raises(InputError, match=cause):
            load_network(path)


@pytest.mark.parametrize("p", [0.25, 0.3, 0.5])
def test_dropout_drops_its_share_everywhere_and_keeps_the_mean(p):
    dropped = ByteDropout(p)(torch.ones(20_000, 8))
    assert (dropped == 0).float().mean(0).tolist() == pytest.approx([p] * 8, abs=0.015)
    assert float(dropped.mean()) == pytest.approx(1, abs=0.01)
