"""Learning-rate schedules that stretch over the whole run, however long it is."""

import math
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from flashover.errors import require


class RunSchedule(LRScheduler):
    """Scales the rate by a function of the share of the run that is done. It is stepped after every batch."""

    total_steps = 1

    def factor(self, progress: float) -> float:
        raise NotImplementedError

    def get_lr(self) -> list[float | Tensor]:
        progress = min(1.0, (self.last_epoch + 0.5) / self.total_steps)
        return [rate * self.factor(progress) for rate in self.base_lrs]

    def stretch(self, total_steps: int) -> None:
        self.total_steps = total_steps
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            group["lr"] = rate

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # A run may be resumed with more epochs than it began with.
        total_steps = self.total_steps
        super().load_state_dict(state_dict)
        self.stretch(total_steps)


class OneCycle(RunSchedule):
    """Rises linearly to the optimizer's rate, then falls linearly to zero.

    Args:
        optimizer: The optimizer.
        warmup: The share of the run spent rising.
    """

    def __init__(self, optimizer: Optimizer, warmup: float = 0.15) -> None:
        require(0 <= warmup < 1, f"warmup must be at least 0 and below 1, not {warmup}.")
        self.warmup = warmup
        super().__init__(optimizer)

    def factor(self, progress: float) -> float:
        return progress / self.warmup if progress < self.warmup else (1 - progress) / (1 - self.warmup)


class TwoStageCosine(RunSchedule):
    """E3's schedule: one cosine fall from the optimizer's rate, then a second from a lower start.

    Args:
        optimizer: The optimizer.
        first_share: The share of the run that the first stage takes.
        second_start: Where the second stage starts, as a share of the optimizer's rate.
        end: Where both stages end, likewise.
    """

    def __init__(
        self, optimizer: Optimizer, first_share: float = 0.8, second_start: float = 0.2, end: float = 0.1
    ) -> None:
        require(0 < first_share < 1, f"first_share must be between 0 and 1, not {first_share}.")
        self.first_share, self.second_start, self.end = first_share, second_start, end
        super().__init__(optimizer)

    def factor(self, progress: float) -> float:
        start, done = 1.0, progress / self.first_share
        if progress >= self.first_share:
            start, done = self.second_start, (progress - self.first_share) / (1 - self.first_share)
        return self.end + (start - self.end) * (1 + math.cos(math.pi * done)) / 2


def scheduled(optimizer: Optimizer, scheduler: Any, trainer: Trainer, steps: float | None = None) -> Any:
    """An entry for `configure_optimizers`. PyTorch's own schedulers are stepped after every epoch."""
    for group in optimizer.param_groups if type(optimizer) in (Adam, AdamW) else ():
        # The fused kernel takes a fraction of the time, which matters on a small network.
        plain = all(p.is_floating_point() and p.device.type in ("cpu", "cuda") for p in group["params"])
        if plain and group["fused"] is None and group["foreach"] is None and not group["differentiable"]:
            group["fused"] = True
    if scheduler is None:
        return {"optimizer": optimizer}
    schedule = scheduler(optimizer)
    settings: dict[str, Any] = {"scheduler": schedule, "interval": "epoch"}
    if isinstance(schedule, RunSchedule):
        steps = trainer.estimated_stepping_batches if steps is None else steps
        require(0 <= steps < float("inf"), "The schedule needs the run's length: set max_epochs or max_steps.")
        schedule.stretch(max(1, int(steps)))
        settings["interval"] = "step"
    elif isinstance(schedule, ReduceLROnPlateau):
        settings["monitor"] = "val/accuracy" if schedule.mode == "max" else "val/loss"
    return {"optimizer": optimizer, "lr_scheduler": settings}
