"""Reading a table of numbers from a CSV file as a spreadsheet saves it."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from flashover.errors import InputError, require

Row = tuple[int, list[str]]
"""The number of its line, and its cells."""

_DELIMITERS, _ROWS_TO_TELL_BY = ",;\t|", 200
_DECORATION = re.compile(r"[\s$€£¥'’]")
_SPELLINGS = {
    decimal: re.compile(
        rf"[+-]?(([1-9]\d{{0,2}}([{group}]\d{{2,3}})*[{group}]\d{{3}}|\d+)([{decimal}]\d*)?|[{decimal}]\d+)(e[+-]?\d+)?%?"
    )
    for decimal, group in (".,", ",.")
}
_TRUTHS = {"true": "1", "false": "0"}


def read_table(path: Path) -> tuple[list[str], list[Row], str]:
    """The header, the rows below it, and the delimiter. Titles, empty rows and repeated headers are left out."""
    require(path.is_file(), f"There is no file at {path}.")
    try:
        text = path.read_text(encoding="utf-8-sig")
        delimiter = max(_DELIMITERS, key=lambda each: _usual_width(_rows(text[:200_000], each)[:_ROWS_TO_TELL_BY]))
        rows = _rows(text, delimiter)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8. Save it again as UTF-8 (in Excel, 'CSV UTF-8').") from error
    except csv.Error as error:
        raise InputError(f"{path} cannot be read as a table: {error}") from error
    width = _usual_width(rows[:_ROWS_TO_TELL_BY])[1]
    # A title has fewer cells than the table. The column of row numbers that pandas writes has no name.
    first = next((n for n, (_, cells) in enumerate(rows) if _filled(cells) >= max(2, width - (not cells[0]))), None)
    if first is None:
        raise InputError(f"{path} holds no table with a header and two columns or more.")
    (line, header), body = rows[first], rows[first + 1 :]
    require(
        not all(map(is_number, filter(None, header))), f"{path} needs a header, and line {line} holds only numbers."
    )
    return header, [row for row in body if row[1] != header], delimiter


def _rows(text: str, delimiter: str) -> list[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    return [(line, cells) for line, cells in rows if any(cells)]


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _usual_width(rows: list[Row]) -> tuple[int, int]:
    """How many rows have the commonest number of filled cells above one, and that number."""
    widths = Counter(_filled(cells) for _, cells in rows)
    return max(((count, width) for width, count in widths.items() if width > 1), default=(0, 0))


def _bare(cell: str) -> str:
    cell = _DECORATION.sub("", cell.lower()).replace("−", "-")
    return _TRUTHS.get(cell, f"-{cell[1:-1]}" if cell.startswith("(") and cell.endswith(")") else cell)


def is_number(cell: str) -> bool:
    return any(spelling.fullmatch(_bare(cell)) for spelling in _SPELLINGS.values())


def decimal_mark(cells: Iterable[str], delimiter: str, path: Path) -> str:
    """The mark that the first number which can be read in only one way has."""
    doubtful = None
    for cell in cells:
        fitting = [mark for mark, spelling in _SPELLINGS.items() if spelling.fullmatch(_bare(cell))]
        if len(fitting) == 1:
            return fitting[0]
        if fitting and ("," in cell or ("." in cell and delimiter == ";")):
            doubtful = cell
    require(not doubtful, f"In {path}, {doubtful} could have decimals or thousands. Give `decimal` as '.' or ','.")
    return "."


def number(cell: str, decimal: str) -> float | None:
    if not _SPELLINGS[decimal].fullmatch(bare := _bare(cell)):
        return None
    plain = bare.replace("," if decimal == "." else ".", "").replace(",", ".")
    return float(plain[:-1]) / 100 if plain.endswith("%") else float(plain)
