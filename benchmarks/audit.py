"""Audit beside standard AutoAttack, and at its least effort beside MM3."""

from collections.abc import Iterator
from itertools import cycle

from matplotlib.figure import Figure

from benchmarks import harness, peers
from benchmarks.harness import Case, Run
from flashover.attacks import Audit

# Budgets that between a quarter and three quarters of the images survive.
BUDGETS = {
    "mnist_conv_small_nat": {"linf": 0.15, "l2": 1.5, "l1": 10},
    "mnist_cnn_a_adv": {"linf": 0.3, "l2": 1.5, "l1": 6},
    "mnist_fast_pgd": {"linf": 0.3, "l2": 1.5, "l1": 6},
    "mnist_trades": {"linf": 0.33, "l2": 2.0, "l1": 6},
    "cifar10_cnn_a_adv": {"linf": 2 / 255, "l2": 0.5, "l1": 6},
    "cifar10_resnet20": {"linf": 0.5 / 255, "l2": 0.08, "l1": 1},
    "mnist_dense_silu": {"linf": 0.17, "l2": 1.8, "l1": 12},
    "mnist_transformer": {"linf": 0.12, "l2": 1.3, "l1": 8},
    "cifar10_resnet8": {"linf": 3 / 255, "l2": 0.4, "l1": 5},
}
QUICK, EFFORTS = 0.1, (0.1, 1, 2, 5)
HARD_INSTANCES = {
    "mnist_cnn_a_adv": (
        *(273, 1729, 2113, 2318, 2745, 2769, 3343, 3468, 4311, 4547),
        *(4868, 7071, 7799, 8049, 8258, 8374, 8578, 8702, 9697, 9711),
    ),
    "cifar10_cnn_a_adv": (717, 8758, 8885),
}


def beside_peer(case: Case, eps: float, norm: str, quick: bool) -> tuple[Run, Run]:
    (peer,) = (peers.mm3 if quick else peers.autoattack)(eps, norm).values()
    return harness.run_ours(Audit(eps, norm, effort=QUICK if quick else 1), case), harness.run_peer(peer, case, norm)


def hard_instances(cases: Iterator[Case]) -> Iterator[list[object]]:
    for whole in cases:
        chosen = list(HARD_INSTANCES[whole.name])
        case = Case(whole.name, whole.model, whole.inputs[chosen], whole.labels[chosen])
        runs = [harness.run_ours(Audit(BUDGETS[case.name]["linf"], effort=effort), case) for effort in (1, 5, 20)]
        yield [case.title, *(f"{len(chosen) - run.standing} in {run.seconds:.0f} s" for run in runs)]


def plot_efforts(cases: list[Case]) -> None:
    figure = Figure(figsize=(4.2 * len(cases), 3.4), layout="constrained")
    for axes, case in zip(figure.subplots(1, len(cases), squeeze=False)[0], cases, strict=True):
        eps = BUDGETS[case.name]["linf"]
        runs = [harness.run_ours(Audit(eps, effort=effort), case) for effort in EFFORTS]
        axes.plot([run.seconds for run in runs], [run.standing for run in runs], marker="o", label="Audit, by effort")
        for effort, run in zip(EFFORTS, runs, strict=True):
            axes.annotate(str(effort), (run.seconds, run.standing), (3, 5), textcoords="offset points", size=8)
        others = {"APGD-CE": peers.apgd(eps, 100)["adv-lib"]} | peers.mm3(eps) | peers.autoattack(eps)
        for (name, peer), marker in zip(others.items(), cycle("s^D")):
            run = harness.run_peer(peer, case, "linf")
            axes.plot(run.seconds, run.standing, marker, label=name)
        title = f"{case.name}, L∞ {eps:.3g}"
        axes.set(xscale="log", xlabel="seconds", ylabel=f"standing, of {len(case.labels)}", title=title)
        axes.margins(0.12)
        axes.yaxis.get_major_locator().set_params(integer=True)
        axes.grid(alpha=0.3)
    figure.axes[0].legend(fontsize="small")
    figure.savefig(harness.RESULTS / "efforts.png")


def main() -> None:
    parser = harness.arguments(__doc__, 200)
    parser.add_argument("--norms", default="linf,l2")
    parser.add_argument("--eps", type=float, help="in place of the model's usual budgets")
    parser.add_argument("--part", choices=("autoattack", "mm3", "hard", "plot"), default="autoattack")
    parser.add_argument("--table", help="the name of the table to write; by default the part's")
    options, speedups = parser.parse_args(), []

    def rows() -> Iterator[list[object]]:
        for case in harness.cases(options):
            for norm in options.norms.split(","):
                eps = options.eps or BUDGETS[case.name][norm]
                ours, theirs = beside_peer(case, eps, norm, quick=options.part == "mm3")
                speedups.append(theirs.seconds / ours.seconds)
                times = f"{ours.seconds:.1f}", f"{theirs.seconds:.1f}", f"{speedups[-1]:.1f}×"
                yield [case.title, f"{norm} {eps:.3g}", ours.standing, theirs.standing, round(ours.calls), *times]

    if options.part == "plot":
        plot_efforts(list(harness.cases(options)))
    elif options.part == "hard":
        options.models, options.last = [f"{name}:10000" for name in HARD_INSTANCES], False
        columns = "Model (n)", "Broken at effort 1", "At 5", "At 20"
        harness.table("audit", "hard", columns, hard_instances(harness.cases(options)))
    else:
        peer = "MM3" if options.part == "mm3" else "AutoAttack"
        columns = "Model (n)", "Budget", "Audit leaves", f"{peer} leaves", "Calls", "Seconds", "Its seconds", "Speed-up"
        harness.table("audit", options.table or options.part, columns, rows(), lambda: harness.mean_speedup(speedups))


if __name__ == "__main__":
    main()
