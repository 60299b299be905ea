"""The report: one self-contained HTML page, and the same summary as JSON."""

import base64
import io
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from flashover.errors import require
from flashover.evaluation.extraction import find_extractions
from flashover.evaluation.grouping import Evaluation, evaluations
from flashover.evaluation.records import AttackRecords
from flashover.evaluation.summary import summarise
from flashover.evaluation.worst_case import comparisons, eps_by_norm, unsearched, worst_cases
from flashover.metrics import Proportion
from flashover.reports import plots, tables
from flashover.reports.extraction import extraction_curves, extraction_rows

FORMAT = 2
_SOUNDS_SHOWN = 4


class Report:
    """Made from records alone.

    Args:
        runs: The folders to search for records.
        eps: Worst cases are taken at this budget, or at one for each norm, in place of the attacks' own.
    """

    def __init__(self, runs: Sequence[Path], eps: float | Mapping[str, float] | None = None) -> None:
        for run in runs:
            require(run.is_dir(), f"There is no folder at {run}.")
        self.evaluations = evaluations(runs)
        self.extractions = [record for run in runs for record in find_extractions(run)]
        require(self.evaluations or self.extractions, f"There are no records under {', '.join(map(str, runs))}.")
        budgets = None if eps is None else eps_by_norm(self.evaluations, eps)
        self.worst_cases = {found.title: worst_cases(found, budgets) for found in self.evaluations}
        self.unsearched = {
            found.title: unsearched(self.worst_cases[found.title], budgets) for found in self.evaluations
        }
        self.comparisons = list(comparisons(self.evaluations, budgets))

    def summary(self) -> dict[str, Any]:
        models = [
            {
                "title": found.title,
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

    def html(self) -> str:
        records = self.extractions
        template = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
        return jinja2.Template(template, autoescape=True).render(
            sections=[self._section(found) for found in self.evaluations],
            comparisons=self.comparisons and tables.comparison_rows(self.comparisons),
            extraction=records and {"rows": extraction_rows(records), "curves": _drawn(extraction_curves(records))},
        )

    def _section(self, found: Evaluation) -> dict[str, Any]:
        curves: dict[tuple[str, str], dict[str, AttackRecords]] = {}
        for attack in filter(plots.has_curve, found.attacks):
            curves.setdefault((attack.evidence.norm, attack.goal), {})[_unique_name(attack, found)] = attack
        return {
            "title": found.title,
            "worst_cases": self.worst_cases[found.title],
            "unsearched": self.unsearched[found.title],
            "table": tables.summary_rows(found.attacks),
            "notes": tables.remarks(found.attacks),
            "curves": [_drawn(plots.accuracy_curves(group)) for group in curves.values()],
            "by_class": tables.class_rows(found.attacks),
            "attacks": [_gallery(attack) for attack in found.attacks],
        }


def _unique_name(attack: AttackRecords, found: Evaluation) -> str:
    namesakes = [id(other) for other in found.attacks if other.name == attack.name]
    return attack.name if len(namesakes) == 1 else f"{attack.name} #{namesakes.index(id(attack)) + 1}"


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


def _gallery(attack: AttackRecords) -> dict[str, Any]:
    assert attack.folder is not None
    folder = attack.folder.resolve()

    def own(name: str) -> bool:
        """Records may come from someone else, and must not pull other files into the page."""
        return (folder / name).is_file() and (folder / name).resolve().is_relative_to(folder)

    heard = [r for r in attack.records if str(r.extra.get("file")).endswith(".wav") and own(r.extra["file"])]
    return {
        "name": attack.name,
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


def _drawn(figure: Figure) -> str:
    plots.rendered(figure).save(buffer := io.BytesIO(), "PNG")
    return _embedded(buffer.getvalue(), "image/png")


def _embedded(content: bytes, kind: str) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
