"""Audit beside standard AutoAttack and MinimumNorm: at three budgets in L∞, and one in L2."""

from benchmarks import harness, peers
from flashover.attacks import Audit, MinimumNorm

# From where most images stand to where few do.
BUDGETS = {
    "mnist_conv_small_nat": {"linf": (0.1, 0.15, 0.2), "l2": (1.5,)},
    "mnist_cnn_a_adv": {"linf": (0.2, 0.3, 0.35), "l2": (1.5,)},
    "mnist_fast_pgd": {"linf": (0.2, 0.3, 0.32), "l2": (1.5,)},
    "mnist_trades": {"linf": (0.3, 0.33, 0.36), "l2": (2.0,)},
    "cifar10_cnn_a_adv": {"linf": (2 / 255, 4 / 255, 8 / 255), "l2": (0.5,)},
    "cifar10_resnet20": {"linf": (0.5 / 255, 1 / 255, 2 / 255), "l2": (0.15,)},
}


def main() -> None:
    parser = harness.arguments(__doc__, 200)
    parser.add_argument("--norm", choices=("linf", "l2", "l1"), help="by default the first two; l1 needs --eps")
    parser.add_argument("--eps", type=float, help="with --norm, in place of the model's usual budgets")
    parser.add_argument("--alone", action="store_true", help="leave the others out")
    options = parser.parse_args()
    speedups = []
    for number, case in enumerate(harness.cases(options)):
        if not number:
            others = () if options.alone else ("MinimumNorm", "AutoAttack", "its seconds", "speed-up")
            harness.header("model (n)", "budget", "Audit", "calls", "seconds", *others)
        usual = BUDGETS.get(case.name, {"linf": (0.3 if case.name.startswith("mnist") else 2 / 255,)})
        for norm in [options.norm] if options.norm else usual:
            least = None if options.alone else harness.run_ours(MinimumNorm(norm), case).distances
            for eps in [options.eps] if options.eps else usual[norm]:
                ours = harness.run_ours(Audit(eps, norm), case)
                cells = [ours.standing, round(ours.calls), f"{ours.seconds:.1f}"]
                if least is not None:
                    theirs = harness.run_peer(peers.autoattack(eps, norm)["AutoAttack"], case, norm)
                    speedups.append(theirs.seconds / ours.seconds)
                    cells += [
                        int((least > eps).sum()),
                        theirs.standing,
                        f"{theirs.seconds:.1f}",
                        f"{speedups[-1]:.1f}×",
                    ]
                harness.row(f"`{case.name}` ({len(case.labels)})", f"{norm} {eps:.3g}", *cells)
    if speedups:
        print("\nGeometric mean speed-up:", harness.geometric_mean(speedups))


if __name__ == "__main__":
    main()
