"""CSV files in which text stays text when a spreadsheet opens them."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TextIO

from flashover.files import replacing

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> None:
    with replacing(path) as draft, draft.open("w", newline="", encoding="utf-8") as file:
        write_rows(file, columns, rows)


def write_rows(
    file: TextIO, columns: Sequence[str], rows: Iterable[Mapping[str, object]], ending: str = "\r\n"
) -> None:
    writer = csv.writer(file, lineterminator=ending)
    writer.writerow(map(_guarded, columns))
    writer.writerows([_guarded(row.get(column)) for column in columns] for row in rows)


def read_csv(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        return [{k: (v or "").removeprefix("'") for k, v in row.items() if k} for row in csv.DictReader(file)]


def _guarded(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell
