"""The examples of an evaluation as one safetensors file."""

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import save

from flashover.evaluation.attacker import Outcome
from flashover.files import replacing


def save_examples(outcomes: Sequence[Outcome], folder: Path) -> None:
    """Does nothing unless the outcomes hold their examples. The rows are those of `samples.csv`."""
    rows = [row for outcome in outcomes for row in zip(outcome.records, outcome.adversarial, strict=False)]
    if not rows:
        return
    records, examples = zip(*sorted(rows, key=lambda row: row[0].index), strict=True)
    tensors = {name: torch.tensor([getattr(record, name) for record in records]) for name in ("index", "success")}
    if len({example.shape for example in examples}) == 1:
        tensors["adversarial"] = torch.stack(examples)
    else:
        tensors |= {f"adversarial.{row}": example.contiguous() for row, example in enumerate(examples)}
    with replacing(folder / "examples.safetensors") as draft:
        draft.write_bytes(save(tensors))
