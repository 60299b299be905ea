"""How close a copy is: its accuracy, its agreement with the victim, and whether attacks on it carry over."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from flashover.attacks import PGD, PreparedModel
from flashover.files import new_folder
from flashover.lightning_modules.extraction import head
from flashover.lightning_modules.extraction.black_box import BlackBox
from flashover.networks.hub import last_linear
from flashover.networks.outputs import in_parts
from flashover.reports.extraction import ExtractionRecord
from flashover.reports.summary import share
from flashover.runs.outputs import gathered, log_folder, log_shared
from flashover.runs.sample_ids import Identified, stage_name

if TYPE_CHECKING:
    from flashover.lightning_modules.extraction.module import Extraction


class Measurement:
    """One pass over labelled images. What it asks of the victim is counted apart from the budget."""

    def __init__(self, student: "Extraction") -> None:
        self.student = student
        self.box: BlackBox | None = None
        self.flags: dict[str, list[bool]] = {"accuracy": [], "agreement": [], "transfer_rate": []}
        self.features: list[tuple[Tensor, Tensor]] = []
        self.queries = 0

    @cached_property
    def _prepared(self) -> PreparedModel:
        return PreparedModel(self.student.network)

    def add(self, images: Tensor, labels: Tensor, ids: Identified) -> None:
        student, attacked = self.student, (ids.place < self.student.transfer_samples)[ids.counts]
        images, labels = images[ids.counts], labels[ids.counts].cpu()
        if not len(images):
            return
        predicted = self._predict(images, labels)
        self.flags["accuracy"] += (predicted == labels).tolist()
        self.box = self.box or student.black_box(student.classes(images))
        if self.box is None:
            return
        victims = self._ask(images)
        self.flags["agreement"] += (predicted == victims).tolist()
        attacked &= victims == labels
        if attacked.any():
            with torch.inference_mode(False):
                attack, clean = PGD(student.transfer_eps, steps=20, random_start=False), images[attacked].clone()
                examples = attack.perturb(self._prepared, clean, labels[attacked].to(images.device, copy=True), 0)
            self.flags["transfer_rate"] += (self._ask(examples) != labels[attacked]).tolist()

    def conclude(self) -> None:
        student, trainer = self.student, self.student.trainer
        shares = {name: share(gathered(flags, trainer)) for name, flags in self.flags.items()}
        if student.align:
            features, labels = (torch.cat(parts) for parts in zip(*gathered(self.features, trainer), strict=True))
            logits = head.aligned_logits(last_linear(student.network)[1], features)
            shares["aligned_accuracy"] = share((logits.argmax(1) == labels).tolist())
        shares = {name: found for name, found in shares.items() if found.total}
        queries = sum(gathered([self.queries], trainer))
        logged: dict[str, Any] = {name: found.value for name, found in shares.items()}
        logged |= {"queries": float(student.queries), "measurement_queries": float(queries)}
        stage, folder = stage_name(trainer), log_folder(trainer)
        log_shared(student, {f"{stage}/{name}": value for name, value in logged.items()})
        if trainer.is_global_zero:
            record = ExtractionRecord(student.queries, str(student.disclosure), queries, shares)
            record.write(new_folder(folder / stage / "extraction"))

    def _predict(self, images: Tensor, labels: Tensor) -> Tensor:
        if not self.student.align:
            return in_parts(self.student, images).argmax(1).cpu()
        with head.recording_features(self.student.network) as features:
            logits = in_parts(self.student, images)
        self.features.append((torch.cat(features).cpu(), labels))
        return logits.argmax(1).cpu()

    def _ask(self, images: Tensor) -> Tensor:
        assert self.box is not None
        self.queries += len(images)
        return self.box.ask(images).argmax(1)
