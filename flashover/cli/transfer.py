"""`flashover transfer`: how well examples from each source fool each target."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor

import flashover.datamodules  # noqa: F401 - the parser finds imported classes by their short names
from flashover.attacks import FGSM, PGD, Audit, BudgetAttack, GeneratorAttack, PreparedModel
from flashover.attacks.generator import CollapsedGeneratorError
from flashover.cli import parsing
from flashover.cli.stored import stored_data
from flashover.errors import require
from flashover.files import new_folder
from flashover.metrics import Proportion
from flashover.networks import load_network
from flashover.networks.checkpoints import read_tensors, stored_part
from flashover.reports.plots import publish
from flashover.reports.transfer import BASELINE, TransferMatrix
from flashover.runs.batches import inputs_and_labels


def _parser() -> parsing.Parser:
    parser = parsing.Parser(
        prog="flashover transfer", description="The matrix of sources against targets at one L∞ eps."
    )
    named = "checkpoints, each perhaps as NAME=PATH"
    parser.add_argument("--targets", nargs="+", required=True, help=f"the classifiers to fool: {named}")
    parser.add_argument("--sources", nargs="+", required=True, help=f"generators, or classifiers to attack: {named}")
    parser.add_argument("--eps", type=lambda text: float(parsing.spelled_out("eps", text)), required=True)
    parser.add_argument(
        "--attack", choices=["PGD", "FGSM"], default="PGD", help="what a source classifier is attacked with"
    )
    parser.add_argument("--max_samples", type=int, default=1000)
    parser.add_argument("--data", type=LightningDataModule | None, help="by default, the first target's")
    parser.add_argument("--trust", action="append", default=[], help="a class of yours that a checkpoint may import")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--out", default="transfer", help="the folder for the CSV file and the figure")
    return parser


def _named(entries: list[str]) -> dict[str, str]:
    """A name for each checkpoint: the one given, or the parts of its path that tell it from the others."""
    pairs = [(None, entry) if Path(entry).exists() or "=" not in entry else entry.split("=", 1) for entry in entries]
    parts = [Path(path).with_suffix("").parts for _, path in pairs]
    common = set.intersection(*map(set, parts))
    names = [
        name or os.sep.join(p for p in own if p not in common) or own[-1]
        for (name, _), own in zip(pairs, parts, strict=True)
    ]
    require(len(set(names)) == len(names), "Two checkpoints have the same name; write NAME=PATH.")
    return {name: path for name, (_, path) in zip(names, pairs, strict=True)}


def _test_batches(data: LightningDataModule, limit: int, device: str) -> Iterator[tuple[Tensor, Tensor]]:
    data.prepare_data()
    data.setup("test")
    for batch in data.test_dataloader():
        inputs, labels = inputs_and_labels(batch)
        require(labels is not None, "The data have no labels.")
        yield inputs[:limit].to(device), labels[:limit].to(device)  # type: ignore[index]
        limit -= len(inputs)
        if limit <= 0:
            return


def _source(path: str, options: Any) -> tuple[str, Any]:
    """What kind of source a checkpoint is, and its function from a batch to examples."""
    stored = stored_part(read_tensors(path), path)
    if "generator" in stored["networks"]:
        require(stored["model"]["init_args"]["target"] is None, f"{path} holds a targeted generator.")
        return "generator", GeneratorAttack(path, options.eps, tuple(options.trust)).examples
    attack: BudgetAttack = PGD(options.eps, steps=20) if options.attack == "PGD" else FGSM(options.eps)
    model = PreparedModel(load_network(path, trust=options.trust).to(options.device))
    return f"{options.attack} on", lambda inputs, labels: attack.perturb(model, inputs, labels, 0)


def _options(arguments: list[str]) -> Any:
    """The parsed options, with the first target's data coming before whatever the user says of them."""
    given = list(parsing.options(arguments))
    first_target = next((value for option, value in given if option == "--targets" and value), None)
    trust = [value for option, value in given if option == "--trust" and value]
    own_data = any(option == "--data" for option, _ in given)
    stored = [] if own_data or not first_target else stored_data(min(_named([first_target]).values()), trust)
    parser = _parser()
    return parser.instantiate_classes(parser.parse_args([*stored, *arguments]))


def run(command: str, arguments: list[str]) -> None:
    options = _options(arguments)
    require(options.data is not None, "The first target's checkpoint names no data, so give --data.")
    require(options.max_samples > 0, "max_samples must be above zero.")
    paths = _named(options.targets)
    targets = [PreparedModel(load_network(path, trust=options.trust).to(options.device)) for path in paths.values()]
    white_box = {BASELINE: FGSM(options.eps), "PGD": PGD(options.eps, steps=20), "Audit": Audit(options.eps)}
    sources = {}
    for name, path in _named(options.sources).items():
        kind, make = _source(path, options)
        sources[f"{kind} {name}"] = make

    standing, total = {name: [0] * len(targets) for name in ("clean", *white_box, *sources)}, 0
    for inputs, labels in _test_batches(options.data, options.max_samples, options.device):
        indices, total = torch.arange(total, total + len(inputs)), total + len(inputs)
        examples = {}
        for name, make in list(sources.items()):
            try:
                examples[name] = make(inputs, labels)
            except CollapsedGeneratorError:
                standing[name] = []
                del sources[name]
        for column, target in enumerate(targets):
            results = {name: attack(target, inputs, labels, indices=indices) for name, attack in white_box.items()}
            results |= {
                name: white_box[BASELINE].judge(target, inputs, made, labels) for name, made in examples.items()
            }
            standing["clean"][column] += results[BASELINE].clean_accuracy.count
            for name, result in results.items():
                standing[name][column] += result.robust_accuracy.count

    shares = {name: [Proportion(count, total) for count in counts] for name, counts in standing.items()}
    references = {name: shares.pop(name) for name in ("clean", *white_box)}
    matrix = TransferMatrix(options.eps, list(paths), references, {name: row or None for name, row in shares.items()})
    folder = new_folder(Path(options.out))
    matrix.write_csv(folder / "transfer.csv")
    publish(matrix.figure(), folder / "transfer.png", [], "", 0)
    print(f"{matrix.text(colour=sys.stdout.isatty())}\n\ntransfer.csv and transfer.png: {folder}")
