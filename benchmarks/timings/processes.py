"""Whole commands: how soon help comes, how a run grows with its samples, and what a second process gains."""

import os

from benchmarks import harness
from benchmarks.timings.bench import Bench, command, shown
from benchmarks.timings.workloads import workload


def run(bench: Bench) -> None:
    work = workload("resnet", bench)
    audit = "test", *work.options, "--attacks+=PGD", f"--attacks.eps={work.eps}", f"--data.root={bench.data}"
    table = harness.Table("speed", "commands", "command", "seconds", "peak memory, MB")
    for option in ("--help", "--version"):
        table.add(f"`{option}`", shown((done := command(option)).seconds), done.megabytes)
    for count in (1, 100, 1000, 10_000):
        done = command(*audit, f"--max_samples={count}", *bench.trainer_options())
        table.add(f"PGD on {count:,} of the ResNet's test images", shown(done.seconds), done.megabytes)

    table = harness.Table(
        "speed",
        "processes",
        "processes, each on one core",
        "all 10,000",
        "speed-up",
        "of which start-up",
        "speed-up without",
    )
    cores, times = sorted(os.sched_getaffinity(0)), []
    for count in (1, 2):
        os.sched_setaffinity(0, cores[:count])
        whole, start = (
            command(*audit, *more, *bench.trainer_options(devices=count), OMP_NUM_THREADS="1").seconds
            for more in ([], ["--trainer.limit_test_batches=0"])
        )
        times.append((whole, whole - start))
        gains = [f"{first / now:.2f}×" for first, now in zip(times[0], times[-1], strict=True)]
        table.add(count, shown(whole), gains[0], shown(start), gains[1])
    os.sched_setaffinity(0, cores)
