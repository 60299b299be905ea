"""Judging, on one model, examples that were made without looking at it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from flashover.attacks import FGSM, AttackResult
from flashover.attacks.generator import CollapsedGeneratorError
from flashover.digests import digest
from flashover.errors import require
from flashover.evaluation.tensors import TensorAttacker

COLLAPSED = "The generator has collapsed. That is a failed attack, and says nothing of the model's robustness."
# One batch of large images may fill several groups before the next target sees it.
_GROUPS_KEPT = 8


@dataclass
class Source:
    """Where examples come from. It keeps the latest few groups, since each target asks for them in turn.

    Attributes:
        make: From inputs and labels to examples.
        output: What its network returns for some inputs.
        eps: The L∞ budget that they keep to.
        identity: Plain data that tells this source from any other.
    """

    make: Callable[[Tensor, Tensor], Tensor]
    output: Callable[[Tensor], Any]
    eps: float
    identity: dict[str, Any]
    _latest: dict[str, Tensor] = field(default_factory=dict)

    def examples(self, inputs: Tensor, labels: Tensor) -> Tensor:
        key = digest(inputs, labels)
        if key not in self._latest:
            self._latest = dict(list(self._latest.items())[1 - _GROUPS_KEPT :]) | {key: self.make(inputs, labels).cpu()}
        return self._latest[key].to(inputs.device)


class TransferAttacker(TensorAttacker):
    """Holds a source's examples to the referee, on `network`."""

    def __init__(self, source: Source, network: nn.Module, device: torch.device) -> None:
        super().__init__(FGSM(source.eps), network, device)  # only its referee is used
        self.source, self.settings = source, {"attack": source.identity}

    def all_outputs(self, inputs: Tensor) -> Any:
        return self.output(inputs), self.source.output(inputs[None])

    def result(
        self, inputs: Tensor, labels: Tensor | None, targets: Tensor | None, indices: Tensor, mask: Tensor | None
    ) -> AttackResult:
        require(mask is None, "A transfer keeps to no masks. Leave them out of the data.")
        assert labels is not None
        try:
            return self.method.judge(self.model, inputs, self.source.examples(inputs, labels), labels)
        except CollapsedGeneratorError:
            result = self.method.judge(self.model, inputs, inputs, labels)
            return replace(result, evidence=replace(result.evidence, doubts=(COLLAPSED,)))
