"""What the evaluator needs of an attack on a model, whatever their kind."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from flashover.evaluation.records import Record
from flashover.metrics import Evidence
from flashover.models.fixed_inputs import FixedValues
from flashover.models.memory import group_size

EXAMPLES_SHOWN = 8


class Sample(NamedTuple):
    """`inputs` are on the host, and `label` is whatever else the attacker took from the batch."""

    index: int  # type: ignore[assignment]
    place: int
    digest: str
    inputs: Tensor
    label: Any
    fixed: FixedValues | None = None
    mask: Tensor | None = None


@dataclass
class Outcome:
    """What came of one sample: no records if it was left out, and perhaps its clean and adversarial input for show."""

    records: list[Record] = field(default_factory=list)
    notes: tuple[str, ...] = ()
    doubts: tuple[str, ...] = ()
    example: list[Tensor] = field(default_factory=list)
    adversarial: list[Tensor] = field(default_factory=list)
    """If the examples are to be saved, one for each record."""

    @property
    def shown(self) -> Record:
        """The record that `example` belongs to."""
        return next((record for record in self.records if record.success and record.distance > 0), self.records[0])


@dataclass
class Attacker(ABC):
    """An attack bound to a model whose weights stay the same.

    Attributes:
        network: The model.
        device: Where it runs.
        evidence: What the attack will search.
        settings: Plain data that covers everything but the model and the sample that decides an outcome.
        goal: What counts as fooled, if it is not a wrong class.
        bounds: The lowest and highest value of an input.
        sample_rate: That of the inputs, if they are sound.
        limited: Whether there is a limit on queries, so that the model must not be probed.
    """

    network: nn.Module
    device: torch.device
    evidence: Evidence
    settings: dict[str, Any]
    goal: str = ""
    bounds: Any = (0.0, 1.0)
    sample_rate: int | None = None
    limited: bool = False

    @abstractmethod
    def split(self, batch: Any) -> Sequence[tuple[Any, ...]]:
        """For each sample of a batch, the fields of a `Sample` from its digest on."""

    @abstractmethod
    def attack(self, samples: list[Sample], exports: Path | None) -> list[Outcome]:
        """Files written to `exports` and named in a record's `file` end up beside the records."""

    def most_fragile(self, outcomes: Iterable[Outcome]) -> list[Outcome]:
        """The few to show: the nearest examples or, since a search under a budget stops early, the soonest found."""

        def effort(outcome: Outcome) -> float:
            return outcome.shown.distance if self.evidence.eps is None else outcome.shown.queries

        return sorted((outcome for outcome in outcomes if outcome.example), key=effort)[:EXAMPLES_SHOWN]

    def group_size(self, sample: Sample) -> int:
        return group_size(self.device, sample.inputs.numel())

    def output(self, inputs: Tensor) -> Any:
        """Whatever the model returns for one sample's inputs."""
        return self.network(inputs[None])

    def all_outputs(self, inputs: Tensor) -> Any:
        """The same for every network that has a say in an outcome."""
        return self.output(inputs)

    def answers_as_before(self, outcomes: Sequence[Outcome]) -> bool:
        """Whether the model still gives these outcomes' predictions on their examples, for two calls each."""
        return False

    def probe_context(self) -> list[str]:
        """Digests of whatever `output` gives the model beside the inputs."""
        return []

    def probe_shape(self, sample: Sample) -> tuple[int, ...]:
        return tuple(sample.inputs.shape)

    def classes(self, sample: Sample) -> int | None:
        """How many classes the model chooses from, if that is its task."""
        return None

    def left_out(self, count: int, total: int) -> str:
        return f"{count} of {total} samples were left out."
