"""What a check finds, and how it is shown."""

import traceback
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple


class Finding(NamedTuple):
    name: str
    status: Literal["ok", "unused", "slow", "MISMATCH", "ERROR"]
    """An acceleration that is `unused` or `slow` costs time, and never an answer."""

    detail: str

    @classmethod
    def of(cls, name: str, agrees: object, detail: str) -> "Finding":
        return cls(name, "ok" if agrees else "MISMATCH", detail)

    @property
    def is_fault(self) -> bool:
        return self.status in ("MISMATCH", "ERROR")

    def __str__(self) -> str:
        return f"  {self.status:<9}{self.name:<28}{self.detail}"


def attempted(name: str, check: Callable[[], Iterable[Finding]]) -> Iterator[Finding]:
    """A check's findings. If it raises, that is one more, and the other checks still run."""
    try:
        yield from check()
    except Exception as error:
        # File names alone, since a path would put the user's name in a bug report.
        frames = traceback.extract_tb(error.__traceback__)[-3:]
        where = " > ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames)
        yield Finding(name, "ERROR", f"{type(error).__name__}: {' '.join(str(error).split())[:400]} ({where})")
