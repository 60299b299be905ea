"""One epoch through Victim, beside the same network in a plain float32 loop fed by a stock torchvision loader."""

import json
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from benchmarks import harness, peers
from benchmarks.timings.bench import Bench, shown, steady, training_floor
from flashover.attacks import PGD
from flashover.datamodules import MNIST
from flashover.lightning_modules import Victim
from flashover.lightning_modules.schedules import OneCycle
from flashover.networks import CNNet, FCNet, LeNet, ResNet8
from flashover.networks.descriptions import describe

_SHAPE, _BATCH = (1, 28, 28), 128
# Each network, its steps of PGD at 0.1, and how many batches it is given.
_JOBS: tuple[tuple[str, Callable[[], nn.Module], int, int], ...] = (
    ("FCNet", partial(FCNet, _SHAPE), 0, 1),
    ("FCNet", partial(FCNet, _SHAPE), 0, 469),
    ("LeNet-5", partial(LeNet, _SHAPE), 0, 469),
    ("CNNet", partial(CNNet, _SHAPE), 0, 469),
    ("ResNet-8", partial(ResNet8, _SHAPE, width=32), 0, 100),
    ("LeNet 32-64, PGD-8", partial(LeNet, _SHAPE, widths=(32, 64)), 8, 100),
)


def stock_fit(network: nn.Module, bench: Bench, attack_steps: int, batches: int) -> nn.Module:
    for name, layer in network.named_modules():
        if isinstance(layer, nn.Dropout):
            network.set_submodule(name, nn.Dropout(layer.p))
    loader = DataLoader(datasets.MNIST(bench.data, transform=transforms.ToTensor()), _BATCH, shuffle=True)
    optimizer = torch.optim.Adam(network.to(bench.device).parameters())
    (schedule := OneCycle(optimizer)).stretch(batches)
    for batch in islice(loader, batches):
        images, labels = (part.to(bench.device) for part in batch)
        if attack_steps:
            images = peers.pgd(0.1, attack_steps)["torchattacks"](network, images, labels)
        optimizer.zero_grad()
        F.cross_entropy(network(images), labels).backward()
        optimizer.step()
        schedule.step()
    return network


def our_fit(network: nn.Module, bench: Bench, attack: PGD | None, batches: int) -> nn.Module:
    victim = Victim(network, attack=attack)
    bench.trainer(max_steps=batches).fit(victim, MNIST(bench.data, val_share=0))
    return network


def accuracy(network: nn.Module, images: Tensor, labels: Tensor) -> str:
    with torch.no_grad():
        predicted = torch.cat([network.cpu().eval()(part).argmax(1) for part in images.split(200)])
    return f"{(predicted == labels).float().mean():.1%}"


def time_one(bench: Bench, name: str, make: Callable[[], nn.Module], attack_steps: int, batches: int) -> list[object]:
    attack = PGD(0.1, steps=attack_steps) if attack_steps else None
    test = MNIST(bench.data).test_set.__getitems__(range(2000))
    ours, seconds = steady(lambda: our_fit(make(), bench, attack, batches), 4)
    stock, stock_seconds = steady(lambda: stock_fit(make(), bench, attack_steps, batches), 4)
    settings: dict[str, Any] = {"network": describe(make()), "attack": attack and attack.identity()}
    options = [f"--model.{name}={json.dumps(value)}" for name, value in settings.items()]
    data = "--data=MNIST", f"--data.root={bench.data}", "--data.val_share=0"
    cli = bench.cli_seconds("fit", *options, *data, f"--trainer.max_steps={batches}")
    floor = None if attack else batches * training_floor(make(), bench.device, test[0][:_BATCH])
    theirs = accuracy(stock, *test), shown(stock_seconds), f"{stock_seconds / seconds:.1f}×"
    return [name, batches, *map(shown, (seconds, cli, floor)), accuracy(ours, *test), *theirs]


def run(bench: Bench) -> None:
    table = harness.Table(
        "training",
        "victim",
        "network",
        "batches",
        "Python",
        "CLI",
        "floor",
        "accuracy",
        "stock loop's",
        "its time",
        "speed-up",
    )
    for job in _JOBS:
        table.add(*time_one(bench, *job))
