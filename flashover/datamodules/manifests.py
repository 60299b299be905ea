"""Finding clips, and their transcripts, in the layouts that speech data sets come in."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from flashover.errors import InputError, require
from flashover.files import files_under, walked

_READABLE = {".wav", ".wave", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".aifc", ".au", ".caf", ".sph"}
# Listed all the same, so that each is named and counted as left out.
UNREADABLE = {".m4a", ".m4b", ".mp4", ".aac", ".wma", ".webm", ".amr", ".3gp", ".mka", ".ac3", ".ape", ".wv"}
_TABLES = (".csv", ".tsv")
_PATH_COLUMNS = ("path", "file", "filename", "file_name", "audio", "audio_filepath", "wav", "wav_filename")
_TEXT_COLUMNS = ("transcript", "transcription", "sentence", "text")
# Common Voice leaves quotation marks unescaped, so one must never run on into the next row, which has a tab.
_TSV_CELL = re.compile(r'(?:"((?:[^"\t]|"")*+|(?:[^"\n]|"")*+)"|([^\t\n]*))(\t|\n|\Z)')


@dataclass(frozen=True)
class Listed:
    path: Path
    transcript: str | None = None
    target: str | None = None


def list_clips(root: Path, target_column: str | None) -> list[Listed]:
    """From a manifest; or from a folder, whose own manifests and transcript files are looked up."""
    if _is_audio(root) and root.is_file():
        return [Listed(root)]
    if root.is_file():
        listed = list(_manifest(root, target_column, strict=True))
        require(listed, f"{root} lists no clips.")
        return listed
    paths = files_under(root, _is_audio, "clips")
    tables = sorted(path for path in root.iterdir() if path.suffix.lower() in _TABLES and not path.name.startswith("."))
    known: dict[Path, Listed] = {}
    for entry in (entry for table in tables for entry in _manifest(table, target_column, strict=False)):
        before = known.get(entry.path, entry)
        known[entry.path] = Listed(entry.path, entry.transcript or before.transcript, entry.target or before.target)
    require(
        target_column is None or any(e.target for e in known.values()),
        f"No manifest in {root} has a {target_column} column.",
    )
    transcripts = (path for path in walked(root) if path.name.endswith(".trans.txt"))
    librispeech = [line.partition(" ") for path in transcripts for line in _text(path).splitlines()]
    by_stem = {stem: text for stem, _, text in librispeech}
    return [known.get(path) or Listed(path, by_stem.get(path.stem) or _beside(path)) for path in paths]


def _is_audio(path: Path) -> bool:
    return path.suffix.lower() in _READABLE | UNREADABLE


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8. Save it again as UTF-8 (in Excel, 'CSV UTF-8').") from error


def _beside(path: Path) -> str | None:
    return _text(path.with_suffix(".txt")) if path.with_suffix(".txt").is_file() else None


def _rows(content: str, delimiter: str, path: Path) -> Iterator[list[str]]:
    if delimiter != "\t":
        try:
            yield from csv.reader(io.StringIO(content), delimiter=delimiter, skipinitialspace=True)
        except csv.Error as error:
            raise InputError(f"{path} cannot be read as a table: {error}") from error
        return
    row = []
    for cell in _TSV_CELL.finditer(content):
        row.append(cell[2] if cell[1] is None else cell[1].replace('""', '"'))
        if cell[3] != "\t":
            yield row
            row = []


def _manifest(path: Path, target_column: str | None, *, strict: bool) -> Iterator[Listed]:
    """The header is the first row that names a column of paths, under whichever delimiter makes it one."""
    content = _text(path)
    for delimiter in "\t,;":
        rows = _rows(content, delimiter, path)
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
