"""The life of an evaluation: who counts which sample, attacking them in groups, resuming, and the records."""

import platform
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from flashover import __version__
from flashover.attacks.result import remedy_counts
from flashover.digests import digest, network_digest
from flashover.evaluation import behaviour
from flashover.evaluation.attacker import Attacker, Outcome, Sample
from flashover.evaluation.chance import check_above_chance
from flashover.evaluation.journal import Journal, copy_exports, sample_key
from flashover.evaluation.ranks import Ranks
from flashover.evaluation.records import AttackRecords
from flashover.evaluation.sample_ids import SampleIds
from flashover.evaluation.saved_examples import save_examples

_NO_LIMIT = 2**62


class _Done(NamedTuple):
    place: int
    sample_index: int
    digest: str
    outcome: Outcome


class Evaluator:
    """One attacker's pass over one dataloader. Every rank calls `add` for each of its batches, then `conclude`.

    Args:
        attacker: The attack and the model.
        loader: Where the batches come from, which tells which samples they hold.
        name: What the records call the attack.
        stage: "val" or "test".
        ranks: The processes that share the work.
        max_samples: Attacks only the first samples, however many ranks share them.
        root: Unfinished work, and exported files on their way to `save`, go in `unfinished/` under this folder.
        stop_at_chance: Refuses a model whose clean accuracy is near chance.
    """

    def __init__(
        self,
        attacker: Attacker,
        loader: Any,
        name: str = "attack",
        *,
        stage: str = "test",
        ranks: Ranks = Ranks(),  # noqa: B008 - frozen
        max_samples: int | None = None,
        root: Path | None = None,
        stop_at_chance: bool = False,
    ) -> None:
        self.attacker, self.name, self.stage, self.ranks = attacker, name, stage, ranks
        self.ids, self.limit = SampleIds(loader, ranks), max_samples or _NO_LIMIT
        self.examples: list[Outcome] = []
        """After `conclude`, the most fragile samples' outcomes, each with its example."""
        self._weights = network_digest(attacker.network) if isinstance(attacker.network, nn.Module) else None
        self._stop_at_chance = stop_at_chance
        job = digest(name, stage, attacker.settings, max_samples, self._weights, __version__)
        self._journal = None if root is None else Journal(root / "unfinished" / job, attacker)
        self._first: Sample | None = None
        self._waiting: list[Sample] = []
        self._done: list[_Done] = []
        self._recorded: set[str] = set()
        self._digests: set[str] = set()
        self._outcomes: list[Outcome] = []
        self._checked = 0

    @property
    def finished(self) -> int:
        """How many samples this rank has dealt with."""
        return len(self._done)

    @property
    def waiting(self) -> int:
        """How many samples are under attack, or waiting for their group to fill."""
        return len(self._waiting)

    @property
    def expected(self) -> int | None:
        """About how many samples this rank will deal with, if that is known."""
        most = min(self.ids.total or _NO_LIMIT, self.limit)
        return None if most == _NO_LIMIT else -(-most // self.ranks.world_size)

    @property
    def wants_more(self) -> bool:
        return self.ids.seen * (self.ranks.world_size if self.ids.sharded else 1) < self.limit

    def add(self, batch: Any) -> None:
        contents = self.attacker.split(batch) if self.wants_more else []
        ids = self.ids.next(len(contents))
        for content, index, place, counts in zip(contents, *(column.tolist() for column in ids), strict=True):
            if counts and place < self.limit:
                self._take(Sample(index, place, *content))

    def flush(self) -> None:
        """Attacks the samples that are waiting for their group to fill."""
        if not (samples := self._waiting):
            return
        outcomes = self.attacker.attack(samples, self._journal.folder if self._journal else None)
        self._waiting = []
        for sample, outcome in zip(samples, outcomes, strict=True):
            self._keep(sample, outcome)
        if self._journal is not None:
            self._journal.add(samples, outcomes)
        if len(self._done) >= 2 * self._checked:
            self._checked = len(self._done)
            self._check_accuracy(self._distinct(self._done), complete=False)

    def conclude(self) -> AttackRecords:
        """Every rank's records, on every rank."""
        self.flush()
        done = self.ranks.gather(self._done)
        outcomes, self._recorded = self._distinct(done), {sample_key(each.sample_index, each.digest) for each in done}
        self._outcomes, self.examples = outcomes, self.attacker.most_fragile(outcomes)
        self.ranks.from_rank_zero(lambda: self._check_accuracy(outcomes, complete=True))
        notes = list(dict.fromkeys(note for outcome in outcomes for note in outcome.notes))
        if left_out := sum(not outcome.records for outcome in outcomes):
            notes.append(self.attacker.left_out(left_out, len(outcomes)))
        if repeats := len(done) - len(outcomes):
            notes.append(f"{repeats} of the {len(done)} samples drawn repeated earlier ones, and were not counted.")
        doubts = tuple(dict.fromkeys(doubt for outcome in outcomes for doubt in outcome.doubts))
        records = sorted((record for outcome in outcomes for record in outcome.records), key=lambda r: r.index)
        notes += remedy_counts(record.extra.get("remedy", "") for record in records)
        if files := self.ids.source_files():
            for record in records:
                record.extra["source"] = files[record.index]
        evidence = replace(self.attacker.evidence, doubts=doubts)
        return AttackRecords(self.name, self.stage, evidence, goal=self.attacker.goal, notes=notes, records=records)

    def save(self, found: AttackRecords, folder: Path) -> None:
        """Writes the records, with what it takes to know the model again. Every rank brings its exported files."""
        if self._journal is not None:
            for each in self._done:
                copy_exports(each.outcome, self._journal.folder, folder)
        found.folder = folder
        versions = {"flashover": __version__, "torch": str(torch.__version__), "python": platform.python_version()}
        found.settings = {
            **self.attacker.settings,
            **found.settings,
            "weights_digest": self._weights,
            "devices": f"{self.ranks.world_size} × {self.attacker.device.type}",
            "versions": versions | found.settings.get("versions", {}),
        }
        if self.ranks.rank == 0:
            if self._first is not None:
                probed = not self.attacker.limited
                found.settings["behaviour"] = behaviour.fingerprint(self.attacker, self._first) if probed else None
                found.settings["input_shape"] = list(self._first.inputs.shape)
                found.settings["labelled"] = self._first.label is not None
            save_examples(self._outcomes, folder)
            found.write(folder)

    def close(self) -> None:
        """Forgets the unfinished work, once every rank has saved."""
        self.ranks.gather([])
        if self._journal is not None:
            self._journal.remove(self._recorded)

    def _take(self, sample: Sample) -> None:
        self._first = self._first or sample
        if self.ids.may_repeat:
            if sample.digest in self._digests:
                return self._keep(sample, Outcome())
            self._digests.add(sample.digest)
        if outcome := self._journal and self._journal.earlier(sample):
            return self._keep(sample, outcome)
        self._waiting.append(sample)
        return self.flush() if len(self._waiting) >= self.attacker.group_size(sample) else None

    def _keep(self, sample: Sample, outcome: Outcome) -> None:
        if outcome.example:
            outcome.example, rivals = [t.cpu().clone() for t in outcome.example], [*self.examples, outcome]
            self.examples = self.attacker.most_fragile(rivals)
            for beaten in (each for each in rivals if not any(each is kept for kept in self.examples)):
                beaten.example = []
        self._done.append(_Done(sample.place, sample.index, sample.digest, outcome))

    def _distinct(self, done: list[_Done]) -> list[Outcome]:
        """The outcome of each sample's first draw, in order."""
        first: dict[object, Outcome] = {}
        for each in sorted(done, key=lambda each: each.place):
            first.setdefault(each.digest if self.ids.may_repeat else each.place, each.outcome)
        return list(first.values())

    def _check_accuracy(self, outcomes: list[Outcome], complete: bool) -> None:
        if self._stop_at_chance and (first := self._first):
            records = [outcome.records[0] for outcome in outcomes if outcome.records]
            check_above_chance(records, lambda: self.attacker.classes(first), complete)


def feed(evaluators: Sequence[Evaluator], batches: Iterable[Any]) -> None:
    """Gives them all the same samples, in one pass over the batches."""
    for batch in batches:
        for evaluator in evaluators:
            evaluator.add(batch)
        if not any(evaluator.wants_more for evaluator in evaluators):
            break
    for evaluator in evaluators:
        evaluator.flush()
