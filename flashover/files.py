"""Finding files, and writing them so that a crash or a full disk leaves the earlier contents whole."""

import io
import os
import uuid
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from flashover.errors import require

_NOTES = {".txt", ".md", ".csv", ".tsv", ".json", ".jsonl", ".xml", ".yaml", ".yml", ".html", ".pdf", ".py", ".ipynb"}


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a sibling of `path` to write, which takes its place once complete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.part")
    try:
        yield draft
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, f"Could not write {path}: {error.strerror or error}") from error
    finally:
        draft.unlink(missing_ok=True)


def save_tensors(content: object, path: Path) -> None:
    import torch  # `flashover report --help` and the like do without it

    # In memory first: on a full disk torch.save hides the cause behind an error of its own.
    torch.save(content, buffer := io.BytesIO())
    with replacing(path) as draft:
        draft.write_bytes(buffer.getvalue())  # Python 3.12.1 can crash collecting a getbuffer() view


def local_path(location: str | Path) -> Path:
    """Refuses a URL, which `Path` would take for a local folder with an odd name."""
    require("://" not in str(location), f"{location} is a URL. Give a local path, and copy the results afterwards.")
    return Path(location).expanduser()


def new_folder(wanted: Path) -> Path:
    """Makes `wanted` or, if it is taken, `wanted-2`, `wanted-3`..."""
    number, folder = 1, wanted
    while True:
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            number += 1
            folder = wanted.with_name(f"{wanted.name}-{number}")
        else:
            return folder


def _visible(name: str) -> bool:
    """False for what operating systems and notebooks leave behind."""
    return not name.startswith((".", "__MACOSX", "@eaDir")) and name.lower() not in ("thumbs.db", "desktop.ini")


def subfolders(folder: Path) -> list[Path]:
    require(folder.is_dir(), f"There is no folder at {folder}.")
    with os.scandir(folder) as entries:
        return sorted(Path(entry) for entry in entries if _visible(entry.name) and entry.is_dir())


def walked(root: Path) -> Iterator[Path]:
    """The visible files under `root`. Links are followed, but never upward, nor to a folder that has been seen."""
    require(root.is_dir(), f"There is no folder at {root}.")
    top, seen, waiting = root.resolve(), set[Path](), deque([root])
    while waiting:
        folder = waiting.popleft()
        real = folder.resolve()
        above = folder != root and any(inner.is_relative_to(real) for inner in (top, folder.parent.resolve()))
        if real in seen or above:
            continue
        seen.add(real)
        with os.scandir(folder) as entries:
            listed = sorted((entry for entry in entries if _visible(entry.name)), key=lambda entry: entry.name)
        for entry in listed:
            if not os.path.isdir(entry):
                yield Path(entry)
            elif entry.is_symlink():
                waiting.append(Path(entry))  # last, so that a folder is known by its own name
            else:
                waiting.appendleft(Path(entry))


def files_under(root: Path, is_wanted: Callable[[Path], bool], what: str) -> list[Path]:
    """The wanted files, sorted. Any others that are not plainly notes or tables are counted in a warning."""
    paths, others = list[Path](), list[Path]()
    for path in sorted(path for path in walked(root) if path.suffix.lower() not in _NOTES):
        (paths if is_wanted(path) else others).append(path)
    passed_over = f"{len(others)} files in {root} are no {what}, such as {others[0].name}." if others else ""
    require(paths, f"There are no {what} in {root}. {passed_over}".strip())
    if others:
        warnings.warn(f"{passed_over} They are left out.", stacklevel=2)
    return paths
