"""The stored outcome of one attack on one data set: `samples.csv`, with `attack.json` beside it."""

import json
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from flashover.errors import InputError, require
from flashover.evaluation import format_1
from flashover.evaluation.spreadsheets import read_csv, write_csv
from flashover.files import replacing
from flashover.metrics.evidence import Evidence, breaking_distance

FORMAT = 2

Answer = int | float | str | list[float]
"""A label or a prediction: a class, a transcript, or a row of numbers. Only an attack's goal can compare two."""


@dataclass(frozen=True, slots=True)
class Record:
    """One sample, or one (sample, target) pair. `AttackResult` describes the fields."""

    index: int
    label: Answer
    clean_prediction: Answer
    adversarial_prediction: Answer
    success: bool
    distance: float
    queries: int
    clean_correct: bool
    broken: bool
    target: Answer | None = None
    input_digest: str = ""
    extra: dict[str, Any] = field(default_factory=dict)

    def holds(self, column: str) -> bool:
        """Whether an extra column is true. Those that were read from a file are text."""
        return str(self.extra.get(column)).lower() == "true"


_COLUMNS = [column.name for column in fields(Record) if column.name != "extra"]
_ANSWERS = ("label", "clean_prediction", "adversarial_prediction", "target")


@dataclass
class AttackRecords:
    """An attack's records, with what is needed to read and to repeat them.

    Attributes:
        name: What the attack was called in the run.
        stage: "val" or "test".
        evidence: What it searched.
        threshold: The budget at which its figures are given, in place of its own.
        goal: What counted as fooled, if it was not a wrong class.
        settings: The attack, the model, the data and the versions.
        class_names: A name for each class, where the data has them.
        notes: The faults that were found, with their remedies, and the samples that were left out.
    """

    name: str
    stage: str
    evidence: Evidence
    threshold: float | None = None
    goal: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    class_names: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    records: list[Record] = field(default_factory=list)
    folder: Path | None = None

    @property
    def budget(self) -> float | None:
        return self.evidence.eps if self.threshold is None else self.threshold

    @property
    def minimising(self) -> bool:
        """Whether it looked for each sample's smallest perturbation."""
        return self.evidence.eps is None and self.evidence.minimal

    @property
    def remarks(self) -> list[str]:
        return list(dict.fromkeys([*self.evidence.doubts, *self.notes]))

    def breaking_distances(self) -> dict[int, float]:
        """For each sample's index, the least distance at which some record shows the model wrong."""
        least: dict[int, float] = {}
        for r in self.records:
            # The search on the 8-bit grid may succeed where the first one failed.
            exported = float(r.extra["png_distance"]) if not r.success and r.holds("png_success") else math.inf
            own = breaking_distance(r.clean_correct, r.broken, r.distance)
            least[r.index] = min(least.get(r.index, math.inf), own, exported)
        return least

    def class_name(self, label: Answer) -> str:
        return self.class_names[label] if isinstance(label, int) and 0 <= label < len(self.class_names) else str(label)

    def write(self, folder: Path) -> None:
        self.folder = folder
        rows = [{name: getattr(record, name) for name in _COLUMNS} | record.extra for record in self.records]
        texts = [column for column in _ANSWERS if any(isinstance(row[column], str) for row in rows)]
        for row in rows:
            row |= {c: json.dumps(row[c]) for c in _ANSWERS if c not in texts and not isinstance(row[c], int | None)}
        about = {"format": FORMAT, **asdict(self.evidence), "reliable": not self.evidence.doubts, "text_columns": texts}
        about |= {name: value for name, value in vars(self).items() if name not in ("evidence", "records", "folder")}
        # Within a fit the folder is used again, and a kill must not pair new settings with old samples.
        (folder / "attack.json").unlink(missing_ok=True)
        write_csv(folder / "samples.csv", list(dict.fromkeys([*_COLUMNS, *(c for row in rows for c in row)])), rows)
        with replacing(folder / "attack.json") as draft:
            draft.write_text(json.dumps(about, indent=1, default=str), encoding="utf-8")

    @classmethod
    def read(cls, folder: str | Path) -> "AttackRecords":
        folder = Path(folder)
        try:
            about, rows = json.loads((folder / "attack.json").read_bytes()), read_csv(folder / "samples.csv")
            version = about.pop("format")
            require(version <= FORMAT, f"{folder} has records of format {version}; upgrade Flashover to read them.")
            if version == 1:
                format_1.upgrade(about, rows)
            about["doubts"], texts, _ = tuple(about["doubts"]), about.pop("text_columns"), about.pop("reliable")
            evidence = Evidence(**{part.name: about.pop(part.name) for part in fields(Evidence)})
            return cls(**about, evidence=evidence, records=[_record(row, texts) for row in rows], folder=folder)
        except InputError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"The records in {folder} are damaged: {error!r}") from error


def _record(row: dict[str, str], texts: list[str]) -> Record:
    cells: dict[str, Any] = {c: row[c] if c in texts else json.loads(row[c] or "null") for c in _ANSWERS}
    cells |= {c: {"true": True, "false": False}[row[c].lower()] for c in ("success", "clean_correct", "broken")}
    cells |= {"index": int(row["index"]), "queries": int(row["queries"]), "distance": float(row["distance"])}
    if math.isnan(cells["distance"]):
        raise ValueError("a distance is NaN")
    return Record(**cells, input_digest=row["input_digest"], extra={c: row[c] for c in row if c not in _COLUMNS})


def find_records(run: Path) -> Iterator[AttackRecords]:
    """The records of every finished attack under a folder."""
    for path in sorted(run.rglob("samples.csv")):
        if path.with_name("attack.json").is_file():
            yield AttackRecords.read(path.parent)
