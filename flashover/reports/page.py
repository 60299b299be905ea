"""The report: one self-contained HTML page, and the same summary as JSON."""

import base64
import io
import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from flashover.errors import require
from flashover.metrics import Proportion
from flashover.reports import plots
from flashover.reports.analysis import Budget, Evaluation, as_json, comparisons, evaluations
from flashover.reports.extraction import extraction_curves, extraction_rows, find_extractions
from flashover.reports.records import AttackRecords
from flashover.reports.speech import speech_scalars
from flashover.reports.summary import share, summarise
from flashover.reports.tables import tables

FORMAT = 1
_SOUNDS_SHOWN = 4


def budget_name(budget: Budget) -> str:
    return f"{plots.NORM_NAMES[budget[0]]} {budget[1]:.4g}"


@dataclass
class Report:
    """Made from records alone. With `eps`, worst cases are taken at that budget in place of the attacks' own."""

    runs: Sequence[Path]
    eps: float | None = None

    def __post_init__(self) -> None:
        for run in self.runs:
            require(run.is_dir(), f"There is no folder at {run}.")
        self.evaluations = evaluations(self.runs)
        self.extractions = [record for run in self.runs for record in find_extractions(run)]
        require(self.evaluations or self.extractions, f"There are no records under {', '.join(map(str, self.runs))}.")
        self.comparisons = list(comparisons(self.evaluations, self.eps))

    def worst_cases(self, found: Evaluation) -> list[tuple[Budget, Proportion]]:
        return [(budget, share(found.worst_case(budget).values())) for budget in found.budgets(self.eps)]

    def summary(self) -> dict[str, Any]:
        models = [
            {
                "title": found.title,
                "worst_cases": [
                    {"norm": b[0], "eps": b[1], "robust_accuracy": as_json(s)} for b, s in self.worst_cases(found)
                ],
                "attacks": [_attack_summary(attack) for attack in found.attacks],
            }
            for found in self.evaluations
        ]
        return {
            "format": FORMAT,
            "models": models,
            "comparisons": [{**asdict(c), "difference": c.difference, "p_value": c.p_value} for c in self.comparisons],
            "extractions": [
                {**asdict(r), "shares": {k: as_json(s) for k, s in r.shares.items()}} for r in self.extractions
            ],
        }

    def html(self) -> str:
        paired = [
            [
                c.first,
                c.second,
                budget_name(c.budget),
                c.samples,
                c.only_first,
                c.only_second,
                f"{100 * c.difference:+.1f}",
                f"{c.p_value:.2g}",
            ]
            for c in self.comparisons
        ]
        header: list[object] = [
            "A",
            "B",
            "budget",
            "samples",
            "only A holds",
            "only B holds",
            "A − B, points",
            "p (McNemar)",
        ]
        records = self.extractions
        template = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
        return jinja2.Template(template, autoescape=True).render(
            sections=[self._section(found) for found in self.evaluations],
            comparisons=paired and [header, *paired],
            extraction=records and {"rows": extraction_rows(records), "curves": _drawn(extraction_curves(records))},
        )

    def _section(self, found: Evaluation) -> dict[str, Any]:
        norms = dict.fromkeys(attack.norm for attack in found.on_classes)
        curves = ({_unique_name(a, found): a for a in found.on_classes if a.norm == norm} for norm in norms)
        return {
            "title": found.title,
            "worst_cases": [(budget_name(budget), held) for budget, held in self.worst_cases(found)],
            "tables": tables(found.attacks),
            "notes": [f"{attack.name}: {note}" for attack in found.attacks for note in attack.notes],
            "curves": [_drawn(plots.accuracy_curves(group)) for group in curves],
            "by_class": found.by_class(),
            "attacks": [_gallery(attack) for attack in found.attacks],
        }


def _unique_name(attack: AttackRecords, found: Evaluation) -> str:
    namesakes = [id(other) for other in found.attacks if other.name == attack.name]
    return attack.name if len(namesakes) == 1 else f"{attack.name} #{namesakes.index(id(attack)) + 1}"


def _attack_summary(attack: AttackRecords) -> dict[str, Any]:
    figures = speech_scalars(attack) if attack.kind == "speech" else vars(summarise(attack))
    plain = {
        k: as_json(v) if isinstance(v, Proportion) else v if math.isfinite(v) else None for k, v in figures.items()
    }
    return {
        "name": attack.name,
        "norm": attack.norm,
        "eps": attack.eps,
        **plain,
        "notes": attack.notes,
        "settings": attack.settings,
    }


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
