"""Figures from records."""

import math
import statistics
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from flashover.evaluation.records import AttackRecords, Record
from flashover.files import replacing
from flashover.metrics.evidence import norm_name
from flashover.reports.units import in_255ths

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


def has_curve(attack: AttackRecords) -> bool:
    return bool(attack.records) and attack.evidence.speaks_for(attack.evidence.eps or 0.0)


class Series(NamedTuple):
    """One colour of a plot: each sample's least distance if those were sought, and accuracies at single budgets."""

    label: str
    distances: Sequence[float] = ()
    points: Sequence[tuple[float, float]] = ()


def attack_series(name: str, attack: AttackRecords) -> Series:
    evidence, distances = attack.evidence, list(attack.breaking_distances().values())
    robust = evidence.robust_accuracy(distances)
    label = f"{name} (n={robust.total}{', targeted' * evidence.targeted}){robust.mark}"
    if evidence.eps is None:
        return Series(label, distances)
    return Series(label, points=[(0, evidence.robust_accuracy(distances, 0).value), (evidence.eps, robust.value)])


def accuracy_curves(series: Sequence[Series], norm: str, attacks: Sequence[AttackRecords]) -> Figure:
    """Accuracy against the budget, in one norm. Nothing is drawn at a budget that was not searched."""
    figure, unit = Figure(figsize=(5.2, 3.5)), 255 if in_255ths(norm, attacks) else 1
    axes = figure.add_axes((0.12, 0.14, 0.84, 0.83))  # working out the margins would double the time
    reached = [size for each in series for size in (*each.distances, *(eps for eps, _ in each.points))]
    end, handles = 1.05 * max(filter(math.isfinite, reached), default=0) or 1.0, []
    for number, each in enumerate(series):
        style: dict[str, Any] = {"color": f"C{number}", "linestyle": _DASHES[number % len(_DASHES)]}
        if len(distances := np.sort(each.distances)):
            budgets = np.unique([0.0, *distances[np.isfinite(distances)], end])
            left = 1 - np.searchsorted(distances, budgets, side="right") / len(distances)
            lines = axes.plot(unit * budgets, 100 * left, drawstyle="steps-post", **style)
        if each.points:
            budgets, left = np.array(each.points).T
            dots = axes.plot(unit * budgets, 100 * left, _MARKS[number % len(_MARKS)], c=f"C{number}", clip_on=False)
        handles += lines if len(distances) else dots
    axes.set(ylabel="accuracy left (%)", ylim=(-2, 102), xlim=(0, unit * end))
    axes.set_xlabel(literal(f"{norm_name(norm)} budget ε{', in 255ths' * (unit > 1)}"))
    axes.grid(alpha=0.3)
    axes.legend(handles, [literal(textwrap.fill(each.label, 48)) for each in series], fontsize="small")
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
