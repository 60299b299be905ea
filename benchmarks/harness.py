"""What the benchmarks share: the models, the data, the clock and the table."""

import argparse
import importlib.util
import json
import math
import platform
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks import held_out
from flashover.datamodules import CIFAR10, MNIST
from flashover.models.precision import native_bfloat16
from flashover.networks import load_network

QUIET = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
RESULTS = Path(__file__).parent.parent / "docs" / "results"
ORDER = {"l2": 2, "linf": math.inf, "l1": 1}


@dataclass
class Case:
    name: str
    model: nn.Module
    inputs: Tensor
    labels: Tensor

    @property
    def title(self) -> str:
        return f"`{self.name}` ({len(self.labels)})"

    def correct_only(self) -> "Case":
        right = self.model(self.inputs).argmax(1) == self.labels
        return Case(self.name, self.model, self.inputs[right], self.labels[right])


@dataclass
class Run:
    """An attack's distances, infinite where it failed; its model calls a sample; and its time."""

    distances: Tensor
    calls: float
    seconds: float

    @property
    def standing(self) -> int:
        return int(self.distances.isinf().sum())

    @property
    def fooled(self) -> float:
        return float(self.distances.isfinite().float().mean())


def writing(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, allow_abbrev=False)
    parser.add_argument("--write", action="store_true", help="put the tables into docs/results")
    return parser


def arguments(description: str | None, samples: int) -> argparse.ArgumentParser:
    parser = writing(description)
    parser.add_argument("--data", required=True, help="the root of MNIST and CIFAR-10")
    parser.add_argument("--zoo", type=Path, help="a folder with manifest.json, and third_party.py with load(name)")
    parser.add_argument("--cache", type=Path, default=Path("runs/held_out"), help="for the held-out models' weights")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--samples", type=int, default=samples)
    parser.add_argument("--last", action="store_true", help="take the last test images, and not the first")
    parser.add_argument(
        "models",
        nargs="*",
        help="NAME[:SAMPLES] from the zoo (by default all) or held_out.py, or mnist_NAME=CKPT or cifar10_NAME=CKPT",
    )
    return parser


def zoo_model(folder: Path, name: str) -> nn.Module:
    spec = importlib.util.spec_from_file_location("third_party", folder / "third_party.py")
    assert spec is not None
    assert spec.loader is not None
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.load(name)


def cases(options: argparse.Namespace) -> Iterator[Case]:
    """Each model with the first test images. Weights are frozen, which spares the peers their gradients."""
    for entry in options.models or json.loads((options.zoo / "manifest.json").read_text())["models"]:
        source, _, count = entry.partition(":")
        name, _, checkpoint = source.partition("=")
        if name in held_out.RECIPES:
            model = held_out.trained(name, options.data, options.cache)
        else:
            model = load_network(checkpoint) if checkpoint else zoo_model(options.zoo, name)
        data = (MNIST if name.startswith("mnist") else CIFAR10)(options.data).test_set
        size = int(count or options.samples)
        inputs, labels = data.__getitems__(range(len(data) - size, len(data)) if options.last else range(size))
        model = model.requires_grad_(False).to(options.device)
        case = Case(name, model, inputs.to(options.device), labels.to(options.device))
        warm = case.inputs[:8].clone().requires_grad_()
        model(warm).sum().backward()
        yield case


def hardware(device: str) -> str:
    if device.startswith("cuda"):
        return f"one {torch.cuda.get_device_name()}, torch {torch.__version__}"
    facts = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", facts.read_text()) if facts.exists() else None
    cpu = f"{named[1] if named else platform.processor()} with {torch.backends.cpu.get_cpu_capability()}"
    cpu += " and bfloat16" * native_bfloat16(torch.device("cpu"))
    threads = torch.get_num_threads()
    return f"{'one thread' if threads == 1 else f'{threads} threads'} ({cpu}), torch {torch.__version__}"


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    result = work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return result, time.perf_counter() - start


def timed_here(work: Callable[[], Any]) -> tuple[Any, float]:
    """For work in this process. On one CPU thread it is the process's own time, which other programs hardly move."""
    if torch.get_num_threads() > 1 or torch.cuda.is_available():
        return timed(work)
    start = time.process_time()
    return work(), time.process_time() - start


Clock = Callable[[Callable[[], Any]], tuple[Any, float]]


def run_ours(attack: Any, case: Case, clock: Clock = timed_here) -> Run:
    """Set-up is included: each call prepares the model anew."""
    result, seconds = clock(lambda: attack(case.model, case.inputs, case.labels))
    return Run(result.distance, float(result.queries.float().mean()), seconds)


def run_peer(
    attack: Callable[[nn.Module, Tensor, Tensor], Tensor],
    case: Case,
    norm: str,
    size: int = 10**6,
    clock: Clock = timed_here,
) -> Run:
    """The attack in batches of `size`, and the one pass over its examples without which there is no figure.

    An example counts if the model misclassifies it at all, which is less than the referee asks.
    """
    calls: list[int] = []

    def distances(inputs: Tensor, labels: Tensor) -> Tensor:
        adversarial = attack(case.model, inputs, labels).detach()
        fooled = case.model(adversarial).argmax(1) != labels
        return (adversarial - inputs).flatten(1).norm(ORDER[norm], dim=1).where(fooled, torch.inf)

    def whole() -> Tensor:
        calls.clear()
        return torch.cat(list(map(distances, case.inputs.split(size), case.labels.split(size))))

    with case.model.register_forward_pre_hook(lambda _, given: calls.append(len(given[0]))):
        found, seconds = clock(whole)
    return Run(found, sum(calls) / len(found), seconds)


def _row(*cells: object) -> str:
    line = "| " + " | ".join(f"{c:.4g}" if isinstance(c, float) else str(c) for c in cells) + " |"
    print(line, flush=True)
    return line


class Table:
    """Prints each row as it comes.

    Under `--write` it also replaces what stands between `<!-- name -->` and `<!-- /name -->` on that page of results,
    or goes at its end, and adds the hardware.
    """

    def __init__(self, page: str, name: str, *columns: str) -> None:
        print()
        self._path, self._name = RESULTS / f"{page}.md", name
        self._lines = [_row(*columns), _row(*["---"] * len(columns))]

    def add(self, *cells: object) -> None:
        self._lines.append(_row(*cells))
        self._write("")

    def end(self, footer: str) -> None:
        print(f"\n{footer}\n")
        self._write(footer)

    def _write(self, footer: str) -> None:
        if "--write" in sys.argv:
            measured = f"{footer} Measured on {hardware('cuda' if torch.cuda.is_initialized() else 'cpu')}.".strip()
            opening, closing = f"<!-- {self._name} -->", f"<!-- /{self._name} -->"
            page = self._path.read_text()
            before, rest = (page if opening in page else f"{page}\n{opening}{closing}\n").split(opening)
            parts = before + opening, "\n".join(self._lines), measured, closing + rest.split(closing)[1]
            self._path.write_text("\n\n".join(parts))


def table(
    page: str, name: str, columns: Sequence[str], rows: Iterable[Sequence[object]], footer: Callable[[], str] = str
) -> None:
    written = Table(page, name, *columns)
    for cells in rows:
        written.add(*cells)
    written.end(footer())


def mean_speedup(speedups: Sequence[float]) -> str:
    return f"The geometric mean speed-up is {statistics.geometric_mean(speedups):.1f}×."
