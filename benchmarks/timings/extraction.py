"""Extraction of an MNIST victim, beside the Adversarial Robustness Toolbox's Knockoff Nets with the same student."""

import json
from functools import partial

import numpy as np
import torch
from art.attacks.extraction import KnockoffNets
from art.estimators.classification import PyTorchClassifier
from torch import nn

from benchmarks import harness
from benchmarks.timings.bench import Bench, shown, training_floor
from benchmarks.timings.workloads import workload
from flashover.cli import trainer
from flashover.datamodules import MNIST
from flashover.networks import TwoScaleNet

_BATCH, _PEER_EPOCHS = 64, (8, 30)
_student = TwoScaleNet


def knockoff(victim: nn.Module, data: MNIST, budget: int, epochs: int, device: str) -> nn.Module:
    def wrapped(network: nn.Module, optimizer: torch.optim.Optimizer | None = None) -> PyTorchClassifier:
        kind = "gpu" if device == "cuda" else "cpu"
        return PyTorchClassifier(network, nn.CrossEntropyLoss(), (1, 28, 28), 10, optimizer, device_type=kind)

    np.random.seed(0)
    student, oracle = _student(), wrapped(nn.Sequential(victim, nn.Softmax(1)))
    attack = KnockoffNets(oracle, _BATCH, 256, epochs, budget, verbose=False, use_probability=True)
    pool = (data.train_set.images / 255).numpy()
    attack.extract(pool, thieved_classifier=wrapped(student, torch.optim.Adam(student.parameters(), 3e-3)))
    return student


def run(bench: Bench) -> None:
    work, data = workload("mlp", bench), MNIST(bench.data)
    images = data.test_set.images.to(bench.device) / 255

    def agreement(student: nn.Module) -> float:
        student.to(bench.device).eval()
        with torch.no_grad():
            same = torch.cat([student(part).argmax(1) == work.model(part).argmax(1) for part in images.split(200)])
        return float(same.float().mean())

    step = training_floor(_student(), bench.device, images[:_BATCH])
    table = harness.Table(
        "extraction",
        "timings",
        "queries",
        "epochs",
        "Python",
        "CLI",
        "floor",
        "agreement",
        "Knockoff's",
        "its time",
        "speed-up",
    )
    for budget, runs in ((100, {"short": 30}), (2000, {"short": 8, "recipe": 50})):
        rivals = [harness.timed(partial(knockoff, work.model, data, budget, n, bench.device)) for n in _PEER_EPOCHS]
        rivals = [(agreement(student), seconds) for student, seconds in rivals]
        for kind, epochs in runs.items():
            options = ["--config=mnist/extraction", f"--model.victim={work.checkpoint}", f"--data.root={bench.data}"]
            options += [f"--model.budget={budget}", f"--trainer.max_epochs={epochs}"]
            if kind == "short":
                options += [
                    "--model.selection=random",
                    f"--model.views={json.dumps({'share': 0})}",
                ]
            built = trainer.run("fit", [*options, *bench.trainer_options()], trainer.SetUpOnly)
            seconds = harness.timed(partial(built.trainer.fit, built.model, built.datamodule))[1]
            times = seconds, bench.cli_seconds("fit", *options), step * epochs * budget / _BATCH
            ours = agreement(built.model.network)
            # The peer's shortest run that is as strong or, if none is, its strongest.
            theirs, their_seconds = next((rival for rival in rivals if rival[0] >= ours - 0.002), max(rivals))
            peer = f"{theirs:.1%}", shown(their_seconds), f"{their_seconds / seconds:.1f}×"
            table.add(budget, epochs, *map(shown, times), f"{ours:.1%}", *peer)
