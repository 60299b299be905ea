"""A model's memory of the unsplit data sets that it was trained on, so that a test can leave those samples out."""

from collections.abc import Iterable
from typing import Any

from torch import nn

KEY = "flashover_training_sets"
TrainingSet = dict[str, Any]


def training_sets(model: nn.Module) -> list[TrainingSet]:
    return list({repr(known): known for module in model.modules() for known in vars(module).get(KEY, ())}.values())


def note_training_sets(model: nn.Module, sets: Iterable[TrainingSet]) -> None:
    # On the children too, since a network is often taken out of the module that trained it.
    for known in sets:
        for module in (model, *model.children()):
            if known not in vars(module).setdefault(KEY, []):
                vars(module)[KEY].append(known)


def keep_in_state_dict(model: nn.Module) -> None:
    """Has the model's state dict carry them, since workers that were spawned or forked hand back nothing else."""
    model.register_state_dict_post_hook(_save)
    model.register_load_state_dict_pre_hook(_load)


def _save(model: nn.Module, state: Any, prefix: str, metadata: dict[str, Any]) -> None:
    metadata[KEY] = training_sets(model)


def _load(model: nn.Module, state: Any, prefix: str, metadata: dict[str, Any], *_: Any) -> None:
    note_training_sets(model, metadata.get(KEY, ()))


def stored_training_sets(checkpoint: dict[str, Any]) -> list[TrainingSet]:
    """Format 1 stored none, and trained on all but the validation share of its data."""
    states = [state[KEY] for state in checkpoint.values() if isinstance(state, dict) and KEY in state]
    stored = checkpoint.get("flashover")
    if isinstance(stored, dict) and stored.get("format") == 1 and isinstance(stored.get("data"), dict):
        arguments = stored["data"].get("init_args")
        if isinstance(arguments, dict) and {"root", "seed", "val_share"} <= arguments.keys():
            return [{name: arguments[name] for name in ("root", "seed", "val_share")}]
    return [known for state in states if isinstance(state, list) for known in state if isinstance(known, dict)]
