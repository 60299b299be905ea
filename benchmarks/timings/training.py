"""One epoch of MNIST through Victim, beside the same network in a plain loop fed by a stock torchvision loader."""

import argparse

import torch
import torch.nn.functional as F
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from benchmarks import harness
from flashover import networks
from flashover.cli.trainer import quieten
from flashover.datamodules import MNIST
from flashover.lightning_modules import Victim


def stock_epoch(network: torch.nn.Module, root: str, device: str) -> None:
    for name, layer in network.named_modules():
        if isinstance(layer, torch.nn.Dropout):
            network.set_submodule(name, torch.nn.Dropout(layer.p))
    loader = DataLoader(datasets.MNIST(root, transform=transforms.ToTensor()), batch_size=128, shuffle=True)
    optimizer = torch.optim.AdamW(network.to(device).parameters())
    for images, labels in loader:
        optimizer.zero_grad()
        F.cross_entropy(network(images.to(device)), labels.to(device)).backward()
        optimizer.step()


def our_epoch(network: torch.nn.Module, root: str, device: str) -> None:
    Trainer(accelerator=device, devices=1, max_epochs=1, **harness.QUIET).fit(Victim(network), MNIST(root, val_share=0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    quieten()
    print(harness.hardware(options.device), "\n")
    harness.header("network", "Victim, seconds", "stock loop, seconds", "speed-up")
    for kind in (networks.FCNet, networks.LeNet, networks.CNNet):
        ours, stock = (
            harness.timed(lambda: epoch(kind((1, 28, 28)), options.data, options.device))[1]  # noqa: B023
            for epoch in (our_epoch, stock_epoch)
        )
        harness.row(kind.__name__, f"{ours:.1f}", f"{stock:.1f}", f"{stock / ours:.1f}×")


if __name__ == "__main__":
    main()
