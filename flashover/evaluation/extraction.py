"""The stored outcome of one extraction: `extraction.json`."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from flashover.errors import InputError, require
from flashover.files import replacing
from flashover.metrics import Proportion

FORMAT = 1


@dataclass(frozen=True)
class ExtractionRecord:
    queries: int
    answer: str
    measurement_queries: int
    shares: dict[str, Proportion]

    def write(self, folder: Path) -> None:
        shares = {name: {"count": share.count, "total": share.total} for name, share in self.shares.items()}
        with replacing(folder / "extraction.json") as draft:
            draft.write_text(json.dumps({"format": FORMAT, **vars(self), "shares": shares}, indent=1), encoding="utf-8")


def find_extractions(run: Path) -> Iterator[ExtractionRecord]:
    for path in sorted(run.rglob("extraction.json")):
        try:
            stored = json.loads(path.read_bytes())
            require(stored.pop("format") <= FORMAT, "it is from a later Flashover; upgrade to read it")
            yield ExtractionRecord(**{**stored, "shares": {k: Proportion(**v) for k, v in stored["shares"].items()}})
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{path} cannot be read: {error}.") from None
