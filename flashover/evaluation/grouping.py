"""Telling which stored records are of one model on one set of data."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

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


def same_responses(first: Sequence[Sequence[float]], second: Sequence[Sequence[float]]) -> bool:
    """Whether two models answered the same probes alike, but for rounding."""
    return all(math.dist(a, b) <= _RESPONSE_TOLERANCE * math.hypot(*a) for a, b in zip(first, second, strict=True))


def evaluations(runs: Sequence[Path]) -> list[Evaluation]:
    attacks = list({a.folder.resolve(): a for run in runs for a in find_records(run) if a.folder}.values())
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
    found, uses = [], Counter[str]()
    for group in sorted(map(sorted, groups)):
        uses[title := _title(attacks[group[0]])] += 1
        found.append(Evaluation(title if uses[title] == 1 else f"{title} #{uses[title]}", [attacks[n] for n in group]))
    return found


def _split(attack: AttackRecords) -> list[str]:
    """The stage and, if there were several, the dataloader."""
    return [attack.stage, *attack.name.split("/")[1:]]


def _same_model(a: AttackRecords, b: AttackRecords) -> bool:
    if _split(a) != _split(b) or a.settings.get("weights_digest") != b.settings.get("weights_digest"):
        return False
    first, second = a.settings.get("behaviour"), b.settings.get("behaviour")
    if first and second and first["probes"] == second["probes"]:
        return same_responses(first["responses"], second["responses"])
    return bool(first or second) or a.settings.get("model") == b.settings.get("model")


def _title(attack: AttackRecords) -> str:
    split = _split(attack)
    origin = attack.settings.get("checkpoint") or Path(*(attack.folder or Path()).parts[: -1 - len(split)])
    return f"{origin} ({', '.join(split)})"
