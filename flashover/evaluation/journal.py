"""The work of an unfinished evaluation, kept on disk so that the same command takes it up again."""

import json
import shutil
import uuid
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import fields
from operator import attrgetter
from pathlib import Path

from torch import Tensor

from flashover.errors import InputError
from flashover.evaluation import behaviour
from flashover.evaluation.attacker import Attacker, Outcome, Sample
from flashover.evaluation.grouping import same_responses
from flashover.evaluation.records import Record
from flashover.files import save_tensors
from flashover.networks.checkpoints import read_tensors

_GROUP, _PROBES = ".v4.pt", "probes.pt"
_fields = attrgetter(*(column.name for column in fields(Record)))


def sample_key(index: int, digest: str) -> str:
    return f"{index}:{digest}"


def copy_exports(outcome: Outcome, source: Path, destination: Path) -> None:
    for file in (record.extra["file"] for record in outcome.records if record.extra.get("file")):
        (destination / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / file, destination / file)


class Journal:
    """One process's folder, with a whole file for each group of samples, beside those of earlier processes.

    The name of `job` ties it to the release, the weights and the settings, and each outcome's key to the sample. Each
    folder also holds the model's responses to some probes, and is used only if the model still gives them. Under a
    limit on queries nothing is probed, and the model must instead repeat its answers on a few of the stored examples.
    """

    def __init__(self, job: Path, attacker: Attacker) -> None:
        self.attacker, self.folder = attacker, job / uuid.uuid4().hex[:16]
        self._earlier: dict[str, tuple[Path, Outcome]] = {}
        self._read: dict[Path, tuple[set[Path], set[str]]] = {}
        self._unread = list(job.glob("*"))

    def _responses(self, probes: list[Tensor]) -> list[list[float]]:
        return behaviour.responses(self.attacker, probes, self.attacker.all_outputs)

    def _take_up(self, folder: Path) -> None:
        paths, found = set(folder.glob(f"*{_GROUP}")), {}
        for stored in map(read_tensors, paths):
            for key, rows, notes, doubts in json.loads(stored["outcomes"]):
                records, example = [Record(*row) for row in rows], stored["examples"].get(key, [])
                adversarial = stored["adversarial"].get(key, [])
                found[key] = Outcome(records, tuple(notes), tuple(doubts), example, adversarial)
        if self._same_model(folder, found.values()):
            self._earlier |= {key: (folder, outcome) for key, outcome in found.items()}
            self._read[folder] = paths, set(found)

    def _same_model(self, folder: Path, outcomes: Iterable[Outcome]) -> bool:
        if self.attacker.limited:
            return self.attacker.answers_as_before(self.attacker.most_fragile(outcomes))
        known = read_tensors(folder / _PROBES)
        return same_responses(known["responses"], self._responses(known["probes"]))

    def earlier(self, sample: Sample) -> Outcome | None:
        while self._unread:  # only now, since a model with further inputs cannot be probed before its first batch
            with suppress(InputError, OSError):  # whatever cannot be read is only attacked again
                self._take_up(self._unread.pop(0))
        with suppress(KeyError, FileNotFoundError):
            folder, outcome = self._earlier.pop(sample_key(sample.index, sample.digest))
            copy_exports(outcome, folder, self.folder)
            return outcome
        return None

    def add(self, samples: Sequence[Sample], outcomes: Sequence[Outcome]) -> None:
        if not self.attacker.limited and not (self.folder / _PROBES).exists():
            probes = behaviour.data_probes(self.attacker, samples)
            save_tensors({"probes": probes, "responses": self._responses(probes)}, self.folder / _PROBES)
        keyed = {sample_key(s.index, s.digest): outcome for s, outcome in zip(samples, outcomes, strict=True)}
        # One text, since torch.save spends microseconds on every object.
        plain = json.dumps([(key, list(map(_fields, o.records)), o.notes, o.doubts) for key, o in keyed.items()])
        examples = {key: outcome.example for key, outcome in keyed.items() if outcome.example}
        adversarial = {key: outcome.adversarial for key, outcome in keyed.items() if outcome.adversarial}
        stored = {"outcomes": plain, "examples": examples, "adversarial": adversarial}
        save_tensors(stored, self.folder / f"{uuid.uuid4().hex}{_GROUP}")

    def remove(self, recorded: Collection[str]) -> None:
        """Removes this process's work, and earlier work that has stopped growing and is all among the `recorded`."""
        shutil.rmtree(self.folder, ignore_errors=True)
        for folder, (paths, keys) in self._read.items():
            if keys and keys.issubset(recorded) and set(folder.glob(f"*{_GROUP}")) == paths:
                shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):  # another evaluation is unfinished
            for parent in self.folder.parents[:2]:
                parent.rmdir()
