"""What reports call a model, its data and an attack."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from flashover.evaluation.records import Answer, AttackRecords


def snake_case(name: str) -> str:
    return re.sub(r"\W", "", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)).lower()


def class_name(description: Any) -> str:
    return str((description or {}).get("class_path", "")).rpartition(".")[2]


def arguments(description: Any) -> dict[str, Any]:
    return (description or {}).get("init_args") or {}


def model_name(attacks: Sequence[AttackRecords]) -> str:
    described = attacks[0].settings.get("model")
    while class_name(described) == "Normalised" and arguments(described):
        described = arguments(described)["network"]
    return _given(attacks, "model_name") or str(arguments(described).get("name") or class_name(described) or "Model")


def data_name(attacks: Sequence[AttackRecords]) -> str:
    described = attacks[0].settings.get("data")
    own = class_name(described) not in ("MNIST", "FashionMNIST", "CIFAR10", "CIFAR100") and arguments(described).get(
        "root"
    )
    return _given(attacks, "data_name") or (Path(own).name if own else class_name(described))


def _given(attacks: Sequence[AttackRecords], key: str) -> str:
    return next((str(attack.settings[key]) for attack in attacks if attack.settings.get(key)), "")


def attack_names(attacks: Sequence[AttackRecords]) -> list[str]:
    """The user's name for each, or its method's with the settings that tell it from others at the same budget."""
    names, methods = [], [(_method(attack), attack.evidence.norm, attack.budget) for attack in attacks]
    settings = [arguments(a.settings.get("attack")) | {"target": a.settings.get("target")} for a in attacks]
    for method, own in zip(methods, settings, strict=True):
        alike = [other for same, other in zip(methods, settings, strict=True) if same == method]
        telling = [f"{key}={value}" for key, value in own.items() if any(other.get(key) != value for other in alike)]
        names.append(f"{method[0]} ({', '.join(telling)})" if telling else method[0])
    return names


def _method(attack: AttackRecords) -> str:
    method, (name, slash, loader) = class_name(attack.settings.get("attack")), attack.name.partition("/")
    return method + slash + loader if method and re.fullmatch(rf"{snake_case(method)}(_\d+)?", name) else attack.name


def short_class_name(attack: AttackRecords, label: Answer) -> str:
    """The first of a class's synonyms, as ImageNet lists them."""
    name = attack.class_name(label)
    return name.partition(", ")[0] if len(attack.class_names) >= 1000 and isinstance(label, int) else name


def telling_parts(paths: Sequence[str | Path]) -> list[str]:
    """Of each path, the parts that not all the others have too; its last part, if there are none."""
    parts = [Path(path).parts or ("",) for path in paths]
    common = set.intersection(*map(set, parts))
    return ["/".join(part for part in own if part not in common) or own[-1] for own in parts]
