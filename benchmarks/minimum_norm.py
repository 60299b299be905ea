"""MinimumNorm beside adv-lib's minimum-norm attacks at 1,000 steps."""

from pathlib import Path

import torch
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


def compared(case: harness.Case, setting: str) -> tuple[list[object], float]:
    """A row of the table, and the speed-up over all the peers together."""
    norm, levels = ("l2", 256) if setting == "8-bit" else (setting, None)
    run = harness.run_ours(MinimumNorm(norm, levels=levels), case)
    rivals = [harness.run_peer(peer, case, norm) for peer in peers.minimum_norm(setting, 1000).values()]
    # A sample that every peer fails on counts at our distance, which flatters them.
    best = torch.stack([rival.distances for rival in rivals]).amin(0)
    ratios = run.distances / best.where(best.isfinite(), run.distances)
    fastest, together = (pick(rival.seconds for rival in rivals) / run.seconds for pick in (min, sum))
    strength = f"{ratios.mean():.3f}", f"{(ratios <= 1.02).float().mean():.0%}", f"{ratios.max():.2f}"
    speed = round(run.calls), f"{run.seconds:.2f}", f"{fastest:.1f}×", f"{together:.0f}×"
    return [case.title, *strength, *speed], together


def main() -> None:
    parser = harness.arguments(__doc__, 200)
    parser.add_argument("--setting", choices=("l2", "linf", "l1", "8-bit"), default="l2")
    parser.add_argument("--plot", type=Path, help="only draw distance against time, for the first model")
    options = parser.parse_args()
    cases = (whole.correct_only() for whole in harness.cases(options))
    if options.plot:
        plot_against_time(next(cases), options.plot)
        return
    columns = "Mean ratio", "Within 2%", "Worst ratio", "Calls", "Seconds", "Over the fastest", "Over all together"
    table, speedups = harness.Table("distances", options.setting, "Model (n)", *columns), []
    for case in cases:
        cells, speedup = compared(case, options.setting)
        table.add(*cells)
        speedups.append(speedup)
    table.end(harness.mean_speedup(speedups))


if __name__ == "__main__":
    main()
