"""MinimumNorm beside adv-lib's minimum-norm attacks at 1,000 steps."""

import math
from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks import harness, peers
from flashover.attacks import MinimumNorm


def plot_against_time(case: harness.Case, path: Path) -> None:
    runs = {"MinimumNorm": [harness.run_ours(MinimumNorm(effort=effort), case) for effort in (0.25, 0.5, 1, 2, 4, 8)]}
    for name in peers.minimum_norm("l2", 1):
        runs[name] = [
            harness.run_peer(peers.minimum_norm("l2", steps)[name], case, "l2") for steps in (30, 100, 300, 1000)
        ]
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for name, series in runs.items():
        points = [(run.seconds, float(run.distances.mean())) for run in series if run.fooled == 1]
        if points:
            axes.plot(*zip(*points, strict=True), marker="o", label=name)
    least = min(float(run.distances.mean()) for series in runs.values() for run in series)
    title = f"{case.name}, {len(case.labels)} images; runs that fooled every one"
    axes.set(xscale="log", xlabel="seconds", ylabel="mean L2 distance", ylim=(0.99 * least, 1.2 * least), title=title)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path)


def main() -> None:
    parser = harness.arguments(__doc__, 200)
    parser.add_argument("--settings", default="l2,linf,l1,8-bit")
    parser.add_argument("--plot", type=Path, help="only draw distance against time, for the first model")
    options = parser.parse_args()
    speedups = defaultdict(list)
    for number, whole in enumerate(harness.cases(options)):
        case = whole.correct_only()
        if options.plot:
            plot_against_time(case, options.plot)
            return
        if not number:
            ours = "fooled", "mean distance", "calls", "seconds"
            harness.header("model (n)", "norm", *ours, "best peer", "ours / best", "fastest peer, seconds", "speed-up")
        for setting in options.settings.split(","):
            norm, levels = ("l2", 256) if setting == "8-bit" else (setting, None)
            run = harness.run_ours(MinimumNorm(norm, levels=levels), case)
            rivals = {
                name: harness.run_peer(peer, case, norm) for name, peer in peers.minimum_norm(setting, 1000).items()
            }
            # A peer's failures count at our distance, which flatters it.
            means = {
                n: float(r.distances.where(r.distances < math.inf, run.distances).mean()) for n, r in rivals.items()
            }
            complete = [name for name in rivals if rivals[name].fooled == 1] or list(rivals)
            best, fastest = min(complete, key=means.__getitem__), min(rival.seconds for rival in rivals.values())
            mean = float(run.distances.mean())
            speedups[setting].append(fastest / run.seconds)
            harness.row(
                *(f"`{case.name}` ({len(case.labels)})", setting, f"{run.fooled:.0%}", mean, round(run.calls)),
                *(f"{run.seconds:.2f}", f"{best} {means[best]:.4g}", f"{mean / means[best]:.3f}", f"{fastest:.1f}"),
                f"{fastest / run.seconds:.1f}×",
            )
    print("\nGeometric mean speed-up:", {name: harness.geometric_mean(values) for name, values in speedups.items()})


if __name__ == "__main__":
    main()
