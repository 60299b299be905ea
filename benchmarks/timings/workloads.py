"""Models of four kinds with their inputs, none of them among those that the searches were developed on."""

from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import seed_everything
from torch import Tensor, nn

from benchmarks.harness import Case
from benchmarks.timings.bench import Bench
from flashover.attacks import MinimumNorm
from flashover.datamodules import CIFAR10, MNIST
from flashover.errors import require
from flashover.images import image_files, read_image
from flashover.lightning_modules import Victim
from flashover.networks import FCNet, HubModel, ResNet8

# For each, the most model calls that a peer is given at --scale 1: about 20 seconds' worth on two cores.
ALLOWANCE = {"mlp": 1_200_000, "resnet": 50_000, "resnet-224": 600, "vit-224": 600}
_HUB = {"resnet-224": "timm/resnet18.a1_in1k", "vit-224": "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"}
_PROBED = 8


@dataclass
class Workload:
    """Labels are the model's own predictions, so that every sample has to be attacked."""

    name: str
    model: nn.Module
    pixels: Tensor
    checkpoint: Path | None
    bench: Bench

    @property
    def options(self) -> list[str]:
        """How the command line names the model."""
        if self.checkpoint is None:
            return ["--model.network=HubModel", f"--model.network.name={_HUB[self.name]}"]
        return [f"--ckpt_path={self.checkpoint}"]

    def inputs(self, count: int) -> Tensor:
        return (self.pixels[:count] / 255).to(self.bench.device)

    @cached_property
    def eps(self) -> float:
        """A budget that about half of the samples survive. One of those comes first, as the slowest single sample."""
        distances = MinimumNorm("linf", effort=0.25)(self.model, self.inputs(_PROBED)).distance.cpu()
        self.pixels[:_PROBED] = self.pixels[distances.argsort(descending=True)]
        return float(f"{distances.quantile(0.5):.2g}")

    def case(self, count: int) -> Case:
        inputs = self.inputs(count)
        return Case(self.name, self.model, inputs, torch.cat([self.model(x).argmax(1) for x in inputs.split(100)]))

    def stored(self, case: Case) -> Path:
        path = self.bench.folder() / "data.npz"
        np.savez(path, x=(255 * case.inputs).round().byte().cpu().numpy(), y=case.labels.cpu().numpy())
        return path


_built: dict[str, Workload] = {}


def workload(name: str, bench: Bench) -> Workload:
    if name not in _built:
        data = MNIST(bench.data, val_share=0) if name == "mlp" else CIFAR10(bench.data, val_share=0)
        if name in _HUB:
            require(bench.photos is not None, f"{name} needs --photos.")
            pixels = torch.stack([read_image(path, 3, (224, 224)) for path in image_files(bench.photos)[:1000]])
            model, path = HubModel(_HUB[name]), None
        else:
            seed_everything(1, verbose=False)
            model, path = FCNet(dropout=0.1) if name == "mlp" else ResNet8(width=16), bench.folder() / "last.ckpt"
            trainer = bench.trainer(max_epochs=1)
            trainer.fit(Victim(model, optimizer=partial(torch.optim.AdamW, lr=5e-3)), data)
            trainer.save_checkpoint(path, weights_only=False)
            pixels = data.test_set.images.clone()
        model = model.eval().requires_grad_(False).to(bench.device)
        _built[name] = Workload(name, model, pixels, path, bench)
    return _built[name]
