import argparse
import collections
import pathlib

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from flashover.errors import InputError
from flashover.lightning_modules import Victim
from flashover.networks.weights import load_weights_file
from tests.support import same_weights


def network(layers=1):
    return nn.Sequential(nn.Linear(4, 3), *(nn.BatchNorm1d(3) for _ in range(layers)))


def loaded(source):
    load_weights_file(fresh := network(), source)
    return fresh.state_dict()


class Settings(dict):
    pass


class Planted:
    def __reduce__(self):
        return open, ("ran", "w")


@pytest.mark.parametrize(
    "extra",
    [
        argparse.Namespace(lr=0.1, out=pathlib.Path("runs")),
        np.mean([0.5, 0.7]),
        np.arange(3.0),
        Settings(lr=0.1),
        collections.defaultdict(list, loss=[np.float32(1)]),
        Planted(),
    ],
    ids=lambda extra: type(extra).__name__,
)
@pytest.mark.parametrize("zipped", [True, False])
def test_weights_saved_beside_other_objects_load_and_nothing_runs(extra, zipped):
    wanted = network().state_dict()
    content = {"state_dict": {f"module.{name}": value for name, value in wanted.items()}, "extra": extra}
    torch.save(content, "run.pth.tar", _use_new_zipfile_serialization=zipped)
    assert same_weights(loaded("run.pth.tar"), wanted)
    assert not pathlib.Path("ran").exists()
    with pytest.raises(Exception, match="Weights only load failed"):
        torch.load("run.pth.tar")  # the stand-ins are gone


@pytest.mark.parametrize(
    "wrap",
    [
        lambda net: {"state_dict": net.state_dict(prefix="model._orig_mod.") | {"loss.weight": torch.ones(3)}},
        lambda net: {"model": net.state_dict(), "criterion": nn.CrossEntropyLoss(torch.ones(3))},
        lambda net: net.state_dict(prefix="module.") | {"n_averaged": torch.tensor(3)},
        lambda net: {"epoch": 1, "run": {"classifier": net.state_dict()}, 7: {}},
        lambda net: {"state_dict_ema": network().state_dict(), "state_dict": net.state_dict()},
        lambda net: net.state_dict(prefix="a.") | net.state_dict(prefix="b."),
    ],
)
def test_weights_are_found_among_a_wrappers_own_entries(wrap):
    torch.save(wrap(net := network()), "run.pt")
    assert same_weights(loaded("run.pt"), net.state_dict())


def test_of_two_sets_that_fit_one_must_be_named():
    student, teacher = network(), network()
    save_file(student.state_dict(prefix="student.") | teacher.state_dict(prefix="teacher."), "both.safetensors")
    with pytest.raises(InputError, match=r"student, teacher\. Name one, as in both.safetensors#student"):
        loaded("both.safetensors")
    assert same_weights(loaded("both.safetensors#teacher"), teacher.state_dict())
    with pytest.raises(InputError, match="no entry ema"):
        loaded("both.safetensors#ema")


def test_a_wrappers_normalisation_is_not_dropped():
    wrapper = {"normalize.mean": torch.ones(3), "normalize.std": torch.ones(3)}
    torch.save((net := network()).state_dict(prefix="model.") | wrapper, "run.pt")
    with pytest.raises(InputError, match=r"normalize\.mean and normalize\.std outside the network"):
        Victim(network(), "run.pt")
    assert same_weights(Victim(network(), "run.pt", [1] * 3, [1] * 3).network.network.state_dict(), net.state_dict())


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (network(2).state_dict(prefix="model."), "do not fit.*Unexpected"),
        (network(0).state_dict(), "do not fit.*Missing"),
        ({"net": {"other": torch.ones(1)}}, "do not fit"),
        (network(), "convert it"),
        ({"model": network(), "epoch": 3}, "convert it"),
        ([1, 2], "no state dict"),
    ],
)
def test_anything_else_is_refused(content, cause):
    torch.save(content, "run.pt")
    with pytest.raises(InputError, match=cause):
        loaded("run.pt")
