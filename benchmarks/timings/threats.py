"""The other threats and goals through each interface, beside their floor. Their peers have benchmarks of their own."""

import flashover
from benchmarks import harness
from benchmarks.timings.attacks import call_seconds, other_interfaces
from benchmarks.timings.bench import Bench, command, shown, steady
from benchmarks.timings.workloads import Workload, workload
from flashover.attacks import Attack, Audit, AutoAttack, LabelOnly, MinimumNorm, Patch
from flashover.goals import TopK


def entries(eps: float) -> dict[str, tuple[Attack, int]]:
    """Each attack, and how many samples are a large run at --scale 1."""
    return {
        "Audit, effort 0.1": (Audit(eps, effort=0.1), 2000),
        "Audit, L1": (Audit(500 * eps, "l1"), 100),
        "Audit, fixed columns": (Audit(eps, fixed_columns=tuple(range(8))), 200),
        "Audit, 100 queries": (Audit(eps, max_queries=100), 200),
        "Audit, top 3": (Audit(4 * eps, goal=TopK(3)), 100),
        "MinimumNorm, L0": (MinimumNorm("l0"), 100),
        "Patch": (Patch(2), 200),
        "LabelOnly, 500 queries": (LabelOnly(max_queries=500), 100),
        "AutoAttack": (AutoAttack(eps), 4),
    }


def one_line(work: Workload, count: int) -> list[object]:
    """With the curve and the page."""
    case, bench = work.case(count), work.bench

    def call() -> object:
        return flashover.audit(work.model, (case.inputs, case.labels), work.eps).report(bench.folder() / "page.html")

    line = "audit", work.checkpoint, work.stored(case), f"--eps={work.eps}", f"--out={bench.folder()}"
    return [
        "`audit`",
        count,
        shown(steady(call)[1]),
        "",
        "" if bench.python_only else shown(command(*line).seconds),
        "",
    ]


def run(bench: Bench) -> None:
    work = workload("resnet", bench)
    table = harness.Table("speed", "threats", "attack", "n", "Python", "callback", "CLI", "floor")
    for name, (attack, large) in entries(work.eps).items():
        for count in sorted({1, max(1, round(large * bench.scale))}):
            measured = harness.run_ours(attack, case := work.case(count), steady)
            floor = measured.calls * count * call_seconds(case, gradient=not isinstance(attack, LabelOnly))
            table.add(name, count, *map(shown, (measured.seconds, *other_interfaces(attack, work, case), floor)))
    for count in (1, max(2, round(200 * bench.scale))):
        table.add(*one_line(work, count))
