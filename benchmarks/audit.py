"""Audit beside standard AutoAttack, in L∞ at each model's usual budget."""

from benchmarks import harness, peers
from flashover.attacks import Audit


def main() -> None:
    parser = harness.arguments(__doc__, 200)
    parser.add_argument("--norm", default="linf")
    parser.add_argument("--eps", type=float, help="by default 0.3 for MNIST and 2/255 for CIFAR-10")
    parser.add_argument("--alone", action="store_true", help="leave AutoAttack out")
    options = parser.parse_args()
    speedups = []
    for number, case in enumerate(harness.cases(options)):
        if not number:
            figures = "standing", "calls", "seconds"
            theirs = () if options.alone else (*(f"AutoAttack {figure}" for figure in figures), "speed-up")
            harness.header("model (n)", "ε", *figures, *theirs)
        eps = options.eps or (0.3 if case.name.startswith("mnist") else 2 / 255)
        runs = [harness.run_ours(Audit(eps, options.norm), case)]
        if not options.alone:
            runs.append(harness.run_peer(peers.autoattack(eps, options.norm)["AutoAttack"], case, options.norm))
        cells = [c for r in runs for c in (int(r.distances.isinf().sum()), round(r.calls), f"{r.seconds:.2f}")]
        if not options.alone:
            speedups.append(runs[1].seconds / runs[0].seconds)
            cells.append(f"{speedups[-1]:.1f}×")
        harness.row(f"`{case.name}` ({len(case.labels)})", eps, *cells)
    if speedups:
        print("\nGeometric mean speed-up:", harness.geometric_mean(speedups))


if __name__ == "__main__":
    main()
