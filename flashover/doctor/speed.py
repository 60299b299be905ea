"""How much the fast path gains on a network of a usual size."""

from collections.abc import Iterator
from functools import partial

import torch

from flashover.attacks import PGD
from flashover.doctor.findings import Finding
from flashover.doctor.workload import Workload
from flashover.networks import ResNet18

_TIMINGS = 3
SAMPLES_AND_STEPS = {"cpu": (8, 3), "cuda": (128, 40), "other": (32, 5)}


def speed(workload: Workload) -> Iterator[Finding]:
    samples, steps = SAMPLES_AND_STEPS.get(workload.device.type, SAMPLES_AND_STEPS["other"])
    with torch.random.fork_rng([]):
        larger = Workload(ResNet18(), torch.rand(samples, 3, 32, 32), torch.randint(10, (samples,)), workload.device)
    runs = [
        partial(PGD(8 / 255, steps=steps).perturb, larger.prepared(fast=f), *larger.batch, 0) for f in (True, False)
    ]
    # In turns and at their best, so that other work on the machine favours neither.
    fast, plain = map(min, zip(*([larger.timed(run)[1] for run in runs] for _ in range(_TIMINGS)), strict=True))
    detail = f"{1000 * fast / steps:.1f} ms a PGD step on {samples} images of 32 pixels; {plain / fast:.1f}x as fast"
    yield Finding("speed: ResNet-18", "ok" if fast < 1.1 * plain else "slow", detail)
