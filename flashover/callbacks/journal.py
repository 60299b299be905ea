"""The work of an unfinished evaluation, kept on disk so that the same command takes it up again."""

import json
import shutil
import uuid
from contextlib import suppress
from dataclasses import dataclass, field, fields
from operator import attrgetter
from pathlib import Path

from torch import Tensor

from flashover.files import save_tensors
from flashover.networks.checkpoints import read_tensors
from flashover.reports.records import Record

_SUFFIX = ".v2.pt"
_fields = attrgetter(*(column.name for column in fields(Record)))


@dataclass
class Outcome:
    """What came of one sample: its records, the notes, and perhaps its clean and adversarial input for show."""

    place: int
    records: list[Record]
    notes: tuple[str, ...] = ()
    example: list[Tensor] = field(default_factory=list)


class Journal:
    """A folder of whole files, each holding the outcomes of one group of samples, and the files exported for them.

    The folder's name ties it to the release, the weights and the settings, and each outcome's key to the sample.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.exports = folder / "exports"
        self.earlier: dict[str, Outcome] = {}
        for path in folder.glob(f"*{_SUFFIX}"):
            stored = read_tensors(path)
            for key, place, notes, rows in json.loads(stored["outcomes"]):
                records = [Record(*row) for row in rows]
                self.earlier[key] = Outcome(place, records, tuple(notes), stored["examples"].get(key, []))

    def add(self, outcomes: dict[str, Outcome]) -> None:
        # One text, since torch.save spends microseconds on every object.
        plain = [(key, o.place, o.notes, [_fields(record) for record in o.records]) for key, o in outcomes.items()]
        examples = {key: outcome.example for key, outcome in outcomes.items() if outcome.example}
        save_tensors(
            {"outcomes": json.dumps(plain), "examples": examples}, self.folder / f"{uuid.uuid4().hex}{_SUFFIX}"
        )

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        with suppress(OSError):  # another evaluation is unfinished
            self.folder.parent.rmdir()
