"""`flashover transfer`: how well examples from each source fool each target."""

import re
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.fabric import Fabric
from lightning.pytorch import LightningDataModule
from torch import nn

import flashover.datamodules  # noqa: F401 - the parser finds imported classes by their short names
from flashover.attacks import FGSM, PGD, Audit, GeneratorAttack, PreparedModel
from flashover.auditing import best_device
from flashover.cli import parsing
from flashover.cli.stored import stored_data
from flashover.datamodules.own_data import OwnData
from flashover.digests import network_digest
from flashover.errors import require
from flashover.evaluation.attacker import Attacker
from flashover.evaluation.batches import inputs_and_labels
from flashover.evaluation.evaluator import Evaluator, feed
from flashover.evaluation.names import telling_parts
from flashover.evaluation.ranks import Ranks, destroy_process_groups
from flashover.evaluation.records import AttackRecords
from flashover.evaluation.summary import summarise
from flashover.evaluation.tensors import TensorAttacker
from flashover.evaluation.transfer import COLLAPSED, Source, TransferAttacker
from flashover.files import local_path, new_folder
from flashover.networks.checkpoints import outline, stored_part
from flashover.networks.descriptions import describe
from flashover.networks.sources import open_model
from flashover.reports.plots import publish
from flashover.reports.tables import remarks
from flashover.reports.transfer import BASELINE, TransferMatrix


def _parser() -> parsing.Parser:
    parser = parsing.Parser(
        prog="flashover transfer", description="The matrix of sources against targets at one L∞ eps."
    )
    named = "checkpoints, hub names or file.py:Name@weights, each perhaps as NAME=MODEL"
    parser.add_argument("--targets", nargs="+", required=True, help=f"the classifiers to fool: {named}")
    parser.add_argument("--sources", nargs="+", required=True, help=f"generators, or classifiers to attack: {named}")
    parser.add_argument("--eps", type=lambda text: float(parsing.spelled_out("eps", text)), required=True)
    parser.add_argument(
        "--attack", choices=["PGD", "FGSM"], default="PGD", help="what a source classifier is attacked with"
    )
    parser.add_argument("--max_samples", type=int, default=1000)
    parser.add_argument("--data", type=LightningDataModule | None, help="by default, the first target's")
    parser.add_argument("--trust", action="append", default=[], help="a class of yours that a checkpoint may import")
    parser.add_argument("--device", default=best_device())
    parser.add_argument("--devices", type=int, default=1, help="how many devices of that kind share the samples")
    parser.add_argument(
        "--allow_chance_accuracy", type=bool, default=False, help="go on with a target that only guesses"
    )
    parser.add_argument("--out", default="transfer", help="the folder for the CSV file, the figure and the records")
    return parser


def _named(entries: list[str]) -> dict[str, str]:
    """A name for each checkpoint: the one given, or the parts of its path that tell it from the others."""
    given = [None if Path(entry).exists() else re.fullmatch(r"([^=:]+)=(.+)", entry) for entry in entries]
    pairs = [match.groups() if match else (None, entry) for match, entry in zip(given, entries, strict=True)]
    told = telling_parts([path.removesuffix(".ckpt") for _, path in pairs])
    names = [name or parts for (name, _), parts in zip(pairs, told, strict=True)]
    require(len(set(names)) == len(names), "Two models have the same name; write NAME=MODEL.")
    return {name: path for name, (_, path) in zip(names, pairs, strict=True)}


def _is_checkpoint(source: str) -> bool:
    return Path(source).is_file() and isinstance(stored := outline(source), dict) and "flashover" in stored


def _source(path: str, options: Any, device: torch.device) -> tuple[str, Source]:
    """What kind of source a checkpoint is, and the source."""
    stored = stored_part(outline(path), path) if _is_checkpoint(path) else None
    if stored and "generator" in stored["networks"]:
        require(stored["model"]["init_args"]["target"] is None, f"{path} holds a targeted generator.")
        attack = GeneratorAttack(path, options.eps, tuple(options.trust))
        generator, first_class = attack.generator.to(device), torch.zeros(1, dtype=torch.long, device=device)
        return "generator", Source(attack.examples, lambda x: generator(x, first_class), options.eps, attack.identity())
    # With no random start, an example does not depend on how the samples were shared out.
    steps = PGD(options.eps, steps=20, random_start=False) if options.attack == "PGD" else FGSM(options.eps)
    model = PreparedModel(network := open_model(path, trust=options.trust).to(device))
    identity = steps.identity() | {"source": path, "source_digest": network_digest(network)}
    return f"{options.attack} on", Source(partial(steps.perturb, model), network, options.eps, identity)


def _options(arguments: list[str]) -> Any:
    """The parsed options, with the first target's data coming before whatever the user says of them."""
    given = list(parsing.options(arguments))
    first_target = next((value for option, value in given if option == "--targets" and value), None)
    trust = [value for option, value in given if option == "--trust" and value]
    own_data = any(option == "--data" for option, _ in given)
    first = min(_named([first_target]).values()) if first_target and not own_data else ""
    stored = stored_data(first, trust) if _is_checkpoint(first) else []
    parser = _parser()
    return parser.instantiate(parser.parse_args([*stored, *arguments]))


def _launch(options: Any) -> tuple[torch.device, Ranks]:
    device = torch.device(options.device)
    if options.devices == 1:
        return torch.empty(0, device=device).device, Ranks()
    (fabric := Fabric(accelerator=device.type, strategy="ddp", devices=options.devices)).launch()
    return fabric.device, Ranks(fabric.global_rank, fabric.world_size)


def _attackers(
    network: nn.Module, sources: dict[str, Source], options: Any, device: torch.device
) -> dict[str, Attacker]:
    """The column of one target."""
    eps = options.eps
    white_box = {BASELINE: FGSM(eps), "PGD": PGD(eps, steps=20), "Audit": Audit(eps)}
    column: dict[str, Attacker] = {name: TensorAttacker(attack, network, device) for name, attack in white_box.items()}
    return column | {name: TransferAttacker(source, network, device) for name, source in sources.items()}


def _labelled(loader: Iterable[Any]) -> Iterator[Any]:
    for batch in loader:
        require(inputs_and_labels(batch)[1] is not None, "The data have no labels.")
        yield batch


def _folder_name(name: str) -> str:
    return re.sub(r"[^\w+=-]", "_", name)


def run(command: str, arguments: list[str]) -> None:
    options = _options(arguments)
    require(options.data is not None, "The first target names no data, so give --data.")
    require(min(options.max_samples, options.devices) > 0, "max_samples and devices must be above zero.")
    out, targets, data = local_path(options.out), _named(options.targets), options.data
    device, ranks = _launch(options)
    made = {name: _source(path, options, device) for name, path in _named(options.sources).items()}
    sources = {f"{kind} {name}": source for name, (kind, source) in made.items()}
    ranks.from_rank_zero(data.prepare_data)
    data.setup("test")
    networks = {target: open_model(path, trust=options.trust).to(device) for target, path in targets.items()}
    if isinstance(data, OwnData):
        data.serve(*networks.values())
    loader, stop = data.test_dataloader(), not options.allow_chance_accuracy
    shared = {"ranks": ranks, "max_samples": options.max_samples, "root": out.parent, "stop_at_chance": stop}
    cells = {
        (target, row): Evaluator(attacker, loader, _folder_name(row), **shared)
        for target, network in networks.items()
        for row, attacker in _attackers(network, sources, options, device).items()
    }
    feed(list(cells.values()), _labelled(loader))

    found = {cell: evaluator.conclude() for cell, evaluator in cells.items()}
    folder = ranks.from_rank_zero(lambda: new_folder(out))
    for (target, row), records in found.items():
        records.settings = {"model_name": target, "checkpoint": targets[target], "data": describe(data)}
        records.class_names = list(getattr(data, "class_names", ()))
        wanted = folder / _folder_name(target) / records.stage / records.name
        cells[target, row].save(records, wanted if ranks.rank else new_folder(wanted))
    if ranks.rank == 0:
        _present(options.eps, list(targets), list(sources), found, folder)
    for evaluator in cells.values():
        evaluator.close()
    destroy_process_groups()


def _present(
    eps: float, targets: list[str], sources: list[str], found: dict[tuple[str, str], AttackRecords], folder: Path
) -> None:
    matrix = TransferMatrix(eps, targets, {"clean": [summarise(found[t, BASELINE]).clean_accuracy for t in targets]})
    for row in dict.fromkeys(row for _, row in found):
        shares = [summarise(found[target, row]).robust_accuracy for target in targets]
        if row in sources:
            matrix.sources[row] = None if COLLAPSED in found[targets[0], row].evidence.doubts else shares
        else:
            matrix.references[row] = shares
    matrix.write_csv(folder / "transfer.csv")
    publish(matrix.figure(), folder / "transfer.png", [], "", 0)
    notes = [f"{target}, {remark}" for (target, _), records in found.items() for remark in remarks([records])]
    print(matrix.text(colour=sys.stdout.isatty()), *notes, sep="\n")
    print(f"\ntransfer.csv, transfer.png and the records: {folder}")
