"""Models with known answers, and ways to run things."""

import copy
import csv
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from flashover.cli import main

REPOSITORY = Path(__file__).parent.parent
QUIET = ("--trainer.enable_progress_bar=false", "--trainer.accelerator=cpu")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
ACCELERATORS = ["cpu", pytest.param("cuda", marks=needs_cuda)]


def trainer(root=".", *callbacks, **options):
    defaults = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}
    defaults |= {"enable_checkpointing": any(isinstance(c, Checkpoint) for c in callbacks), "num_sanity_val_steps": 0}
    return Trainer(default_root_dir=root, callbacks=list(callbacks), **defaults | options)


def cli(command, *arguments, root="run", accelerator="cpu"):
    """Runs a Trainer command in this process, and returns its root folder."""
    where = f"--trainer.accelerator={accelerator}", f"--trainer.default_root_dir={root}"
    main([command, *map(str, arguments), *QUIET, *where, *["--trainer.devices=1"] * (accelerator == "cuda")])
    return Path(root)


def start(*arguments, launcher=(), **options):
    """Starts the command in a process of its own."""
    environment = {**os.environ, "PYTHONPATH": str(REPOSITORY), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *launcher, "-m", "flashover", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, env=environment, **pipes | options)


def finish(process):
    output, _ = process.communicate(timeout=300)
    assert process.returncode == 0, output
    return output


def only(root, pattern):
    (path,) = Path(root).rglob(pattern)
    return path


def rows(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def board(folder):
    return EventAccumulator(str(folder)).Reload()


def weights(path):
    return torch.load(path, weights_only=True)["state_dict"]


def same_weights(a, b):
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


class Around(nn.Module):
    """A model with something done to its input and its output."""

    def __init__(self, model, before=lambda x: x, after=lambda z: z):
        super().__init__()
        self.model, self.before, self.after = model, before, after

    def forward(self, x):
        return self.after(self.model(self.before(x)))


def linear_problem(classes=10, samples=24, shape=(1, 8, 8), offset=0.0, seed=0):
    """A linear model, and inputs far enough inside the box that it does not bind."""
    generator = torch.Generator().manual_seed(seed)
    inputs = 0.4 + 0.2 * torch.rand(samples, *shape, generator=generator)
    layer = nn.Linear(inputs[0].numel(), classes)
    with torch.no_grad():
        layer.weight.copy_(torch.randn(layer.weight.shape, generator=generator))
        layer.weight *= 0.5 + torch.rand(classes, 1, generator=generator)
        layer.bias.copy_(offset - 0.5 * layer.weight.sum(1))
    model = nn.Sequential(nn.Flatten(), layer)
    return model, inputs, model(inputs).argmax(1)


def in_three_layers(model):
    """The same linear function, deep enough for its middle to run in half precision."""
    features = model[1].in_features
    turn, back = nn.Linear(features, features, bias=False), nn.Linear(features, features, bias=False)
    back.weight.data = nn.init.orthogonal_(turn.weight).detach().T.clone()
    return nn.Sequential(nn.Flatten(), turn, back, copy.deepcopy(model[1]))


def smooth_problem(samples=24):
    """In float64 and on a smooth model, rounding cannot grow into a different path."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(36, 20), nn.Tanh(), nn.Linear(20, 5)).double()
    return model, torch.rand(samples, 1, 6, 6, dtype=torch.float64)


def exact_distances(model, inputs, labels, norm="l2"):
    """The least perturbation of a linear model: its margin over the dual norm of the weights' difference."""
    weight, bias = model[1].weight.detach().double(), model[1].bias.detach().double()
    logits = inputs.flatten(1).double() @ weight.T + bias
    dual = {"l2": 2, "linf": 1, "l1": torch.inf}[norm]
    distances = (logits.gather(1, labels[:, None]) - logits) / (weight[labels][:, None] - weight).norm(dual, dim=2)
    return distances.scatter(1, labels[:, None], torch.inf).amin(1).float()


def slow_except(cases, *quick):
    """Parameters of which only those named run among the quick tests."""
    assert set(quick) <= set(cases)
    return [pytest.param(case, marks=[] if case in quick else pytest.mark.slow) for case in cases]
