"""`flashover doctor`: whether the fast path gives the plain one's answers on this machine."""

import argparse
from collections.abc import Iterable
from functools import partial

from flashover.doctor import answers, graphs, machine, ranks, speed, workload
from flashover.doctor.findings import Finding, attempted

_CHECKS = (answers.precision, answers.verdicts, answers.distances, graphs.graphs, graphs.memory, speed.speed)
_SAMPLES = 64


def run(command: str, arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        f"flashover {command}", description="Checks the fast path against the plain one, and exits 1 on a mismatch."
    )
    parser.add_argument("--device", nargs="+", default=[], help="such as cuda:1 or cpu; by default every GPU, if any")
    names = parser.parse_args(arguments).device
    print(*machine.versions(), sep="\n", flush=True)
    devices, faults = machine.chosen_devices(names), 0
    network, digits = workload.trained_network(), workload.digits(_SAMPLES)
    for device in devices:
        print(f"\n{machine.described(device)}", flush=True)
        work = workload.Workload(network, *digits, device)
        faults += sum(_shown(attempted(check.__name__, partial(check, work))) for check in _CHECKS)
    print("\nSeveral processes", flush=True)
    faults += _shown(attempted("gather", partial(ranks.gather, work, devices)))
    if faults:
        print(f"\nFailed checks: {faults}. Do not rely on figures from this set-up, and please report this output.")
        raise SystemExit(1)
    print("\nThe fast path agrees with the plain one.")


def _shown(findings: Iterable[Finding]) -> int:
    """Prints each as it comes, and counts the faults."""
    faults = 0
    for finding in findings:
        print(finding, flush=True)
        faults += finding.is_fault
    return faults
