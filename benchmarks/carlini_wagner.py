"""Carlini-Wagner at 5 × 500 steps from c = 0.001 and rate 0.01, beside adv-lib and Foolbox."""

from functools import partial

import foolbox
from torch import Tensor, nn

from benchmarks import harness
from flashover.attacks import CarliniWagnerL2


def with_foolbox(model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
    attack = foolbox.attacks.L2CarliniWagnerAttack(binary_search_steps=5, steps=500, stepsize=0.01)
    return attack.run(foolbox.PyTorchModel(model, (0, 1), inputs.device), inputs, labels)


def main() -> None:
    from adv_lib.attacks import carlini_wagner_l2

    options = harness.arguments(__doc__, 200).parse_args()
    peers = {"adv-lib": partial(carlini_wagner_l2, binary_search_steps=5, max_iterations=500), "Foolbox": with_foolbox}
    for number, whole in enumerate(harness.cases(options)):
        if not number:
            harness.header("model (n)", "library", "fooled", "median L2", "calls", "seconds", "time / ours")
        case = whole.correct_only()
        runs = {"Flashover": harness.run_ours(CarliniWagnerL2(), case)}
        runs |= {name: harness.run_peer(peer, case, "l2") for name, peer in peers.items()}
        for name, run in runs.items():
            figures = f"{run.fooled:.0%}", float(run.distances.median()), round(run.calls), f"{run.seconds:.1f}"
            slower = run.seconds / runs["Flashover"].seconds
            harness.row(f"`{case.name}` ({len(case.labels)})", name, *figures, f"{slower:.1f}×")


if __name__ == "__main__":
    main()
