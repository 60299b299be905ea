"""A LightningModule with dict batches and normalisation: `AdversarialTraining` beside a hand-written PGD loop."""

import time
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule, Trainer, seed_everything
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks import harness
from flashover.attacks import PGD, Audit
from flashover.callbacks import AdversarialTraining
from flashover.datamodules import MNISTSample
from flashover.networks import Normalised

MEAN, STD, EPS, STEPS = 0.1307, 0.3081, 0.1, 10


class Plain(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(
            *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Linear(32 * 7 * 7, 64), nn.ReLU(), nn.Linear(64, 10)),
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x)

    def training_step(self, batch: dict[str, Tensor], batch_idx: int) -> Tensor:
        return F.cross_entropy(self(batch["scan"]), batch["digit"])

    def configure_optimizers(self) -> Any:
        return torch.optim.Adam(self.parameters(), 2e-3)


class ByHand(Plain):
    def training_step(self, batch: dict[str, Tensor], batch_idx: int) -> Tensor:
        clean = batch["scan"] * STD + MEAN
        x = (clean + torch.empty_like(clean).uniform_(-EPS, EPS)).clamp(0, 1)
        self.eval()
        for _ in range(STEPS):
            loss = F.cross_entropy(self((x.requires_grad_() - MEAN) / STD), batch["digit"])
            x = x.detach() + 2.5 * EPS / STEPS * torch.autograd.grad(loss, x)[0].sign()
            x = (clean + (x - clean).clamp(-EPS, EPS)).clamp(0, 1)
        self.train()
        return super().training_step({**batch, "scan": (x - MEAN) / STD}, batch_idx)


def main() -> None:
    parser = harness.writing(__doc__)
    parser.add_argument("--epochs", type=int, default=1)
    epochs, data = parser.parse_args().epochs, MNISTSample(val_share=0)
    samples = [{"scan": (x - MEAN) / STD, "digit": y} for x, y in (data.train_set[n] for n in range(5000))]
    callback = AdversarialTraining(PGD(EPS, steps=STEPS), mean=[MEAN], std=[STD])
    table = harness.Table("training", "own module", "training", "seconds", "clean", f"robust at {EPS}")
    for name, kind, callbacks in (("plain", Plain, []), ("by hand", ByHand, []), ("callback", Plain, [callback])):
        seed_everything(0, verbose=False)
        module, start = kind(), time.process_time()
        trainer = Trainer(accelerator="cpu", max_epochs=epochs, callbacks=list(callbacks), **harness.QUIET)
        trainer.fit(module, DataLoader(samples, 64, shuffle=True))
        seconds = time.process_time() - start
        found = Audit(EPS)(Normalised(module, [MEAN], [STD]), *data.test_set.__getitems__(range(200)))
        table.add(name, f"{seconds:.1f}", f"{found.clean_accuracy.value:.1%}", str(found.robust_accuracy))


if __name__ == "__main__":
    main()
