"""The life of a per-sample evaluation in a Trainer: who counts which sample, resuming, and the records at the end."""

import re
import shutil
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.exceptions import SIGTERMException
from tqdm.auto import tqdm

from flashover import __version__
from flashover.callbacks.journal import Journal, Outcome
from flashover.digests import digest, network_digest
from flashover.errors import require
from flashover.files import new_folder
from flashover.reports.records import AttackRecords
from flashover.reports.summary import summarise
from flashover.reports.tables import summary_table
from flashover.runs.outputs import gathered, log_folder, log_shared, patient_group, tensorboards
from flashover.runs.provenance import provenance
from flashover.runs.sample_ids import SampleIds, evaluation_ids, stage_name

EXAMPLES_SHOWN = 8


class Sample(NamedTuple):
    index: int  # type: ignore[assignment]
    place: int
    digest: str
    content: Any

    @property
    def key(self) -> str:
        return f"{self.index}:{self.digest}"


@dataclass
class Pass:
    """One dataloader's epoch on one rank."""

    ids: SampleIds
    journal: Journal
    waiting: list[Sample] = field(default_factory=list)
    outcomes: list[Outcome] = field(default_factory=list)
    examples: int = 0


class RecordingCallback(Callback, ABC):
    """Runs an attack on validation and test samples and keeps one record for each.

    Args:
        name: Names the metrics and the folder of records.
        max_samples: Attacks only the first samples of each dataloader, however many devices share them.
        every_n_epochs: While fitting, attacks after every n-th epoch, and after the first and the last.
    """

    def __init__(self, name: str, max_samples: int | None, every_n_epochs: int) -> None:
        require(re.fullmatch(r"\w[\w.+=-]*", name), f"The attack name {name!r} must be letters, digits and _.+=- only.")
        require(max_samples is None or max_samples > 0, f"max_samples must be above zero, not {max_samples}.")
        require(every_n_epochs > 0, f"every_n_epochs must be above zero, not {every_n_epochs}.")
        self.name, self.max_samples, self.every_n_epochs = name, max_samples, every_n_epochs
        self.results: list[AttackRecords] = []
        """The latest records, one entry for each dataloader."""
        self.prints = True
        self._passes: list[Pass] = []
        self._folders: dict[str, Path] = {}
        self._bar: Any = None

    @abstractmethod
    def blank_records(self, trainer: Trainer) -> AttackRecords:
        """What describes the attack. Its settings must cover everything that decides an outcome."""

    @abstractmethod
    def begin(self, module: LightningModule) -> None:
        """Readies the model, whose weights stay the same until `end`."""

    @abstractmethod
    def end(self) -> None: ...

    @abstractmethod
    def split(self, batch: Any) -> list[tuple[str, Any]]:
        """The digest and the content of each sample of a batch."""

    @abstractmethod
    def is_enough(self, waiting: list[Sample]) -> bool:
        """Whether these samples make an efficient group."""

    @abstractmethod
    def attack_group(self, samples: list[Sample], exports: Path) -> list[Outcome]:
        """Attacks the samples. Files written to `exports` and named in a record's `file` end up beside the records."""

    @abstractmethod
    def show(self, found: AttackRecords, examples: list[Outcome], boards: list[Any], step: int) -> None:
        """Draws the pictures, on rank 0."""

    def scalars(self, found: AttackRecords) -> dict[str, float]:
        return summarise(found).scalars()

    def closing_notes(self, found: AttackRecords, outcomes: list[Outcome]) -> list[str]:
        return []

    @property
    def state_key(self) -> str:
        return self._generate_state_key(name=self.name)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        require(
            trainer.precision not in ("16-true", "bf16-true"),
            f"Precision {trainer.precision} rounds the inputs by more than a perturbation. Use 32-true or a mixed one.",
        )
        namesakes = [c for c in trainer.callbacks if getattr(c, "state_key", None) == self.state_key]  # type: ignore[attr-defined]
        require(len(namesakes) == 1, f"Two attacks are named {self.name!r}. Give each its own `name`.")
        # A tensor that a model caches under inference mode can never take part in a gradient.
        for loop in (trainer.validate_loop, trainer.test_loop):
            loop.inference_mode = False
        self._folders, self.results = {}, []
        patient_group(trainer)

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._passes = []
        epoch = trainer.current_epoch + 1
        self._fitting = trainer.state.fn == TrainerFn.FITTING
        due = epoch % self.every_n_epochs == 0 or epoch in (1, trainer.max_epochs)
        if trainer.sanity_checking or (self._fitting and not due):
            return
        self._trainer, self._blank = trainer, self.blank_records(trainer)
        weights = network_digest(pl_module)
        job = (self._blank.name, self._blank.stage, self._blank.settings, weights, __version__)
        self._blank.settings |= provenance(trainer, pl_module, weights)
        root = Path(trainer.default_root_dir) / "unfinished"
        self._passes = [Pass(ids, Journal(root / digest(*job, n))) for n, ids in enumerate(evaluation_ids(trainer))]
        totals = [min(run.ids.total or 0, self.max_samples or 2**62) for run in self._passes]
        shown = trainer.is_global_zero and getattr(trainer.progress_bar_callback, "is_enabled", False)
        total = -(-sum(totals) // trainer.world_size) or None
        self._bar = tqdm(desc=self.name, total=total, unit="sample", leave=False, disable=not shown)
        self._calls = 0
        self.begin(pl_module)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if not self._passes:
            return
        run, limit = self._passes[dataloader_idx], self.max_samples or 2**62
        if run.ids.seen >= limit:
            return
        contents = self.split(batch)
        ids = run.ids.next(len(contents))
        for named, index, place, counts in zip(contents, *(column.tolist() for column in ids), strict=True):
            if not counts or place >= limit:
                continue
            sample = Sample(index, place, *named)
            if sample.key in run.journal.earlier:
                self._keep(run, [replace(run.journal.earlier.pop(sample.key), place=place)])
            else:
                run.waiting.append(sample)
                if self.is_enough(run.waiting):
                    self._flush(run)
        if batch_idx + 1 == _batches(trainer, dataloader_idx):
            # Before any callback waits for the other ranks.
            self._flush(run)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._passes:
            return
        for run in self._passes:
            self._flush(run)
        self.end()
        self._bar.close()
        self.results = [self._conclude(trainer, pl_module, number) for number in range(len(self._passes))]

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._passes:
            return
        trainer.strategy.barrier()
        for run in self._passes if trainer.local_rank == 0 else []:
            run.journal.remove()
        self._passes = []
        if self.prints and trainer.is_global_zero and not self._fitting:
            tqdm.write(summary_table(self.results))

    on_test_epoch_start = on_validation_epoch_start
    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end
    on_test_end = on_validation_end

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._bar is not None:
            self._bar.close()

    def __getstate__(self) -> dict[str, Any]:
        # Spawned processes get a pickled copy, which must hold nothing of an earlier run.
        return {**vars(self), "_bar": None, "_trainer": None, "_passes": []}

    def count_calls(self, calls: int) -> None:
        """Shows that a long attack is alive, and lets SIGTERM end it."""
        self._calls += calls
        self._bar.set_postfix_str(f"{self._calls:,} model calls", refresh=False)
        self._bar.update(0)
        if self._trainer.received_sigterm and not self._fitting:
            raise SIGTERMException

    def _flush(self, run: Pass) -> None:
        samples, run.waiting = run.waiting, []
        if not samples:
            return
        outcomes = self.attack_group(samples, run.journal.exports)
        self._keep(run, outcomes)
        if not self._fitting:
            run.journal.add({sample.key: outcome for sample, outcome in zip(samples, outcomes, strict=True)})

    def _keep(self, run: Pass, outcomes: list[Outcome]) -> None:
        for outcome in (outcome for outcome in outcomes if outcome.example):
            outcome.example = [t.cpu().clone() for t in outcome.example] if run.examples < EXAMPLES_SHOWN else []
            run.examples += 1
        run.outcomes += outcomes
        self._bar.update(len(outcomes))

    def _conclude(self, trainer: Trainer, module: LightningModule, number: int) -> AttackRecords:
        run, stage = self._passes[number], stage_name(trainer)
        name = self.name if len(self._passes) == 1 else f"{self.name}/dataloader_{number}"
        outcomes = sorted(gathered(run.outcomes, trainer), key=lambda outcome: outcome.place)
        records = sorted((record for outcome in outcomes for record in outcome.records), key=lambda r: r.index)
        require(
            len({(record.index, record.target) for record in records}) == len(records),
            "The dataloader gave some samples more than once, so they cannot be counted.",
        )
        notes = list(dict.fromkeys(note for outcome in outcomes for note in outcome.notes))
        found = replace(self._blank, name=name, records=records, notes=notes)
        found.notes += self.closing_notes(found, outcomes)
        log_shared(module, {f"{stage}/{name}/{k}": v for k, v in self.scalars(found).items()}, ("robust_accuracy",))

        found.folder = self._folder(trainer, f"{stage}/{name}")
        for file in (record.extra.get("file") for outcome in run.outcomes for record in outcome.records):
            if file:
                (found.folder / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(run.journal.exports / file, found.folder / file)
        if trainer.is_global_zero:
            found.write(found.folder)
            examples = [outcome for outcome in outcomes if outcome.example][:EXAMPLES_SHOWN]
            if records:
                self.show(found, examples, tensorboards(trainer), trainer.fit_loop.epoch_loop._batches_that_stepped)
        return found

    def _folder(self, trainer: Trainer, name: str) -> Path:
        """One folder for the whole of a fit, and a new one for each other run."""
        if name not in self._folders:
            wanted = log_folder(trainer) / name
            self._folders[name] = trainer.strategy.broadcast(new_folder(wanted) if trainer.is_global_zero else wanted)
        return self._folders[name]


def _batches(trainer: Trainer, loader: int) -> float:
    counts = trainer.num_test_batches if trainer.testing else trainer.num_val_batches
    return counts[loader]
