"""Training a generator against the ResNet, and attacking with it. No library has a peer for either."""

from functools import partial

import torch

from benchmarks import harness
from benchmarks.timings import attacks
from benchmarks.timings.bench import Bench, shown, steady, training_floor
from benchmarks.timings.workloads import workload
from flashover.attacks import GeneratorAttack
from flashover.cli import trainer
from flashover.networks import GatedGenerator

_BATCH = 128


def run(bench: Bench) -> None:
    work = workload("resnet", bench)
    case = work.case(_BATCH)
    step = training_floor(GatedGenerator(), bench.device, case.inputs, case.labels)
    step += _BATCH * attacks.call_seconds(case, gradient=True)
    table = harness.Table("speed", "generator training", "batches", "Python", "CLI", "floor")
    for batches in (1, 150):
        options = ["--config=cifar10/advexgan", f"--model.classifier={work.checkpoint}", f"--data.root={bench.data}"]
        options += [f"--trainer.max_steps={batches}", "--data.val_share=0"]
        built = trainer.run("fit", [*options, *bench.trainer_options(root := bench.folder())], trainer.SetUpOnly)
        seconds = harness.timed(partial(built.trainer.fit, built.model, built.datamodule))[1]
        table.add(batches, *map(shown, (seconds, bench.cli_seconds("fit", *options), batches * step)))

    attack = GeneratorAttack(str(next(root.rglob("last.ckpt"))))
    table = harness.Table(
        "speed", "generator attack", "GeneratorAttack, n", "Python", "callback", "CLI", "floor", "standing"
    )
    for count in (1, 100, 10_000):
        case = work.case(count)
        ours = harness.run_ours(attack, case, steady)
        with torch.no_grad():
            floor = steady(partial(attack.examples, case.inputs, case.labels))[1]
        floor += ours.calls * count * attacks.call_seconds(case, gradient=False)
        times = ours.seconds, *attacks.other_interfaces(attack, work, case), floor
        table.add(count, *map(shown, times), int(ours.distances.isinf().sum()))
