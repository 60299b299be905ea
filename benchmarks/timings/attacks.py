"""Every attack through Python, the callback and the command line, beside its fastest peer and its floor."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from benchmarks import harness, peers
from benchmarks.harness import Case, Run
from benchmarks.peers import Peer
from benchmarks.timings.bench import Bench, shown, steady
from benchmarks.timings.workloads import ALLOWANCE, Workload, workload
from flashover.attacks import (
    APGD,
    FGSM,
    PGD,
    Attack,
    Audit,
    CarliniWagnerL2,
    MinimumNorm,
    PreparedModel,
    Square,
    Szegedy,
)
from flashover.callbacks import AttackCallback
from flashover.datamodules import Arrays
from flashover.lightning_modules import Victim
from flashover.networks.descriptions import describe

COLUMNS = "attack", "n", "Python", "callback", "CLI", "floor", "result", "peer", "its result", "its time", "speed-up"
# Peers take their inputs in batches, which is quicker for them than all at once.
_PEER_BATCH_VALUES = {"cpu": 400_000, "cuda": 40_000_000}


@dataclass
class Entry:
    """`calls` is about how many model calls a peer spends on a sample. `longer` peers run if no other is as strong."""

    attack: Attack
    calls: int
    peers: dict[str, Peer] = field(default_factory=dict)
    longer: dict[str, Peer] = field(default_factory=dict)


def entries(eps: float, large_model: bool) -> list[Entry]:
    def adv_lib(steps: int, *names: str) -> dict[str, Peer]:
        return {f"{name}-{steps}": peers.minimum_norm("l2", steps)[name] for name in names}

    steps = 100 if large_model else 500
    return [
        Entry(FGSM(eps), 8, peers.fgsm(eps)),
        Entry(PGD(eps), 80, peers.pgd(eps, 40)),
        Entry(APGD(eps), 120, peers.apgd(eps, 100)),
        Entry(Square(eps, queries=500), 200, peers.square(eps, 500)),
        Entry(Audit(eps), 2000, peers.autoattack(eps)),
        Entry(CarliniWagnerL2(steps=steps), 5 * steps, peers.carlini_wagner(5, steps)),
        Entry(Szegedy(), 500),
        Entry(MinimumNorm(), 500, adv_lib(100, "DDN", "FMN"), adv_lib(1000, "DDN")),
    ]


def sizes(name: str, calls: int, scale: float, samples: int) -> list[int]:
    """1, 100 and 10,000 samples, as far as the allowance goes, and the most that it does allow."""
    most = max(1, min(samples, int(float(f"{scale * ALLOWANCE[name] / calls:.1g}"))))
    return sorted({most, *(count for count in (1, 100) if count < most)})


def call_seconds(case: Case, gradient: bool) -> float:
    """One call of the tuned model for one sample, in the batch size that the engine would use."""
    model = PreparedModel(case.model)
    model.tune_now(case.inputs)
    batch = case.inputs[: model.subject.batches.capacity].clone().requires_grad_(gradient)

    def call() -> object:
        return torch.autograd.grad(model.coarse(batch)[:, 0].sum(), batch) if gradient else model.exact(batch)

    call()
    return steady(call, 0.3)[1] / len(batch)


def other_interfaces(attack: Attack, work: Workload, case: Case) -> tuple[float | None, float | None]:
    """The seconds through the callback and through the command line."""
    stored, described = str(work.stored(case)), json.dumps([describe(attack)])
    return (
        work.bench.added_by(lambda: AttackCallback(attack), Victim(work.model), Arrays(stored)),
        work.bench.cli_seconds(
            "test", *work.options, "--data=Arrays", f"--data.root={stored}", f"--attacks={described}"
        ),
    )


def strength(distances: Tensor, budgeted: bool) -> float:
    """Lower is stronger: the samples left standing, or the mean distance."""
    return float(distances.isinf().sum() if budgeted else distances.mean())


def peer_runs(entry: Entry, case: Case, ours: float) -> Iterator[tuple[str, Run, bool]]:
    """Each peer's name, its run, and whether it is as strong as ours: within 1% of the distance or of the samples."""
    space, matched = entry.attack.space, False
    size = max(8, _PEER_BATCH_VALUES[case.inputs.device.type] // case.inputs[0].numel())
    limit = 1.01 * ours if space.eps is None else ours + 0.01 * len(case.labels)
    for name, peer in (entry.peers | entry.longer).items():
        if matched and name in entry.longer:
            return
        run = harness.run_peer(peer, case, space.norm.name, size, steady)
        equal = strength(run.distances, space.eps is not None) <= limit
        matched |= equal
        yield name, run, equal


def time_one(entry: Entry, work: Workload, count: int) -> list[object]:
    attack, case = entry.attack, work.case(count)
    budgeted = attack.space.eps is not None
    run = harness.run_ours(attack, case, steady)
    ours, (callback, cli) = strength(run.distances, budgeted), other_interfaces(attack, work, case)
    floor = run.calls * count * call_seconds(case, gradient=not isinstance(attack, Square))
    cells = [type(attack).__name__, count, *map(shown, (run.seconds, callback, cli, floor)), ours, "", "", "", ""]
    if rivals := list(peer_runs(entry, case, ours)):
        # The fastest of those that are as strong or, if none is, the strongest.
        name, rival, _ = min(
            rivals, key=lambda r: (-math.inf if r[2] else strength(r[1].distances, budgeted), r[1].seconds)
        )
        cells[-4:] = (
            name,
            strength(rival.distances, budgeted),
            shown(rival.seconds),
            f"{rival.seconds / run.seconds:.1f}×",
        )
    return cells


def run(bench: Bench) -> None:
    for name in bench.models:
        work = workload(name, bench)
        table = harness.Table("speed", name, *COLUMNS)
        for entry in entries(work.eps, work.pixels.shape[-1] > 100):
            if not bench.attacks or type(entry.attack).__name__ in bench.attacks:
                for count in sizes(name, entry.calls, bench.scale, len(work.pixels)):
                    table.add(*time_one(entry, work, count))
        table.end(f"ε is {work.eps} in L∞.")
