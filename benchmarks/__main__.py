"""Times every feature through each interface, beside its fastest peer and its floor. All times are in seconds."""

import importlib
import tempfile
from pathlib import Path

import torch

from benchmarks import harness
from benchmarks.timings.bench import Bench
from benchmarks.timings.workloads import ALLOWANCE
from flashover.cli.trainer import quieten

PARTS = "attacks", "threats", "training", "extraction", "advexgan", "speech", "report", "processes"


def main() -> None:
    parser = harness.writing(__doc__)
    parser.add_argument("--data", required=True, help="the root of MNIST and CIFAR-10")
    parser.add_argument("--clips", help="a folder of speech; without one, that part is left out")
    parser.add_argument("--photos", type=Path, help="a folder of photos, for the models at 224 pixels")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the work allowed; try 100 on a GPU")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--models", nargs="+", choices=ALLOWANCE, default=list(ALLOWANCE))
    parser.add_argument("--attacks", nargs="+", default=[], metavar="CLASS", help="by default all")
    parser.add_argument("--python_only", action="store_true", help="leave out the callback and the command line")
    options = vars(parser.parse_args())
    parts, _ = options.pop("parts"), options.pop("write")
    quieten()
    print(harness.hardware(options["device"]))
    with tempfile.TemporaryDirectory() as scratch:
        for part in parts:
            print(f"\n## {part.capitalize()}\n")
            importlib.import_module(f"benchmarks.timings.{part}").run(Bench(**options, scratch=Path(scratch)))


if __name__ == "__main__":
    main()
