"""The stored outcome of one attack on one data set: `samples.csv`, with `attack.json` beside it."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from flashover.errors import InputError, require
from flashover.files import replacing
from flashover.reports.spreadsheets import read_csv, write_csv

FORMAT = 1


@dataclass(frozen=True, slots=True)
class Record:
    """One sample, or one (sample, target) pair. Classes are indices; for speech they are transcripts."""

    index: int
    label: int | str
    clean_prediction: int | str
    adversarial_prediction: int | str
    success: bool
    distance: float
    queries: int
    target: int | str | None = None
    input_digest: str = ""
    extra: dict[str, Any] = field(default_factory=dict)

    def cells(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _COLUMNS} | self.extra


_COLUMNS = [column.name for column in fields(Record) if column.name != "extra"]


@dataclass
class AttackRecords:
    """An attack's records, with what is needed to read and to repeat them.

    Attributes:
        name: What the attack was called in the run.
        stage: "val" or "test".
        norm: What `distance` is measured in.
        eps: The attack's own budget, if it has one.
        threshold: The largest distance that counts against robust accuracy, if there is one.
        kind: "classes" or "speech".
        settings: The attack, the model, the data and the versions.
        class_names: A name for each class, where the data has them.
        notes: The faults that were found, with their remedies, and the samples that were left out.
    """

    name: str
    stage: str
    norm: str
    eps: float | None = None
    threshold: float | None = None
    kind: str = "classes"
    settings: dict[str, Any] = field(default_factory=dict)
    class_names: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    records: list[Record] = field(default_factory=list)
    folder: Path | None = None

    def class_name(self, label: int | str) -> str:
        return self.class_names[label] if isinstance(label, int) and label < len(self.class_names) else str(label)

    def write(self, folder: Path) -> None:
        self.folder = folder
        about = {name: value for name, value in vars(self).items() if name not in ("records", "folder")}
        with replacing(folder / "attack.json") as draft:
            draft.write_text(json.dumps({"format": FORMAT, **about}, indent=1, default=str), encoding="utf-8")
        extra = dict.fromkeys(column for record in self.records for column in record.extra)
        write_csv(folder / "samples.csv", [*_COLUMNS, *extra], (record.cells() for record in self.records))

    @classmethod
    def read(cls, folder: Path) -> "AttackRecords":
        try:
            about = json.loads((folder / "attack.json").read_bytes())
            version = about.pop("format")
            require(version <= FORMAT, f"{folder} has records of format {version}; upgrade Flashover to read them.")
            answer = int if about["kind"] == "classes" else str
            return cls(
                **about, records=[_record(row, answer) for row in read_csv(folder / "samples.csv")], folder=folder
            )
        except InputError:
            raise
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"The records in {folder} are damaged: {error!r}") from error


def _record(row: dict[str, str], answer: type[int] | type[str]) -> Record:
    return Record(
        index=int(row["index"]),
        label=answer(row["label"]),
        clean_prediction=answer(row["clean_prediction"]),
        adversarial_prediction=answer(row["adversarial_prediction"]),
        success={"true": True, "false": False}[row["success"].lower()],
        distance=float(row["distance"]),
        queries=int(row["queries"]),
        target=answer(row["target"]) if row["target"] else None,
        input_digest=row["input_digest"],
        extra={column: cell for column, cell in row.items() if column not in _COLUMNS},
    )


def find_records(run: Path) -> Iterator[AttackRecords]:
    """The records of every finished attack under a folder."""
    for path in sorted(run.rglob("samples.csv")):
        if path.with_name("attack.json").is_file():
            yield AttackRecords.read(path.parent)
