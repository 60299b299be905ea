"""One call of an attack on a model that takes further inputs, as a call for each group that shares their values."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from flashover.attacks.result import AttackResult
from flashover.errors import require
from flashover.models.fixed_inputs import Fixed, FixedInputs, sharing_groups, values_of_each
from flashover.models.prepared import PreparedModel
from flashover.networks.outputs import Model


def with_fixed_inputs(
    attack: Callable[..., AttackResult], model: Model | PreparedModel, fixed: Fixed, inputs: Tensor, **rows: Any
) -> AttackResult:
    """`rows` are the call's other arguments that have a row for each sample, or are None."""
    given = model if isinstance(model, PreparedModel) else PreparedModel(model)
    prepared = PreparedModel(held := FixedInputs(given.model), given.fast)
    values, results = values_of_each(fixed, len(inputs)), []
    rows["indices"] = torch.arange(len(inputs)) if rows["indices"] is None else rows["indices"]
    columns = {name: torch.as_tensor(column) for name, column in rows.items() if column is not None}
    require(len(inputs), "There is nothing to attack.")
    for name, column in columns.items():
        require(len(column) == len(inputs), f"There are {len(column)} {name} for {len(inputs)} inputs.")
    for group in (groups := sharing_groups(values)):
        held.hold(values[group[0]])
        results.append(attack(prepared, inputs[group], **{name: column[group] for name, column in columns.items()}))
    order = torch.tensor([place for group in groups for place in group]).argsort().tolist()
    tensors = [name for name, value in vars(results[0]).items() if isinstance(value, Tensor)]
    joined: dict[str, Any] = {name: torch.cat([getattr(each, name) for each in results])[order] for name in tensors}
    remedies = [remedy for each in results for remedy in each.remedies]
    joined["remedies"] = tuple(remedies[place] for place in order)
    doubts = tuple(dict.fromkeys(doubt for each in results for doubt in each.evidence.doubts))
    notes = tuple(dict.fromkeys(note for each in results for note in each.notes))
    return replace(results[0], **joined, evidence=replace(results[0].evidence, doubts=doubts), notes=notes)
