"""The report: one self-contained HTML page, and the same summary as JSON."""

import base64
import io
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from flashover.errors import require
from flashover.evaluation.extraction import ExtractionRecord, find_extractions
from flashover.evaluation.grouping import Evaluation, evaluations
from flashover.evaluation.records import AttackRecords
from flashover.evaluation.summary import summarise
from flashover.evaluation.worst_case import comparisons, curves, eps_by_norm, unsearched, worst_cases
from flashover.files import replacing
from flashover.metrics import Proportion
from flashover.reports import tables
from flashover.reports.curves import Chart, Series, attack_series, chart, has_curve
from flashover.reports.methods import methods
from flashover.reports.models_table import ModelsTable
from flashover.reports.svg import svg
from flashover.reports.verdict import Finding, verdict

FORMAT = 2
_SOUNDS_SHOWN = 4


class Report:
    """Made from records alone.

    Args:
        runs: The folders to search for records.
        eps: Worst cases are taken at this budget, or at one for each norm, in place of the attacks' own.
        names: What to call the model of each run, in place of what its records do.
        data_name: What to call the data.
    """

    def __init__(
        self,
        runs: Sequence[Path],
        eps: float | Mapping[str, float] | None = None,
        names: Sequence[str] = (),
        data_name: str | None = None,
    ) -> None:
        require(len(names) in (0, len(runs)), f"Give one name for each of the {len(runs)} folders, in their order.")
        for run in runs:
            require(run.is_dir(), f"There is no folder at {run}.")
        self.evaluations = evaluations(runs, names, data_name)
        self.extractions = [record for run in runs for record in find_extractions(run)]
        require(self.evaluations or self.extractions, f"There are no records under {', '.join(map(str, runs))}.")
        budgets = None if eps is None else eps_by_norm(self.evaluations, eps)
        self.worst_cases = {found.title: worst_cases(found, budgets) for found in self.evaluations}
        self.unsearched = {
            found.title: unsearched(self.worst_cases[found.title], budgets) for found in self.evaluations
        }
        self.comparisons = list(comparisons(self.evaluations, budgets))
        self.table = ModelsTable(self.evaluations, self.worst_cases)

    def summary(self) -> dict[str, Any]:
        models = [
            {
                "title": found.title,
                "model": found.model,
                "data": found.data,
                "methods": methods(found),
                "worst_cases": [
                    {**case.budget._asdict(), "robust_accuracy": _plain(case.robust_accuracy)}
                    for case in self.worst_cases[found.title]
                ],
                "attacks": [_attack_summary(attack) for attack in found.attacks],
            }
            for found in self.evaluations
        ]
        return {
            "format": FORMAT,
            "models": models,
            "comparisons": [{**vars(c), "difference": c.difference, "p_value": c.p_value} for c in self.comparisons],
            "extractions": [{**vars(r), "shares": _plain(r.shares)} for r in self.extractions],
        }

    def text(self) -> str:
        """Each model's verdict."""
        verdicts = ([found.title, *map(str, self._verdict(found))] for found in self.evaluations)
        return "\n\n".join("\n  ".join(lines) for lines in verdicts)

    def charts(self) -> dict[str, Chart]:
        """For each norm and goal, every model's curve and worst cases in one plot."""
        plotted: dict[tuple[str, str], list[Series]] = {}
        for found in self.evaluations:
            own, cases = {(curve.norm, curve.goal): curve for curve in curves(found)}, self.worst_cases[found.title]
            for key in dict.fromkeys([*own, *((case.budget.norm, case.budget.goal) for case in cases)]):
                here = [case for case in cases if (case.budget.norm, case.budget.goal) == key]
                reliable = all(case.reliable for case in here) and (key not in own or own[key].reliable)
                label = (found.title if self.table.text_columns > 1 else found.model) + " UNRELIABLE" * (not reliable)
                if key in own and any(len(case.standing) != len(own[key].distances) for case in here):
                    label += f" (line: n={len(own[key].distances)})"
                points = [(case.budget.eps, case.robust_accuracy.value) for case in here]
                plotted.setdefault(key, []).append(Series(label, own[key].distances if key in own else (), points))
        attacks = [attack for found in self.evaluations for attack in found.attacks]
        return {
            re.sub(r"\W+", "_", f"{norm} {goal}").strip("_"): chart(series, norm, attacks)
            for (norm, goal), series in plotted.items()
        }

    def html(self) -> str:
        several = len(self.evaluations) > 1
        drawn = list(map(_drawn, self.charts().values())) if several else []
        return _template().render(
            title=self._title(),
            models=several and {"rows": self.table.rows(), "text_columns": self.table.text_columns, "curves": drawn},
            sections=[self._section(found) for found in self.evaluations],
            comparisons=self.comparisons and tables.comparison_rows(self.comparisons),
            extraction=self.extractions and _extraction_section(self.extractions),
        )

    def notebook(self) -> str:
        """The heart of the page, with no style of its own."""
        macros: Any = _template().module
        return "".join(str(macros.notebook(self._section(found))) for found in self.evaluations)

    def write(self, page: Path) -> None:
        """The page, and the summary beside it."""
        require(page.suffix == ".html", f"The page's name must end in .html, and {page} does not.")
        summary = json.dumps(self.summary(), indent=1, allow_nan=False)
        for path, text in ((page, self.html()), (page.with_suffix(".json"), summary)):
            with replacing(path) as draft:
                draft.write_text(text, encoding="utf-8")

    def _title(self) -> str:
        if len(self.evaluations) < 2:
            return self.evaluations[0].title if self.evaluations else "Model extraction"
        models, (data, *others) = (
            list(dict.fromkeys(f.model for f in self.evaluations)),
            {f.data for f in self.evaluations},
        )
        return (" and ".join(models) if len(models) < 3 else f"{len(models)} models") + f" on {data}" * bool(
            data and not others
        )

    def _verdict(self, found: Evaluation) -> list[Finding]:
        return verdict(found, self.worst_cases[found.title], self.unsearched[found.title])

    def _section(self, found: Evaluation) -> dict[str, Any]:
        named = list(zip(found.attacks, tables.headings(found.attacks), strict=True))
        plotted: dict[tuple[str, str], list[Series]] = {}
        for attack, name in named:
            if has_curve(attack):
                plotted.setdefault((attack.evidence.norm, attack.goal), []).append(attack_series(name, attack))
        return {
            "title": found.title,
            "verdict": self._verdict(found),
            "table": tables.summary_rows(found.attacks),
            "notes": tables.remarks(found.attacks),
            "curves": [_drawn(chart(own, norm, found.attacks)) for (norm, _), own in plotted.items()],
            "by_class": found.labelled and tables.class_rows(found.attacks),
            "methods": methods(found),
            "attacks": [_gallery(attack, name) for attack, name in named],
        }


@cache
def _template() -> jinja2.Template:
    return jinja2.Template(files(__package__).joinpath("page.html").read_text(encoding="utf-8"), autoescape=True)


def _attack_summary(attack: AttackRecords) -> dict[str, Any]:
    figures = dict(vars(summarise(attack)))
    about = {"name": attack.name, **asdict(attack.evidence), "threshold": attack.threshold, "goal": attack.goal}
    return about | _plain(figures.pop("extra") | figures) | {"notes": attack.notes, "settings": attack.settings}


def _plain(figure: Any) -> Any:
    """As JSON can hold it, with no NaN or infinity."""
    if isinstance(figure, dict):
        return {name: _plain(value) for name, value in figure.items()}
    if isinstance(figure, Proportion):
        counts = {"count": figure.count, "samples": figure.total, "reliable": figure.reliable}
        return {"value": _plain(figure.value), "interval": figure.interval, **counts}
    return figure if math.isfinite(figure) else None


def _gallery(attack: AttackRecords, name: str) -> dict[str, Any]:
    assert attack.folder is not None
    folder = attack.folder.resolve()

    def own(name: str) -> bool:
        """Records may come from someone else, and must not pull other files into the page."""
        return (folder / name).is_file() and (folder / name).resolve().is_relative_to(folder)

    heard = [r for r in attack.records if str(r.extra.get("file")).endswith(".wav") and own(r.extra["file"])]
    return {
        "name": name,
        "pictures": [
            _embedded((folder / n).read_bytes(), "image/png")
            for n in ("examples.png", "least_distortion.png")
            if own(n)
        ],
        "sounds": [
            (
                f"{r.extra['clip']}: “{r.clean_prediction}” becomes “{r.adversarial_prediction}”",
                _embedded((folder / r.extra["file"]).read_bytes(), "audio/wav"),
            )
            for r in heard[:_SOUNDS_SHOWN]
        ],
        "settings": json.dumps(attack.settings, indent=1, ensure_ascii=False),
    }


def _extraction_section(records: Sequence[ExtractionRecord]) -> dict[str, Any]:
    from flashover.reports import extraction, plots  # Matplotlib is slow to import, and only this needs it

    (figure := extraction.extraction_curves(records)).set_dpi(200)  # sharp in print
    plots.rendered(figure).save(buffer := io.BytesIO(), "PNG")
    return {"rows": extraction.extraction_rows(records), "curves": _embedded(buffer.getvalue(), "image/png")}


def _drawn(shown: Chart) -> str:
    return _embedded(svg(shown).encode(), "image/svg+xml")


def _embedded(content: bytes, kind: str) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
