"""The matrix of sources against targets."""

from dataclasses import dataclass, field
from pathlib import Path

from matplotlib.figure import Figure

from flashover.evaluation.spreadsheets import write_csv
from flashover.metrics import Proportion
from flashover.reports.plots import literal
from flashover.reports.tables import aligned

BASELINE = "FGSM"
LEGEND = "Accuracy left. (+) stronger than FGSM on that target, (-) weaker, (=) the same."
_FILL = {"+": "#b7e4c7", "-": "#f8c4c4"}
_ANSI = {"+": "\033[32m", "-": "\033[31m"}


@dataclass
class TransferMatrix:
    """Each target's accuracy under each row's examples. A row of None is a generator that has collapsed."""

    eps: float
    targets: list[str]
    references: dict[str, list[Proportion]] = field(default_factory=dict)
    sources: dict[str, list[Proportion] | None] = field(default_factory=dict)

    def cells(self) -> list[tuple[str, list[tuple[Proportion | None, str]]]]:
        """Each row's name, and each cell's accuracy with its sign."""
        rows: list[tuple[str, list[tuple[Proportion | None, str]]]] = []
        rows += [(name, [(found, "") for found in row]) for name, row in self.references.items()]
        for name, shares in self.sources.items():
            baseline = self.references[BASELINE]
            signed = [
                (s, "+=-"[1 + (s.count > b.count) - (s.count < b.count)])
                for s, b in zip(shares or [], baseline, strict=False)
            ]
            rows.append((name, [*signed] or [(None, "")] * len(baseline)))
        return rows

    def text(self, colour: bool) -> str:
        table = aligned([["", *self.targets], *([name, *(_cell(*cell) for cell in row)] for name, row in self.cells())])
        for sign, code in _ANSI.items() if colour else ():
            table = table.replace(f"({sign})", f"{code}({sign})\033[0m")
        return f"{table}\n{LEGEND} L∞ {self.eps:.4g}, n={self.references[BASELINE][0].total}."

    def write_csv(self, path: Path) -> None:
        verdicts = {"+": "stronger", "-": "weaker", "=": "same", "": ""}
        rows = [
            {"source": name, "target": target, "against_fgsm": verdicts[sign] if found else "collapsed"}
            | (
                {"accuracy": found.value, "low": found.interval[0], "high": found.interval[1], "samples": found.total}
                | {"reliable": found.reliable}
                if found
                else {}
            )
            for name, row in self.cells()
            for target, (found, sign) in zip(self.targets, row, strict=True)
        ]
        write_csv(path, ["source", "target", "accuracy", "low", "high", "samples", "against_fgsm", "reliable"], rows)

    def figure(self) -> Figure:
        rows = self.cells()
        figure = Figure(figsize=(max(6.5, 3 + 1.4 * len(self.targets)), 1.3 + 0.4 * len(rows)), layout="constrained")
        axes = figure.subplots()
        for down, (_, row) in enumerate(rows):
            for across, (found, sign) in enumerate(row):
                axes.barh(down, 0.96, 0.9, across - 0.48, color=_FILL.get(sign, "#eeeeee"))
                size = 10 if found is None or found.reliable else 7
                axes.text(across, down, _cell(found, sign), ha="center", va="center", size=size)
        axes.set_xticks(range(len(self.targets)), map(literal, self.targets))
        axes.set_yticks(range(len(rows)), [literal(name) for name, _ in rows])
        axes.tick_params(length=0, labeltop=True, labelbottom=False)
        axes.set(ylim=(len(rows) - 0.5, -0.5), xlim=(-0.5, len(self.targets) - 0.5), frame_on=False)
        figure.supxlabel(f"L∞ {self.eps:.3g}. {LEGEND}", size=8)
        return figure


def _cell(found: Proportion | None, sign: str) -> str:
    return "collapsed" if found is None else f"{found.value:.1%}" + (f" ({sign})" if sign else "") + found.mark
