"""Figures from records."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

from flashover.files import replacing
from flashover.reports.records import AttackRecords, Record
from flashover.reports.summary import breaking_distances

NORM_NAMES = {"linf": "L∞", "l2": "L2", "l1": "L1"}
_MOST_CLASSES_SHOWN = 30


def literal(text: str) -> str:
    """Text that Matplotlib will not read as a formula."""
    return text.replace("$", r"\$")


def rendered(figure: Figure) -> Image.Image:
    canvas = FigureCanvasAgg(figure)
    canvas.draw()  # type: ignore[no-untyped-call]
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")  # type: ignore[no-untyped-call]


def publish(figure: Figure, path: Path, boards: Sequence[Any], tag: str, step: int) -> None:
    """Saves a figure as PNG, and shows it in TensorBoard."""
    image = rendered(figure)
    with replacing(path) as draft:
        image.save(draft, "PNG")
    for board in boards:
        board.add_image(tag, np.asarray(image), step, dataformats="HWC")


def accuracy_curves(attacks: Mapping[str, AttackRecords]) -> Figure:
    """Accuracy against the budget, for attacks in one norm."""
    figure = Figure(figsize=(5.2, 3.5), layout="constrained")
    axes = figure.subplots()
    for label, attack in attacks.items():
        distances = np.sort(list(breaking_distances(attack.records).values()))
        finite = distances[np.isfinite(distances)]
        if attack.eps is None:
            budgets = np.unique([0.0, *finite, 1.05 * finite.max(initial=0) or 1.0])
            reach, style = budgets, {"drawstyle": "steps-post"}
        else:
            # A fixed-budget attack measures one point, and says nothing of smaller budgets.
            budgets, reach = np.array([0, attack.eps]), np.array([0, finite.max(initial=0)])
            style = {"linestyle": ":", "marker": "o"}
        left = 100 * (1 - np.searchsorted(distances, reach, side="right") / len(distances))
        axes.plot(budgets, left, label=literal(f"{label} (n={len(distances)})"), **style)  # type: ignore[arg-type]
        axes.set_xlabel(f"{NORM_NAMES[attack.norm]} budget ε")
    axes.set(ylabel="accuracy left (%)", ylim=(-2, 102), xlim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small")
    return figure


def least_distortions(records: Sequence[Record]) -> dict[tuple[Any, Any], float]:
    """For each (source, target) pair, the median over its samples of the least distance found."""
    found = defaultdict(list)
    for record in records:
        found[record.label, record.target].append(record.distance)
    return {pair: statistics.median(distances) for pair, distances in found.items()}


def pair_heat_map(attack: AttackRecords) -> Figure:
    medians = least_distortions(attack.records)
    classes = sorted({label for pair in medians for label in pair})
    grid = np.array([[medians.get((source, target), math.nan) for target in classes] for source in classes])
    figure = Figure(figsize=(6.4, 5.4), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(np.ma.masked_invalid(grid), cmap="YlGnBu")
    figure.colorbar(image, label=f"median least {NORM_NAMES[attack.norm]} distance")
    axes.set(xlabel="target", ylabel="source", title=literal(attack.name))
    if len(classes) <= _MOST_CLASSES_SHOWN:
        names = [literal(attack.class_name(label)[:14]) for label in classes]
        axes.set_xticks(range(len(names)), names, rotation=90 if max(map(len, names)) > 3 else 0)
        axes.set_yticks(range(len(names)), names)
    if len(classes) <= 12:
        for (row, column), value in np.ndenumerate(grid):
            if not math.isnan(value):
                dark = math.isfinite(value) and np.asarray(image.norm(value)) > 0.55
                text = f"{value:.2g}" if math.isfinite(value) else "held"
                axes.text(column, row, text, ha="center", va="center", size=8, color="white" if dark else "black")
    return figure


def is_picture(sample: Tensor) -> bool:
    return (sample.ndim == 3 and len(sample) in (1, 3)) or sample.ndim == 2


def picture_grid(rows: Mapping[str, Sequence[tuple[Tensor, str]]]) -> Figure:
    """Named rows of captioned images in [0, 1]."""
    columns = max(map(len, rows.values()))
    width, height = 1.15 * columns + 0.4, 1.35 * len(rows)
    figure = Figure(figsize=(width, height))
    for down, (name, row) in enumerate(rows.items()):
        bottom = 1 - (down + 1) / len(rows)
        figure.text(0.2 / width, bottom + 0.55 / height, literal(name), rotation=90, ha="center", va="center", size=9)
        for across, (image, caption) in enumerate(row):
            axes = figure.add_axes(((0.4 + 1.15 * across) / width, bottom + 0.05 / height, 1.05 / width, 1.05 / height))
            pixels = image.reshape(-1, *image.shape[-2:]).expand(3, -1, -1).permute(1, 2, 0)
            axes.imshow(pixels.float().clamp(0, 1).cpu().numpy(), interpolation="nearest")
            axes.set_title(literal(caption[:18]), size=8, pad=3)
            axes.set_axis_off()
    return figure


def amplified(delta: Tensor) -> tuple[Tensor, str]:
    """A perturbation stretched to fill [0, 1] round mid-grey, and by how much."""
    gain = 0.5 / max(float(delta.abs().max()), 1e-9)
    return 0.5 + gain * delta, f"×{gain:.3g}"


def example_grid(attack: AttackRecords, examples: Sequence[tuple[Record, Tensor, Tensor]]) -> Figure:
    """From each example's record, clean image and adversarial image."""
    return picture_grid(
        {
            "clean": [(clean, attack.class_name(record.clean_prediction)) for record, clean, _ in examples],
            "perturbation": [amplified(adversarial - clean) for _, clean, adversarial in examples],
            "adversarial": [(image, attack.class_name(record.adversarial_prediction)) for record, _, image in examples],
        }
    )
