"""The table and the curves that several extractions make."""

from collections.abc import Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from flashover.evaluation.extraction import ExtractionRecord

MEASURES = {
    "accuracy": "accuracy",
    "agreement": "agreement with the victim",
    "transfer_rate": "attacks that carry over",
}


def extraction_rows(records: Sequence[ExtractionRecord]) -> list[list[str]]:
    ordered = sorted(records, key=lambda record: (record.answer, record.queries))
    rows = [[r.answer, str(r.queries), *(str(r.shares.get(measure, "-")) for measure in MEASURES)] for r in ordered]
    return [["answer", "queries", *MEASURES.values()], *rows]


def extraction_curves(records: Sequence[ExtractionRecord]) -> Figure:
    """Each measure against the budget, with a line for each kind of answer and its 95% interval."""
    figure = Figure(figsize=(10.5, 3.4), layout="constrained")
    budgets = sorted({record.queries for record in records})
    for axes, (measure, title) in zip(figure.subplots(1, 3), MEASURES.items(), strict=True):
        for answer in dict.fromkeys(record.answer for record in records):
            points = [(r.queries, r.shares[measure]) for r in records if r.answer == answer and measure in r.shares]
            if points:
                queries, shares = zip(*sorted(points, key=lambda point: point[0]), strict=True)
                (line,) = axes.plot(queries, [100 * found.value for found in shares], marker="o", label=answer)
                edges = ([100 * found.interval[side] for found in shares] for side in (0, 1))
                axes.fill_between(queries, *edges, color=line.get_color(), alpha=0.15, linewidth=0)
        axes.set(xscale="log", xlabel="queries", ylabel="%", title=title)
        axes.set_xticks(budgets, map(str, budgets))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.grid(alpha=0.3)
    figure.axes[0].legend(fontsize="small")
    return figure
