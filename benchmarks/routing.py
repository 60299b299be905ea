"""Models that route each sample: Audit beside AutoAttack, and MinimumNorm beside the best of four peers."""

from collections.abc import Iterator

from benchmarks import harness, held_out, peers
from benchmarks.minimum_norm import compared
from flashover.attacks import Audit

BUDGETS = {"linf": 0.1, "l2": 1.3}


def main() -> None:
    options = harness.arguments(__doc__, 100).parse_args()
    options.models = options.models or list(held_out.ROUTED)

    def rows() -> Iterator[list[object]]:
        for case in harness.cases(options):
            cells: list[object] = [case.title]
            for norm, eps in BUDGETS.items():
                theirs = harness.run_peer(peers.autoattack(eps, norm)["AutoAttack"], case, norm)
                runs = harness.run_ours(Audit(eps, norm), case), theirs
                cells += [f"{run.standing} in {run.seconds:.0f} s" for run in runs]
            yield [*cells, compared(case.correct_only(), "l2")[0][1]]

    columns = [f"{attack}, {norm} {eps}" for norm, eps in BUDGETS.items() for attack in ("Audit", "AutoAttack")]
    harness.table("defences", "routing", ["Model (n)", *columns, "MinimumNorm's mean ratio"], rows())


if __name__ == "__main__":
    main()
