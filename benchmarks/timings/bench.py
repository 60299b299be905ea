"""What the timings share: the options, a scratch folder, and clocks for Python, a Trainer and the command line."""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from lightning.pytorch import Callback, Trainer

from benchmarks import harness


class Finished(NamedTuple):
    seconds: float
    megabytes: int


@dataclass
class Bench:
    data: str
    clips: str | None
    device: str
    scale: float
    scratch: Path
    models: Sequence[str]
    attacks: Sequence[str]
    python_only: bool

    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def trainer(self, *callbacks: Callback, **options: Any) -> Trainer:
        """It writes its logs, as a user's would."""
        options = harness.QUIET | {"logger": True, "num_sanity_val_steps": 0} | options
        return Trainer(
            accelerator=self.device, devices=1, default_root_dir=self.folder(), callbacks=list(callbacks), **options
        )

    def trainer_options(self, root: Path | None = None, devices: int = 1) -> list[str]:
        settings = {"default_root_dir": root or self.folder(), "accelerator": self.device, "devices": devices}
        return [f"--trainer.{name}={value}" for name, value in (settings | {"enable_progress_bar": False}).items()]

    def cli_seconds(self, *arguments: object) -> float | None:
        """A whole `fit` or `test` in a new process, imports included."""
        return None if self.python_only else command(*arguments, *self.trainer_options()).seconds


def command(*arguments: object, **environment: str) -> Finished:
    line = [sys.executable, "-m", "flashover", *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(line, stdout=output, stderr=output, env=os.environ | environment)
        (_, status, usage), seconds = harness.timed(lambda: os.wait4(process.pid, 0))
        output.seek(0)
        if status:
            raise RuntimeError(f"{' '.join(line)} failed:\n{output.read()}")
    return Finished(seconds, usage.ru_maxrss // 1024)


def steady(work: Callable[[], Any], enough: float = 0.5) -> tuple[Any, float]:
    """The result, and the median time of as many runs as fill `enough` seconds."""
    result, seconds = harness.timed(work)
    times = [seconds]
    while sum(times) < enough and len(times) < 25:
        times.append(harness.timed(work)[1])
    return result, statistics.median(times)


def shown(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds:.3g}" if seconds >= 0.1 else f"{seconds:.2g}"
