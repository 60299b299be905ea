"""The open questions on MNIST: ways to keep the box, FCNet against CNNet, which pixels move, and what defends."""

from functools import partial

import torch
from lightning.pytorch import Trainer, seed_everything
from torch import Tensor, nn

from benchmarks import harness
from flashover.attacks import PGD, AttackResult, MinimumNorm, Szegedy
from flashover.cli.trainer import quieten
from flashover.datamodules import MNIST
from flashover.lightning_modules import Victim
from flashover.networks import CNNet, FCNet, LeNet, load_network

NETWORKS = {
    "FCNet": FCNet,
    "FCNet, no dropout": partial(FCNet, dropout=0),
    "CNNet": CNNet,
    "CNNet, no dropout": partial(CNNet, dropout=0),
    "CNNet with BatchNorm": partial(CNNet, batch_norm=True),
    "LeNet 32-64": partial(LeNet, (1, 28, 28), widths=(32, 64)),
}


def trained(network: nn.Module, data: MNIST, epochs: int) -> nn.Module:
    victim = Victim(network, optimizer=partial(torch.optim.AdamW, lr=3e-3, fused=True))
    Trainer(devices=1, max_epochs=epochs, **harness.QUIET).fit(victim, data)
    return network.eval()


def by_brightness(inputs: Tensor, result: AttackResult) -> list[str]:
    """The share of the squared perturbation, and of the pixels, that is background, edge and stroke."""
    energy = (result.adversarial - inputs).square()
    groups = inputs < 0.05, (inputs >= 0.05) & (inputs <= 0.95), inputs > 0.95
    return [f"{energy[group].sum() / energy.sum():.0%} ({group.float().mean():.0%})" for group in groups]


def main() -> None:
    parser = harness.writing(__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--robust", required=True, help="a checkpoint of mnist/pgd_training")
    parser.add_argument("--samples", type=int, default=200)
    parser.add_argument("--epochs", type=int, default=1)
    options = parser.parse_args()
    quieten()
    seed_everything(0)
    data = MNIST(options.data, val_share=0)
    inputs, labels = data.test_set.__getitems__(range(options.samples))
    models = {name: trained(make(), data, options.epochs) for name, make in NETWORKS.items()}
    models["LeNet 32-64, PGD-trained"] = load_network(options.robust)

    table = harness.Table(
        "mnist", "networks", "network", "clean", "median L2", "PGD 0.1", "PGD 0.3", "background", "edge", "stroke"
    )
    for name, model in models.items():
        least = MinimumNorm()(model, inputs, labels)
        left = [f"{PGD(eps)(model, inputs, labels).robust_accuracy.value:.1%}" for eps in (0.1, 0.3)]
        clean, median = f"{least.clean_accuracy.value:.1%}", f"{least.distance.median():.2f}"
        table.add(name, clean, median, *left, *by_brightness(inputs, least))

    table = harness.Table("mnist", "szegedy", "Szegedy on FCNet, toward label + 1", "reached", "median L2")
    boxes = [{"box": box, "optimizer": o} for o in ("adam", "lbfgs") for box in ("projection", "clamp", "sigmoid")]
    sweeps = [*({"c": c} for c in (0.01, 0.1, 1, 20)), *({"rate": rate} for rate in (0.003, 0.1, 0.5))]
    attacks = {", ".join(f"{k} {v}" for k, v in each.items()): Szegedy(**each, finish=False) for each in boxes + sweeps}
    for name, attack in (attacks | {"(MinimumNorm)": MinimumNorm()}).items():
        result = attack(models["FCNet"], inputs, labels, (labels + 1) % 10)
        table.add(name, f"{result.success_rate.value:.0%}", f"{result.distance.median():.2f}")


if __name__ == "__main__":
    main()
