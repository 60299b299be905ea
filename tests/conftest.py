import os
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from lightning.pytorch import seed_everything

from flashover.callbacks import LastCheckpoint
from flashover.datamodules import MNISTSample
from flashover.engine import graphs
from flashover.lightning_modules import Victim
from flashover.networks import LeNet, load_network
from tests import pretend_cuda
from tests.support import needs_cuda, trainer


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: "longest" not in item.keywords)
    for item in items:
        if any(mark == needs_cuda.mark for mark in item.iter_markers("skipif")):
            item.add_marker(pytest.mark.gpu)
        if "slow" in item.keywords and not os.environ.get("FLASHOVER_SLOW"):
            item.add_marker(pytest.mark.skip(reason="set FLASHOVER_SLOW=1"))


def _folder_in(variable):
    if not os.environ.get(variable):
        pytest.skip(f"set {variable}")
    return Path(os.environ[variable]).absolute()


@pytest.fixture(scope="session")
def data_root():
    return _folder_in("FLASHOVER_DATA")


@pytest.fixture(scope="session")
def zoo():
    return _folder_in("FLASHOVER_ZOO")


@pytest.fixture(autouse=True)
def _scratch_folder_and_seed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


class GPU:
    """A pretend or a real card: `.cuda()` moves to it, and `trainer(**gpu.trainer_options())` runs on it."""

    def __init__(self, real, log):
        self.real, self.log, self.replays = real, log, 0

    def trainer_options(self):
        return {"accelerator": "cuda", "devices": 1} if self.real else pretend_cuda.trainer_options()

    @property
    def failed_captures(self):
        return self.log.text.count("cannot be captured")


@pytest.fixture(params=["pretend", pytest.param("real", marks=needs_cuda)])
def gpu(request, monkeypatch, caplog):
    """Name it after the fixtures that build things on the host."""
    card = GPU(request.param == "real", caplog)
    graphs._capture_stream.cache_clear()
    with nullcontext() if card.real else pretend_cuda.pretending(), caplog.at_level("DEBUG", "flashover"):
        replay = torch.cuda.CUDAGraph.replay

        def counted(graph):
            card.replays += 1
            replay(graph)

        monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", counted)
        yield card
    graphs._capture_stream.cache_clear()


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A LeNet of about 96% on the MNIST sample."""
    seed_everything(0)
    last = LastCheckpoint()
    victim = Victim(LeNet((1, 28, 28)), optimizer=lambda p: torch.optim.AdamW(p, 0.01), mixed_precision=False)
    trainer(tmp_path_factory.mktemp("victim"), last, max_epochs=4).fit(victim, MNISTSample(batch_size=64))
    return str(last.path)


@pytest.fixture
def model(checkpoint):
    return load_network(checkpoint)


@pytest.fixture(scope="session")
def digits():
    return MNISTSample().test_set.__getitems__(range(48))
