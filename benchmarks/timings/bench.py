"""What the timings share: the options, a scratch folder, and clocks for Python, a Trainer and the command line."""

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.profilers import SimpleProfiler
from torch import Tensor, nn

from benchmarks import harness
from flashover.callbacks import AttackCallback
from flashover.models.precision import mixed, native_bfloat16


class _Stopwatch(SimpleProfiler):
    def summary(self) -> str:
        return ""


class Finished(NamedTuple):
    seconds: float
    megabytes: int


@dataclass
class Bench:
    data: str
    clips: str | None
    photos: Path | None
    device: str
    scale: float
    scratch: Path
    models: Sequence[str]
    attacks: Sequence[str]
    python_only: bool

    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def trainer(self, *callbacks: AttackCallback, **options: Any) -> Trainer:
        """It writes its logs, as a user's would."""
        for callback in callbacks:
            callback.prints = False
        options = harness.QUIET | {"logger": True, "num_sanity_val_steps": 0} | options
        return Trainer(
            accelerator=self.device, devices=1, default_root_dir=self.folder(), callbacks=list(callbacks), **options
        )

    def trainer_options(self, root: Path | None = None, devices: int = 1) -> list[str]:
        settings = {"default_root_dir": root or self.folder(), "accelerator": self.device, "devices": devices}
        return [f"--trainer.{name}={value}" for name, value in (settings | {"enable_progress_bar": False}).items()]

    def added_by(
        self, make: Callable[[], AttackCallback], module: LightningModule, data: LightningDataModule
    ) -> float | None:
        """The time inside a callback's hooks during `Trainer.test`: its attack, records, pictures and logs."""
        if self.python_only:
            return None
        times = []

        def test() -> None:
            trainer = self.trainer(callback := make(), profiler=(clock := _Stopwatch()))
            trainer.test(module, data, verbose=False)
            times.append(
                sum(sum(spent) for hook, spent in clock.recorded_durations.items() if callback.state_key in hook)
            )
            module.to(self.device)

        steady(test)
        return statistics.median(times)

    def cli_seconds(self, *arguments: object) -> float | None:
        """A whole `fit` or `test` in a new process, imports included."""
        return None if self.python_only else command(*arguments, *self.trainer_options()).seconds


def command(*arguments: object, **environment: str) -> Finished:
    line = [sys.executable, "-m", "flashover", *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as output:
        process, peak = psutil.Popen(line, stdout=output, stderr=output, env=os.environ | environment), 0

        def watch() -> None:
            nonlocal peak
            while process.poll() is None:
                with suppress(psutil.NoSuchProcess):
                    peak = max(peak, process.memory_info().rss)
                time.sleep(0.01)

        seconds = harness.timed(watch)[1]
        output.seek(0)
        if process.returncode:
            raise RuntimeError(f"{' '.join(line)} failed:\n{output.read()}")
    return Finished(seconds, peak >> 20)


def steady(work: Callable[[], Any], enough: float = 0.5) -> tuple[Any, float]:
    """The result, and the median time of as many runs as fill `enough` seconds."""
    result, seconds = harness.timed_here(work)
    times = [seconds]
    while sum(times) < enough and len(times) < 25:
        times.append(harness.timed_here(work)[1])
    return result, statistics.median(times)


def training_floor(network: nn.Module, device: str, *batch: Tensor) -> float:
    """One forward and backward pass, channels-last and in the precision that training takes."""
    network, batch = network.to(device, memory_format=torch.channels_last), [part.to(device) for part in batch]

    def step() -> None:
        with mixed(device, torch.bfloat16) if native_bfloat16(torch.device(device)) else nullcontext():
            outputs = network(*batch)
        outputs.float().square().mean().backward()

    step()
    return steady(step)[1]


def shown(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds:.3g}" if seconds >= 0.1 else f"{seconds:.2g}"
