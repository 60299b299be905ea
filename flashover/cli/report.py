"""`flashover report`: a page and a JSON summary from the records of one run or several."""

import argparse
import json
from fractions import Fraction
from pathlib import Path

from flashover.errors import require
from flashover.files import replacing


def _number(text: str) -> float:
    return float(Fraction(text))


def run(command: str, arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(f"flashover {command}", description="Makes one HTML page from stored records.")
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN_DIR", help="folders to search for records")
    parser.add_argument("--out", type=Path, help="the page; by default report.html in the first folder")
    parser.add_argument("--eps", type=_number, help="take worst cases at this budget, in place of the attacks' own")
    parser.add_argument(
        "--min_robust_accuracy",
        type=_number,
        metavar="SHARE",
        help="exit with status 1 if any worst case is below this",
    )
    options = parser.parse_args(arguments)
    least = options.min_robust_accuracy
    require(least is None or 0 <= least <= 1, "--min_robust_accuracy is a share between 0 and 1, such as 0.45.")

    from flashover.reports.page import Report, budget_name

    report, page = Report(options.runs, options.eps), options.out or options.runs[0] / "report.html"
    require(page.suffix == ".html", "--out must end in .html.")
    summary = json.dumps(report.summary(), indent=1, allow_nan=False)
    for path, text in ((page, report.html()), (page.with_suffix(".json"), summary)):
        with replacing(path) as draft:
            draft.write_text(text, encoding="utf-8")
    worst = [(found.title, *case) for found in report.evaluations for case in report.worst_cases(found)]
    for title, budget, held in worst:
        print(f"{title}, worst case at {budget_name(budget)}: {held}")
    print(f"Report: {page}\nSummary: {page.with_suffix('.json')}")
    if least is not None:
        require(
            report.evaluations and all(map(report.worst_cases, report.evaluations)),
            "Some records have no budget to hold against the threshold. Give an --eps that their attacks searched.",
        )
        if not all(held.value >= least for _, _, held in worst):
            print(f"Robust accuracy is below {least:.1%}.")
            raise SystemExit(1)
