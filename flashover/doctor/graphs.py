"""Whether CUDA graphs are used, climb as eager steps do, and give their memory back."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flashover.attacks import PGD
from flashover.doctor.findings import Finding
from flashover.doctor.workload import Workload

_ATTACK = PGD(0.04, steps=16, random_start=False)
CAPTURES = 40


class _Counted(nn.Module):
    """Counts the passes that go through Python, which a replayed one does not."""

    def __init__(self, network: nn.Module, calls: list[None]) -> None:
        super().__init__()
        self.network, self.calls = network, calls

    def forward(self, inputs: Tensor) -> Tensor:
        self.calls.append(None)
        return self.network(inputs)


def graphs(workload: Workload) -> Iterator[Finding]:
    if workload.device.type != "cuda":
        yield Finding("CUDA graphs", "unused", "they need a CUDA device")
        return
    calls: list[None] = []
    fast, plain = workload.prepared(fast=True, around=lambda net: _Counted(net, calls)), workload.prepared(fast=False)
    calls.clear()
    replayed, eager = (_gain(workload, _ATTACK.perturb(model, *workload.batch, 0)) for model in (fast, plain))
    detail = (
        f"{_ATTACK.steps} steps in {len(calls)} passes from Python, gaining {replayed / eager:.3f} of the plain loss"
    )
    agrees = abs(replayed / eager - 1) <= 0.05
    if agrees and len(calls) >= _ATTACK.steps:
        yield Finding("CUDA graphs", "unused", f"the capture failed: {detail}")
    else:
        yield Finding.of("CUDA graphs", agrees, detail)


def _gain(workload: Workload, examples: Tensor) -> float:
    before, after = (F.cross_entropy(workload.true_logits(x), workload.labels) for x in (workload.inputs, examples))
    return float(after - before)


def memory(workload: Workload) -> Iterator[Finding]:
    """As in adversarial training, which takes up new weights and captures anew for every batch."""
    if workload.device.type != "cuda":
        return
    fast, reserved = workload.prepared(fast=True), []
    for seed in range(CAPTURES):
        fast.refresh()
        _ATTACK.perturb(fast, *workload.batch, seed)
        reserved.append(torch.cuda.memory_reserved(workload.device) / 2**20)
    early, late = max(reserved[: CAPTURES // 2]), max(reserved[CAPTURES // 2 :])
    detail = f"at most {early:.0f} MiB reserved in the first {CAPTURES // 2} captures, and {late:.0f} in the next"
    yield Finding.of("memory", late <= 1.1 * early, detail)
