"""AdvExGAN's three claims on its own three networks, and the default generator against each of them.

A fit that has finished in `--out` is not run again. `--full` is for a GPU: published widths, and 50 epochs.
"""

import csv
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks import harness

# The network's options on a CPU, and how many batches it is given there.
NETWORKS = {
    "LeNet": ((), 3000),
    "VGG16": (("--model.network.width=16",), 1500),
    "GoogLeNet": (("--model.network.width=8",), 1000),
}
# The published rates need 50 epochs, so a short run takes higher ones.
SHORT_RUN = (
    *("--model.generator.width=16", "--model.optimizer.lr=0.0005", "--model.classifier_optimizer.lr=0.003"),
    *("--model.scheduler=OneCycle", "--data.batch_size=32"),
)
# The default generator needs its whole length only to follow LeNet's dense layers.
SHORTER_DEFAULT = dict.fromkeys(("VGG16", "GoogLeNet"), ("--trainer.max_epochs=3", "--data.batch_size=64"))


def flashover(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "flashover", *map(str, arguments)], check=True, stdout=sys.stderr)


def fitted(folder: Path, data: str, *options: str) -> Path:
    checkpoint = folder.with_suffix(".ckpt")
    if not checkpoint.exists():
        flashover("fit", *options, f"--data.root={data}", "--data.val_share=0", f"--trainer.default_root_dir={folder}")
        max(folder.rglob("last.ckpt"), key=lambda path: path.stat().st_mtime).rename(checkpoint)
    return checkpoint


def length(batches: int, size: int) -> tuple[str, str]:
    epochs = -(-batches * size // 50_000)
    return f"--trainer.max_epochs={epochs}", f"--trainer.limit_train_batches={batches // epochs}"


def published(out: Path, data: str, full: bool, adversarial: bool) -> dict[str, Path]:
    found, modes = {}, {"": "joint", "-adv": "adversarial"} if adversarial else {"": "joint"}
    for network, (narrow, batches) in NETWORKS.items():
        small = () if full else (*narrow, *SHORT_RUN, *length(batches, 32))
        for suffix, mode in modes.items():
            name = network + suffix
            recipe = "--config=cifar10/advexgan_published", f"--model.network={network}", f"--model.mode={mode}"
            found[name] = fitted(out / name, data, *recipe, *small)
    return found


def matrix(
    out: Path, eps: str, samples: int, sources: dict[str, Path], targets: dict[str, Path]
) -> Iterator[list[str]]:
    """A row for each attack, with each target's accuracy under it."""
    if not (path := out / "transfer.csv").exists():
        models = ["--sources", *(f"{n}={p}" for n, p in sources.items())]
        models += ["--targets", *(f"{n}={p}" for n, p in targets.items())]
        flashover("transfer", f"--eps={eps}", f"--max_samples={samples}", f"--out={out}", *models)
    cells = list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))
    for source in dict.fromkeys(cell["source"] for cell in cells):
        left = [cell["accuracy"] for cell in cells if cell["source"] == source]
        yield [source, *(f"{float(share):.1%}" if share else "collapsed" for share in left)]


def main() -> None:
    parser = harness.writing(__doc__)
    parser.add_argument("--data", required=True, help="the root of CIFAR-10")
    parser.add_argument("--out", type=Path, default=Path("runs/advexgan"))
    parser.add_argument("--samples", type=int, default=1000)
    parser.add_argument("--full", action="store_true")
    parser.add_argument("--parts", nargs="*", choices=("claims", "default"), default=("claims", "default"))
    options = parser.parse_args()
    out, data = options.out, options.data
    pairs = published(out, data, options.full, adversarial="claims" in options.parts)
    # The original's budgets for its generator and for FGSM.
    for levels in (51, 13) if "claims" in options.parts else ():
        rows = matrix(out / f"claims_{levels}", f"{levels}/255", options.samples, pairs, pairs)
        harness.table("advexgan", f"claims {levels}", [f"L∞ {levels}/255", *pairs], rows)
    if "default" in options.parts:
        plain, generators = {name: pairs[name] for name in NETWORKS}, {}
        for name in NETWORKS:
            recipe = "--config=cifar10/advexgan", f"--model.classifier={plain[name]}"
            small = () if options.full else SHORTER_DEFAULT.get(name, ())
            generators[name] = fitted(out / f"default-{name}", data, *recipe, *small)
        rows = matrix(out / "default", "8/255", options.samples, generators, plain)
        harness.table("advexgan", "default", ["L∞ 8/255", *plain], rows)


if __name__ == "__main__":
    main()
