"""The report, from the records of two attacks."""

from benchmarks import harness
from benchmarks.timings.bench import Bench, command, shown, steady
from benchmarks.timings.workloads import workload
from flashover.attacks import FGSM, MinimumNorm
from flashover.callbacks import AttackCallback
from flashover.datamodules import Arrays
from flashover.lightning_modules import Victim
from flashover.reports.page import Report


def run(bench: Bench) -> None:
    work = workload("mlp", bench)
    table = harness.Table("speed", "report", "samples", "Python", "CLI")
    for count in (1, 100, 10_000):
        callbacks = [AttackCallback(attack) for attack in (FGSM(work.eps), MinimumNorm("linf", effort=0.1))]
        trainer = bench.trainer(*callbacks)
        trainer.test(Victim(work.model), Arrays(str(work.stored(work.case(count)))), verbose=False)
        root = callbacks[0].results[0].folder.parent

        def report(root=root) -> object:
            made = Report([root], None)
            return made.html(), made.summary()

        table.add(count, shown(steady(report)[1]), shown(command("report", root).seconds))
