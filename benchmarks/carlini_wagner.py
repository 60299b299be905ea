"""Carlini-Wagner at 5 × 500 steps from c = 0.001 and rate 0.01, beside adv-lib and Foolbox."""

from benchmarks import harness, peers
from flashover.attacks import CarliniWagnerL2


def main() -> None:
    options = harness.arguments(__doc__, 200).parse_args()
    for number, whole in enumerate(harness.cases(options)):
        if not number:
            table = harness.Table(
                "distances",
                "carlini-wagner",
                "model (n)",
                "library",
                "fooled",
                "median L2",
                "calls",
                "seconds",
                "time / ours",
            )
        case = whole.correct_only()
        runs = {"Flashover": harness.run_ours(CarliniWagnerL2(), case)}
        runs["Flashover, no walk"] = harness.run_ours(CarliniWagnerL2(finish=False), case)
        runs |= {name: harness.run_peer(peer, case, "l2") for name, peer in peers.carlini_wagner(5, 500).items()}
        for name, run in runs.items():
            figures = f"{run.fooled:.0%}", float(run.distances.median()), round(run.calls), f"{run.seconds:.1f}"
            slower = run.seconds / runs["Flashover"].seconds
            table.add(case.title, name, *figures, f"{slower:.1f}×")


if __name__ == "__main__":
    main()
