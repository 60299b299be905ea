"""`flashover report`: a page and a JSON summary from the records of one run or several."""

import argparse
import sys
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import TYPE_CHECKING

from flashover.errors import require
from flashover.files import local_path, replacing

if TYPE_CHECKING:
    from flashover.reports.page import Report

_SUFFIXES = {".html": "html", ".tex": "latex", ".md": "markdown", ".csv": "csv"}


def number(text: str) -> float:
    try:
        return float(Fraction(text))
    except (ZeroDivisionError, OverflowError) as error:
        raise ValueError(text) from error


def budget(text: str) -> tuple[str, float]:
    norm, _, size = text.rpartition("=")
    return norm.lower(), number(size)


def share(text: str) -> float:
    if not 0 <= (value := number(text)) <= 1:
        raise argparse.ArgumentTypeError("give a share between 0 and 1, such as 0.45")
    return value


def add_gate(parser: argparse.ArgumentParser) -> None:
    gate = "exit with status 1 if any worst case is below this, and 2 if one is missing or unreliable"
    parser.add_argument("--min_robust_accuracy", type=share, metavar="SHARE", help=gate)


def _options(command: str, arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        f"flashover {command}", description="Makes a page, or a table for a paper, from stored records."
    )
    parser.add_argument("runs", nargs="+", metavar="RUN_DIR", help="folders to search for records")
    parser.add_argument("--format", choices=_SUFFIXES.values(), help="the page, or only its table of models")
    parser.add_argument("--out", help="by default a page is report.html in the first folder, and a table is printed")
    parser.add_argument("--figures", choices=["pdf", "svg", "png"], help="also saves the plot of all the models")
    parser.add_argument("--name", action="append", default=[], help="what to call a model; once for each folder")
    parser.add_argument("--data_name", metavar="NAME", help="what to call the data")
    parser.add_argument(
        "--eps",
        type=budget,
        action="append",
        default=[],
        metavar="[NORM=]EPS",
        help="take worst cases at this budget, in place of the attacks' own; give it once for each norm",
    )
    add_gate(parser)
    return parser.parse_args(arguments)


def run(command: str, arguments: list[str]) -> None:
    options = _options(command, arguments)
    least, runs, budgets = options.min_robust_accuracy, list(map(local_path, options.runs)), dict(options.eps)
    page = local_path(options.out or runs[0] / "report.html")
    style = options.format or _SUFFIXES.get(page.suffix)
    fits = not options.out or (page.suffix in _SUFFIXES and _SUFFIXES[page.suffix] == style)
    require(fits, f"--out must end in the suffix of its format: {', '.join(_SUFFIXES)}.")
    require(all(size >= 0 for size in budgets.values()), "--eps must be zero or more.")
    one_each = len(budgets) == len(options.eps) and ("" not in budgets or len(budgets) == 1)
    require(one_each, "Give --eps once, or once for each norm, as in `--eps linf=8/255 --eps l2=0.5`.")

    from flashover.reports.page import Report

    report = Report(runs, budgets.get("", budgets or None), options.name, options.data_name)
    # A table that is printed has the standard output to itself.
    tell = partial(print, file=sys.stdout if style == "html" or options.out else sys.stderr)
    tell(report.text())
    if style == "html":
        report.write(page)
        tell(f"Report: {page}\nSummary: {page.with_suffix('.json')}")
    else:
        require(report.evaluations, "There are no attacks' records to make a table of.")
        if options.out:
            with replacing(page) as draft:
                draft.write_text(report.table.text(str(style)), encoding="utf-8")
            tell(f"Table: {page}")
        else:
            print(report.table.text(str(style)), end="")
    if options.figures:
        from flashover.reports import plots

        for name, chart in report.charts().items():
            plots.save(plots.accuracy_curves(chart), path := page.with_name(f"{page.stem}_{name}.{options.figures}"))
            tell(f"Figure: {path}")

    check_worst_cases(report, least, bool(budgets), tell)


def check_worst_cases(report: "Report", least: float | None, asked: bool, tell: Callable[[str], None] = print) -> None:
    """The gate. `asked` says that the user named budgets, so that having no worst case is an error without it too."""
    worst = [case for cases in report.worst_cases.values() for case in cases]
    if least is not None and any(case.robust_accuracy.value < least for case in worst):
        tell(f"Robust accuracy is below {least:.1%}.")
        raise SystemExit(1)
    complete = worst and all(report.worst_cases.values()) and not any(report.unsearched.values())
    require(
        complete or (least is None and (worst or not asked)),
        "Some records have no worst case. An attack with a budget speaks for that budget alone, and one without needs "
        "--eps. Attack at the budget that you mean, or use MinimumNorm.",
    )
    require(
        least is None or all(case.reliable for case in worst),
        "A worst case rests on targeted or failed attacks alone, which cannot show that a model is robust. "
        "Add an untargeted attack at that budget, such as Audit.",
    )
