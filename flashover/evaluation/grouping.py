"""Telling which stored records are of one model on one set of data."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from flashover.evaluation.names import data_name, model_name, telling_parts
from flashover.evaluation.records import AttackRecords, find_records

# Far above the rounding of another device in true float32, and below the effect of rounding the input to 8 bits.
_RESPONSE_TOLERANCE = 1e-4
# Near ties may fall either way on another device.
_MOST_DISAGREEMENT = 0.01


@dataclass
class Evaluation:
    """Every attack on one model with one set of data."""

    title: str
    attacks: list[AttackRecords]
    model: str = ""
    data: str = ""

    @property
    def labelled(self) -> bool:
        return all(attack.settings.get("labelled", True) for attack in self.attacks)


def same_responses(first: Sequence[Sequence[float]], second: Sequence[Sequence[float]]) -> bool:
    """Whether two models answered the same probes alike, but for rounding."""
    return all(math.dist(a, b) <= _RESPONSE_TOLERANCE * math.hypot(*a) for a, b in zip(first, second, strict=True))


def evaluations(runs: Sequence[Path], names: Sequence[str] = (), data: str | None = None) -> list[Evaluation]:
    """`names`, one for each run, and `data` take the place of the names in the records."""
    by_folder = {}
    for run, name in zip_longest(runs, names):
        for attack in find_records(run):
            attack.settings |= {key: given for key, given in (("model_name", name), ("data_name", data)) if given}
            by_folder[(attack.folder or run).resolve()] = attack
    attacks = list(by_folder.values())
    right = [{r.input_digest: r.clean_correct for r in attack.records} for attack in attacks]

    def agree(a: int, b: int) -> bool:
        shared = right[a].keys() & right[b].keys() if attacks[a].goal == attacks[b].goal else set()
        differing = sum(right[a][key] != right[b][key] for key in shared)
        return _same_model(attacks[a], attacks[b]) and differing <= _MOST_DISAGREEMENT * len(shared)

    groups: list[list[int]] = []
    for n in sorted(range(len(attacks)), key=lambda n: -len(right[n])):
        alike = (group for group in groups if all(agree(n, other) for other in group))
        home = next((group for group in alike if any(right[n].keys() & right[other].keys() for other in group)), [])
        groups += [] if home else [home]
        home.append(n)
    return _titled([[attacks[n] for n in group] for group in sorted(map(sorted, groups))])


def _titled(groups: list[list[AttackRecords]]) -> list[Evaluation]:
    """Models of one name are told apart by where they came from."""
    names = [(model_name(group), _data(group)) for group in groups]
    found, uses = [], Counter[tuple[str, str]]()
    for number, (model, data) in enumerate(names):
        namesakes = [n for n, other in enumerate(names) if other == (model, data)]
        if len(set(origins := [_origin(groups[n][0]) for n in namesakes])) > 1:
            model += f" ({telling_parts(origins)[namesakes.index(number)]})"
        uses[model, data] += 1
        model += f" #{uses[model, data]}" * (uses[model, data] > 1)
        found.append(Evaluation(f"{model} on {data}" if data else model, groups[number], model, data))
    return found


def _data(attacks: list[AttackRecords]) -> str:
    split = ", ".join(part for part in _split(attacks[0]) if part != "test")
    return f"{data_name(attacks)} ({split})" if split and data_name(attacks) else data_name(attacks) or split


def _split(attack: AttackRecords) -> list[str]:
    """The stage and, if there were several, the dataloader."""
    return [attack.stage, *attack.name.split("/")[1:]]


def _same_model(a: AttackRecords, b: AttackRecords) -> bool:
    if _split(a) != _split(b) or a.settings.get("weights_digest") != b.settings.get("weights_digest"):
        return False
    if any(attack.settings.get("behaviour", {}) is None for attack in (a, b)):  # not probed, to save queries
        return _run_folder(a) == _run_folder(b)
    first, second = a.settings.get("behaviour"), b.settings.get("behaviour")
    if first and second and first["probes"] == second["probes"]:
        return same_responses(first["responses"], second["responses"])
    return bool(first or second) or a.settings.get("model") == b.settings.get("model")


def _origin(attack: AttackRecords) -> Path:
    return Path(attack.settings.get("checkpoint") or _run_folder(attack))


def _run_folder(attack: AttackRecords) -> Path:
    return Path(*(attack.folder or Path()).parts[: -1 - len(_split(attack))])
