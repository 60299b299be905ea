"""Finding clips, and their transcripts, in the layouts that speech data sets come in."""

import csv
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from flashover.errors import InputError, require
from flashover.files import files_under

AUDIO = frozenset({".wav", ".flac", ".mp3", ".ogg", ".opus"})
_TABLES = (".csv", ".tsv")
_PATH_COLUMNS = ("path", "file", "filename", "file_name", "audio", "audio_filepath", "wav", "wav_filename")
_TEXT_COLUMNS = ("transcript", "transcription", "sentence", "text")


@dataclass(frozen=True)
class Listed:
    path: Path
    transcript: str | None = None
    target: str | None = None


def list_clips(root: Path, target_column: str | None) -> list[Listed]:
    """From a manifest; or from a folder, whose own manifests and transcript files are looked up."""
    if root.suffix.lower() in AUDIO and root.is_file():
        return [Listed(root)]
    if root.is_file():
        listed = list(_manifest(root, target_column, strict=True))
        require(listed, f"{root} lists no clips.")
        return listed
    paths = files_under(root, AUDIO, "clips")
    tables = sorted(path for path in root.iterdir() if path.suffix.lower() in _TABLES and not path.name.startswith("."))
    known = {entry.path: entry for table in tables for entry in _manifest(table, target_column, strict=False)}
    require(
        target_column is None or any(e.target for e in known.values()),
        f"No manifest in {root} has a {target_column} column.",
    )
    librispeech = [line.partition(" ") for path in root.rglob("*.trans.txt") for line in _text(path).splitlines()]
    by_stem = {stem: text for stem, _, text in librispeech}
    return [known.get(path) or Listed(path, by_stem.get(path.stem) or _beside(path)) for path in paths]


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8. Save it again as UTF-8 (in Excel, 'CSV UTF-8').") from error


def _beside(path: Path) -> str | None:
    return _text(path.with_suffix(".txt")) if path.with_suffix(".txt").is_file() else None


def _rows(lines: list[str], delimiter: str) -> Iterator[list[str]]:
    if delimiter != "\t":
        yield from csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        return
    # Common Voice leaves quotation marks unescaped, so one must never run on into the next cell or line.
    for line in lines:
        cells = line.rstrip("\r\n").split("\t")
        yield [
            cell[1:-1].replace('""', '"') if len(cell) > 1 and cell[0] == cell[-1] == '"' else cell for cell in cells
        ]


def _manifest(path: Path, target_column: str | None, *, strict: bool) -> Iterator[Listed]:
    """The header is the first row that names a column of paths, under whichever delimiter makes it one."""
    lines = _text(path).splitlines(keepends=True)
    for delimiter in "\t,;":
        rows = _rows(lines, delimiter)
        headers = ([cell.strip().lower() for cell in row] for row in rows)
        header = next((row for row in headers if set(row) & set(_PATH_COLUMNS)), None)
        if header is not None:
            break
    if header is None:
        require(not strict, f"{path} has no column of paths; name one {' or '.join(_PATH_COLUMNS[:3])}.")
        return
    wanted = (target_column or "").lower()
    require(not strict or not wanted or wanted in header, f"{path} has no {target_column} column.")
    for row in rows:
        cells = {name: cell.strip() for name, cell in zip(header, row, strict=False) if name}
        name, text = (
            next((cells[c] for c in columns if cells.get(c)), None) for columns in (_PATH_COLUMNS, _TEXT_COLUMNS)
        )
        require(
            not any(map(str.strip, row[len(header) :])), f"In {path}, the row of {name} has more cells than the header."
        )
        if name is not None and name.lower() not in _PATH_COLUMNS:
            name = name.replace("\\", "/")
            in_clips = path.parent / "clips" / name  # Common Voice's layout
            yield Listed(in_clips if in_clips.is_file() else path.parent / name, text, cells.get(wanted) or None)
