"""How close a copy is: its accuracy, its agreement with the victim, and whether attacks on it carry over."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from flashover.attacks import PGD, PreparedModel
from flashover.evaluation.attacker import Attacker, Outcome, Sample
from flashover.evaluation.ranks import Ranks
from flashover.evaluation.records import Record
from flashover.evaluation.tensors import split_tensors, stacked
from flashover.lightning_modules.extraction import head
from flashover.lightning_modules.extraction.black_box import BlackBox
from flashover.metrics import Proportion
from flashover.networks.heads import last_linear
from flashover.networks.outputs import in_parts


class Measurement(Attacker):
    """Attacks the victim through the student. A record is the victim's, and its `extra` holds the student's figures.

    The referee is not asked, since examining the victim would cost queries.

    Args:
        student: From images to logits.
        device: Where it runs.
        victim: Gives the victim, if this run has been told of one, from some of the images.
        eps: The L∞ budget of the examples.
        attacked: How many of the first images get an example, if the victim is right on them.
        align: Whether to measure the accuracy after test-time alignment too.
        limit: The most queries for a victim, if there is a limit. Up to half go on examples.
    """

    def __init__(
        self,
        student: nn.Module,
        device: torch.device,
        victim: Callable[[Tensor], BlackBox | None],
        eps: float,
        attacked: int,
        align: bool,
        limit: Callable[[BlackBox], int | None],
    ) -> None:
        self.method = PGD(eps, steps=20, random_start=False)
        super().__init__(student, device, self.method.evidence, {})
        self.victim, self.attacked, self.align, self.limit = victim, attacked, align, limit
        self._prepared = PreparedModel(student)
        self._box: BlackBox | None = None
        self._features: list[tuple[Tensor, Tensor]] = []

    def split(self, batch: Any) -> list[tuple[str, Tensor, Any]]:
        return split_tensors(*batch)

    def attack(self, samples: list[Sample], exports: Path | None) -> list[Outcome]:
        images, labels = stacked(samples, torch.device("cpu"))
        assert labels is not None
        predicted, self._box = self._predict(images, labels), self._box or self.victim(images[:2].to(self.device))
        flags: list[dict[str, bool]] = [{"accuracy": right} for right in (predicted == labels).tolist()]
        clean = fooled = labels
        queries = torch.zeros_like(labels)
        if self._box is not None:
            places, limit = torch.tensor([sample.place for sample in samples]), self.limit(self._box)
            examples = self.attacked if limit is None else min(self.attacked, limit // 2)
            asked, self._box.frugal = places < (math.inf if limit is None else limit - examples), limit is not None
            clean = labels.index_put((asked,), self._box.ask(images[asked]).argmax(1))
            attacked = (places < examples) & (clean == labels)
            fooled, queries = clean.clone(), asked.long() + attacked
            if attacked.any():
                chosen = images[attacked].to(self.device), labels[attacked].to(self.device)
                fooled[attacked] = self._box.ask(self.method.perturb(self._prepared, *chosen).cpu()).argmax(1)
            for n in asked.nonzero()[:, 0].tolist():
                flags[n]["agreement"] = bool(predicted[n] == clean[n])
                flags[n] |= {"transfer_rate": bool(fooled[n] != labels[n])} if attacked[n] else {}
        rows = zip(samples, flags, *(column.tolist() for column in (labels, clean, fooled, queries)), strict=True)
        return [Outcome([self._record(*row)]) for row in rows]

    def figures(self, records: Sequence[Record], ranks: Ranks) -> tuple[dict[str, Proportion], int]:
        """Each measure, and how many answers they took. Every rank must call this."""
        names = ("accuracy", "agreement", "transfer_rate")
        shares = {name: Proportion.of(r.extra[name] for r in records if name in r.extra) for name in names}
        if self.align:
            features, labels = (torch.cat(parts) for parts in zip(*ranks.gather(self._features), strict=True))
            logits = head.aligned_logits(last_linear(self.network)[1], features)
            shares["aligned_accuracy"] = Proportion.of((logits.argmax(1) == labels).tolist())
        queries = sum(r.queries for r in records) + sum(ranks.gather([self._box.rechecks if self._box else 0]))
        return {name: share for name, share in shares.items() if share.total}, queries

    def _record(
        self, sample: Sample, flags: dict[str, bool], label: int, clean: int, fooled: int, asked: int
    ) -> Record:
        broken, distance = fooled != label, 0.0 if clean != label else self.method.eps if fooled != label else math.inf
        return Record(sample.index, label, clean, fooled, broken, distance, asked, clean == label, broken, extra=flags)

    def _predict(self, images: Tensor, labels: Tensor) -> Tensor:
        with ExitStack() as hooks:
            features = hooks.enter_context(head.recording_features(self.network)) if self.align else []
            logits = in_parts(self.network, images.to(self.device))
        if features:
            self._features.append((torch.cat(features).cpu(), labels))
        return logits.argmax(1).cpu()
