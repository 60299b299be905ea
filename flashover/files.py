"""Finding files, and writing them so that a crash or a full disk leaves the earlier contents whole."""

import io
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from flashover.errors import require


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


def _visible(path: Path, root: Path) -> bool:
    """False for what operating systems and notebooks leave behind."""
    return not any(part.startswith((".", "__MACOSX")) for part in path.relative_to(root).parts)


def files_under(root: Path, suffixes: frozenset[str], what: str) -> list[Path]:
    require(root.is_dir(), f"There is no folder at {root}.")
    walked = (Path(folder, name) for folder, _, names in os.walk(root, followlinks=True) for name in names)
    paths = sorted(path for path in walked if path.suffix.lower() in suffixes and _visible(path, root))
    require(paths, f"There are no {what} in {root}.")
    return paths
