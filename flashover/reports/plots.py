"""Figures from records."""

import math
import statistics
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from flashover.evaluation.records import AttackRecords, Record
from flashover.files import replacing
from flashover.metrics.evidence import norm_name
from flashover.reports.curves import Chart

_MOST_CLASSES_SHOWN = 30
# So that a print in grey tells the series apart.
_DASHES, _MARKS = ("-", "--", "-.", ":"), "os^Dv"


def literal(text: str) -> str:
    """Text that Matplotlib will not read as a formula."""
    return text.replace("$", r"\$")


def rendered(figure: Figure) -> Image.Image:
    canvas = FigureCanvasAgg(figure)
    canvas.draw()  # type: ignore[no-untyped-call]
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")  # type: ignore[no-untyped-call]


def publish(figure: Figure | Image.Image, path: Path, boards: Sequence[Any], tag: str, step: int) -> None:
    """Saves a figure as PNG, and shows it in TensorBoard."""
    image = rendered(figure) if isinstance(figure, Figure) else figure
    with replacing(path) as draft:
        image.save(draft, "PNG")
    for board in boards:
        board.add_image(tag, np.asarray(image), step, dataformats="HWC")


def accuracy_curves(chart: Chart) -> Figure:
    figure = Figure(figsize=(5.2, 3.5))
    axes, handles = figure.add_axes((0.12, 0.14, 0.84, 0.83)), []  # working out the margins would double the time
    for number, line in enumerate(chart.lines):
        colour, dashes, mark = f"C{number}", _DASHES[number % len(_DASHES)], _MARKS[number % len(_MARKS)]
        if line.steps:
            curve = axes.plot(*np.array(line.steps).T, drawstyle="steps-post", color=colour, linestyle=dashes)
        if line.points:
            dots = axes.plot(*np.array(line.points).T, mark, color=colour, clip_on=False)
        handles += curve if line.steps else dots
    axes.set(xlabel=literal(chart.x_label), ylabel=chart.y_label, xlim=(0, chart.end), ylim=(-2, 102))
    axes.grid(alpha=0.3)
    axes.legend(handles, [literal(textwrap.fill(line.label, 48)) for line in chart.lines], fontsize="small")
    return figure


def save(figure: Figure, path: Path) -> None:
    """As the suffix says. Publishers refuse the Type 3 fonts that Matplotlib would otherwise put in a PDF."""
    with replacing(path) as draft, matplotlib.rc_context({"pdf.fonttype": 42}):
        figure.savefig(draft, format=path.suffix[1:], dpi=200)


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
    figure.colorbar(image, label=literal(f"median least {norm_name(attack.evidence.norm)} distance"))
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
