"""Attacks on a small segmentation network beside CosPGD and adv-lib's ALMA-prox, in L∞."""

from pathlib import Path

import torch
import torch.nn.functional as F
from adv_lib.attacks.segmentation import alma_prox
from cospgd import functions as cospgd
from torch import Tensor, nn

from benchmarks import harness
from flashover.attacks import MinimumNorm
from flashover.datamodules import CIFAR10
from flashover.evaluation.pixels import MostWrong
from flashover.goals import Segmentation
from flashover.goals.segmentation import MostPixels

CLASSES = 6


def scenes(data: str, part: str, count: int) -> tuple[Tensor, Tensor]:
    """Photos cut into three regions, each with faint stripes at the angle of its class."""
    photos, generator = getattr(CIFAR10(data), part).__getitems__(range(count))[0], torch.Generator().manual_seed(count)
    grid = torch.cartesian_prod(torch.arange(32.0), torch.arange(32.0))
    regions = torch.cdist(grid, 32 * torch.rand(count, 3, 2, generator=generator)).argmin(2)
    maps = torch.randint(CLASSES, (count, 3), generator=generator).gather(1, regions)
    angles = maps * torch.pi / CLASSES
    stripes = (1.5 * (grid[:, 0] * angles.cos() + grid[:, 1] * angles.sin())).sin().view(-1, 1, 32, 32)
    return 0.08 * (1 + stripes) + 0.84 * photos, maps.view(-1, 32, 32)


def trained(data: str, path: Path) -> nn.Module:
    torch.manual_seed(0)
    widths, dilations = (3, 16, 24, 24, 24), (1, 2, 4, 6)
    layers = [
        layer
        for before, after, dilation in zip(widths, widths[1:], dilations, strict=False)
        for layer in (
            nn.Conv2d(before, after, 3, padding=dilation, dilation=dilation),
            nn.BatchNorm2d(after),
            nn.ReLU(),
        )
    ]
    network = nn.Sequential(*layers, nn.Conv2d(widths[-1], CLASSES, 1))
    if not path.exists():
        optimizer = torch.optim.Adam(network.parameters(), 0.02)
        for inputs, maps in zip(*(t.split(16) for t in scenes(data, "train_set", 2400)), strict=True):
            optimizer.zero_grad()
            F.cross_entropy(network(inputs), maps).backward()
            optimizer.step()
        torch.save(network.state_dict(), path)
    network.load_state_dict(torch.load(path))
    return network.eval().requires_grad_(False)


def run_cospgd(model: nn.Module, inputs: Tensor, maps: Tensor, eps: float, steps: int) -> Tensor:
    x = cospgd.init_linf(inputs, eps)
    for _ in range(steps):
        logits = model(x := x.detach().requires_grad_())
        loss = F.cross_entropy(logits, maps, reduction="none")
        loss = cospgd.cospgd_scale(logits, maps, loss, CLASSES, targeted=False, one_hot=True)
        x = cospgd.step_inf(x, eps, torch.autograd.grad(loss.mean(), x)[0], inputs, 0.01, targeted=False)
    return x.detach()


def main() -> None:
    parser = harness.arguments(__doc__, 12)
    parser.add_argument("--weights", type=Path, default=Path("segmenter.pt"), help="trained and saved if missing")
    options = parser.parse_args()
    model, (inputs, maps) = trained(options.data, options.weights), scenes(options.data, "test_set", options.samples)
    labelled, goal = torch.ones_like(maps, dtype=torch.bool), Segmentation(0.99)

    def right(x: Tensor) -> Tensor:
        return (model(x).argmax(1) == maps).sum((1, 2)) / labelled.sum((1, 2))

    print(f"Clean pixel accuracy: {right(inputs).mean():.1%}")
    table = harness.Table("threats", "pixel accuracy", "ε", "pixel accuracy", "seconds", "CosPGD, 100 steps", "seconds")
    for eps in (4 / 255, 8 / 255):
        ours = harness.timed_here(lambda e=eps: MostWrong(e, goal=MostPixels()).perturb(model, inputs, maps))
        theirs = harness.timed_here(lambda e=eps: run_cospgd(model, inputs, maps, e, 100))
        table.add(eps, *(cell for x, seconds in (ours, theirs) for cell in (f"{right(x).mean():.1%}", seconds)))

    alma_prox(model, inputs, maps, labelled, num_steps=20)  # it compiles in its first call
    table = harness.Table("threats", "most pixels", "99% of the pixels", "fooled", "mean L∞", "seconds")
    attacks = {
        "MinimumNorm": lambda: MinimumNorm("linf", goal=goal)(model, inputs, maps).adversarial,
        "ALMA-prox": lambda: alma_prox(model, inputs, maps, labelled, adv_threshold=0.99),
    }
    for name, attack in attacks.items():
        x, seconds = harness.timed_here(attack)
        table.add(name, int((right(x) <= 0.01).sum()), float((x - inputs).abs().amax((1, 2, 3)).mean()), seconds)


if __name__ == "__main__":
    main()
