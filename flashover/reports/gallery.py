"""The pictures and sounds of one evaluation, beside its records and in TensorBoard."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from flashover.evaluation.evaluator import Evaluator
from flashover.evaluation.names import attack_names
from flashover.evaluation.png_export import is_picture
from flashover.evaluation.records import AttackRecords
from flashover.reports import curves, pictures, plots, speech


def show(found: AttackRecords, evaluator: Evaluator, boards: Sequence[Any] = (), step: int = 0) -> None:
    """For records that the evaluator has saved."""
    if found.folder is None or not found.records:
        return
    tag, rate, examples = f"{found.stage}/{found.name}", evaluator.attacker.sample_rate, evaluator.examples
    distances = [record.distance for record in found.records if math.isfinite(record.distance)]
    for board in boards:
        if distances:
            board.add_histogram(f"{tag}/distance", torch.tensor(distances), step)
        if rate:
            speech.add_clips(board, tag, step, found.records, examples, rate)

    def publish(figure: Any, file: str, name: str | None = None) -> None:
        assert found.folder is not None
        plots.publish(figure, found.folder / f"{file}.png", boards, f"{tag}/{name or file}", step)

    if curves.has_curve(found):
        series = curves.attack_series(attack_names([found])[0], found)
        publish(plots.accuracy_curves(curves.chart([series], found.evidence.norm, [found])), "accuracy_curve")
    if found.settings.get("target") == "all":
        publish(plots.pair_heat_map(found), "least_distortion")
    if examples and rate:
        publish(speech.spectrograms(examples[:4], rate), "examples", "spectrograms")
    elif examples and all(is_picture(outcome.example[0]) for outcome in examples):
        low, high = (torch.as_tensor(bound, device="cpu") for bound in evaluator.attacker.bounds)
        shown: Any = [(o.shown, *((x - low) / (high - low) for x in o.example[:2])) for o in examples]
        publish(pictures.example_grid(found, shown, [o.example[2:] for o in examples]), "examples")
