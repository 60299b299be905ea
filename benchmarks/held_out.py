"""Small defended models of unlike kinds, trained on first use. No default has been chosen on them."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from flashover.attacks import PGD
from flashover.datamodules import CIFAR10, MNIST
from flashover.evaluation.batches import Parts
from flashover.networks import ResNet8
from flashover.training.adversary import Adversary, at_share


class Recipe(NamedTuple):
    build: Callable[[], nn.Module]
    attack: PGD
    batches: int


def _dense() -> nn.Module:
    return nn.Sequential(
        nn.Flatten(), nn.Linear(784, 256), nn.SiLU(), nn.Linear(256, 128), nn.SiLU(), nn.Linear(128, 10)
    )


def _transformer() -> nn.Module:
    return VisionTransformer(28, 7, 1, 10, embed_dim=32, depth=2, num_heads=2, mlp_ratio=2)


class _Routed(nn.Module):
    """Eight heads on one trunk, of which `choose` weighs some for each sample by a router's scores."""

    def __init__(self, choose: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.choose, self.trunk = choose, nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU())
        self.heads, self.router = nn.Linear(64, 8 * 10), nn.Linear(784, 8).requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:
        weights = self.choose(self.router(F.avg_pool2d(images, 7, 1, 3).flatten(1) - 0.13))
        return (weights[..., None] * self.heads(self.trunk(images)).view(-1, 8, 10)).sum(1)


ROUTED: dict[str, Callable[[Tensor], Tensor]] = {
    "mnist_top1": lambda scores: F.one_hot(scores.argmax(1), 8),
    "mnist_top2": lambda scores: F.one_hot(scores.topk(2).indices, 8).sum(1) / 2,
    "mnist_steep_softmax": lambda scores: (2000 * scores).softmax(1),
    "mnist_thresholds": lambda scores: F.one_hot(((scores[:, :3] > 0) * scores.new_tensor([1, 2, 4])).sum(1).long(), 8),
}
RECIPES = {
    **{name: Recipe(partial(_Routed, choose), PGD(0.1, steps=1), 1500) for name, choose in ROUTED.items()},
    "mnist_dense_silu": Recipe(_dense, PGD(0.15, steps=3), 1500),
    "mnist_transformer": Recipe(_transformer, PGD(0.1, steps=1), 1000),
    "cifar10_resnet8": Recipe(lambda: ResNet8(width=8), PGD(2 / 255, steps=1), 600),
}


def trained(name: str, root: str, cache: Path) -> nn.Module:
    torch.manual_seed(0)
    (build, attack, batches), path = RECIPES[name], cache / f"{name}.pt"
    model = build()
    if not path.exists():
        images, adversary = (MNIST if name.startswith("mnist") else CIFAR10)(root).train_set, Adversary()
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.006, batches)
        for step in range(batches):
            inputs, labels = images.__getitems__(torch.randint(len(images), (64,)).tolist())
            examples = adversary.examples(at_share(attack, 3 * (step + 1) / batches), model, Parts(inputs, labels))
            optimizer.zero_grad()
            F.cross_entropy(model(examples), labels).backward()
            optimizer.step()
            schedule.step()
        cache.mkdir(parents=True, exist_ok=True)
        torch.save(model.state_dict(), path)
    model.load_state_dict(torch.load(path))
    return model.eval()
