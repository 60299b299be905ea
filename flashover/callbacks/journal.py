"""The work of an unfinished evaluation, kept on disk so that the same command takes it up again."""

import shutil
import uuid
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from torch import Tensor

from flashover.files import save_tensors
from flashover.networks.checkpoints import read_tensors
from flashover.reports.records import FORMAT, Record


@dataclass
class Outcome:
    """What came of one sample: its records, the notes, and perhaps its clean and adversarial input for show."""

    place: int
    records: list[Record]
    notes: tuple[str, ...] = ()
    example: list[Tensor] = field(default_factory=list)


class Journal:
    """A folder of whole files, each holding the outcomes of one group of samples, and the files exported for them.

    The folder's name ties it to the weights and the settings, and each outcome's key to the sample.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.exports = folder / "exports"
        self.earlier: dict[str, Outcome] = {}
        for path in folder.glob(f"*.v{FORMAT}.pt"):
            for key, stored in read_tensors(path).items():
                self.earlier[key] = Outcome(**{**stored, "records": [Record(**row) for row in stored["records"]]})

    def add(self, outcomes: dict[str, Outcome]) -> None:
        plain = {key: {**vars(o), "records": [asdict(r) for r in o.records]} for key, o in outcomes.items()}
        save_tensors(plain, self.folder / f"{uuid.uuid4().hex}.v{FORMAT}.pt")

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        with suppress(OSError):  # another evaluation is unfinished
            self.folder.parent.rmdir()
