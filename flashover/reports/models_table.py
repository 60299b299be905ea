"""The table for a paper: a row for each model, and a column for each budget."""

import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from flashover.evaluation.grouping import Evaluation
from flashover.evaluation.names import attack_names
from flashover.evaluation.spreadsheets import write_rows
from flashover.evaluation.worst_case import Budget, Curve, WorstCase, clean_accuracy, curves
from flashover.metrics import Proportion
from flashover.metrics.evidence import norm_name
from flashover.reports import formats
from flashover.reports.units import distance_text


@dataclass(frozen=True)
class _Row:
    found: Evaluation
    clean: Proportion
    robust: dict[Budget, Proportion]
    curves: dict[str, Curve]


class ModelsTable:
    """Each figure is a worst case over the attacks that the model met, which the last column of the CSV form lists."""

    def __init__(self, evaluations: Sequence[Evaluation], worst_cases: Mapping[str, Sequence[WorstCase]]) -> None:
        self._rows = [
            _Row(
                found,
                clean_accuracy(found),
                {case.budget: case.robust_accuracy for case in worst_cases[found.title]},
                {norm_name(c.norm) + (f" for {c.goal}" if c.goal else ""): c for c in curves(found)},
            )
            for found in evaluations
        ]
        self._budgets = sorted({budget for row in self._rows for budget in row.robust})
        self._norms = list(dict.fromkeys(norm for row in self._rows for norm in row.curves))
        self.text_columns = 1 + (len({found.data for found in evaluations}) > 1)

    def rows(self) -> list[list[str]]:
        header = [*["Model", "Data"][: self.text_columns], "n", "Clean\n(%)"]
        header += [f"Robust (%)\n{budget}" for budget in self._budgets]
        return [[*header, *(f"Median\n{norm} distance" for norm in self._norms)], *map(self._cells, self._rows)]

    def text(self, style: str) -> str:
        if style == "csv":
            return self._csv()
        return {"latex": formats.latex, "markdown": formats.markdown}[style](self.rows(), self.text_columns)

    def _cells(self, row: _Row) -> list[str]:
        def noted(text: str, samples: int, reliable: bool) -> str:
            return text + f" (n={samples})" * (samples != row.clean.total) + " UNRELIABLE" * (not reliable)

        cells = [*[row.found.model, row.found.data][: self.text_columns], str(row.clean.total)]
        cells.append(f"{100 * row.clean.value:.1f}" if row.found.labelled and row.clean.total else "-")
        for share in map(row.robust.get, self._budgets):
            low, high = (100 * end for end in share.interval) if share else (0, 0)
            figure = share and noted(f"{100 * share.value:.1f} ({low:.1f}–{high:.1f})", share.total, share.reliable)
            cells.append(figure or "-")
        for curve in map(row.curves.get, self._norms):
            median = distance_text(curve.median, curve.norm, row.found.attacks) if curve else "-"
            cells.append(noted(median, len(curve.distances), curve.reliable) if curve else median)
        return cells

    def _csv(self) -> str:
        rows = []
        for row in self._rows:
            cells: dict[str, object] = {"model": row.found.model, "data": row.found.data, "samples": row.clean.total}
            cells["clean accuracy"] = row.clean.value if row.found.labelled else None
            for budget, share in row.robust.items():
                figures = share.value, *share.interval, share.total, share.reliable
                names = ("robust accuracy", "low", "high", "samples", "reliable")
                cells |= {f"{name} at {budget}": value for name, value in zip(names, figures, strict=True)}
            for norm, curve in row.curves.items():
                median = curve.median if math.isfinite(curve.median) else None
                cells |= {f"median distance in {norm}": median, f"reliable in {norm}": curve.reliable}
            rows.append(cells | {"attacks": ", ".join(dict.fromkeys(attack_names(row.found.attacks)))})
        columns = sorted(dict.fromkeys(name for cells in rows for name in cells), key=lambda name: name == "attacks")
        write_rows(text := io.StringIO(), columns, rows, ending="\n")
        return text.getvalue()
