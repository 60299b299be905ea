"""`flashover curve`: one extraction for each budget and kind of answer, drawn together."""

import argparse
from itertools import groupby

from torch.utils.tensorboard import SummaryWriter

from flashover.cli import trainer
from flashover.evaluation.extraction import find_extractions
from flashover.evaluation.spreadsheets import write_csv
from flashover.files import local_path, new_folder
from flashover.reports.extraction import MEASURES, extraction_curves, extraction_rows
from flashover.reports.plots import publish
from flashover.reports.tables import aligned


def run(command: str, arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        f"flashover {command}",
        description="Extracts a victim at several budgets. Every other option goes to `flashover fit`.",
        allow_abbrev=False,
    )
    parser.add_argument("--budgets", type=int, nargs="+", default=[250, 500, 1000, 2000])
    kinds = ["probabilities", "top_k", "rounded", "label"]
    parser.add_argument("--answers", nargs="+", choices=kinds, default=kinds)
    parser.add_argument("--trainer.default_root_dir", dest="root", default=".")
    options, shared = parser.parse_known_args(arguments)
    root = local_path(options.root)

    if not any(argument.startswith("--model.cache") for argument in shared):
        shared.append(f"--model.cache={root / 'query_cache'}")
    folder = new_folder(root / "curve")
    for answer in options.answers:
        for budget in options.budgets:
            print(f"\n{answer}, {budget} queries", flush=True)
            last = [f"--model.answer={answer}", f"--model.budget={budget}", "--trainer.devices=1"]
            where = f"--trainer.default_root_dir={folder / f'{answer}_{budget}'}"
            trainer.run("fit", [*shared, *last, where]).test_after_fit()

    records = sorted(find_extractions(folder), key=lambda record: (record.answer, record.queries))
    for answer, of_answer in groupby(records, lambda record: record.answer):
        # One file for each line, since TensorBoard orders files of the same second as text.
        with SummaryWriter(str(folder / "by_budget" / answer)) as board:
            for record in of_answer:
                for measure, found in record.shares.items():
                    board.add_scalar(f"by_budget/{measure}", found.value, record.queries)
    with SummaryWriter(str(folder / "by_budget")) as board:
        publish(extraction_curves(records), folder / "curve.png", [board], "by_budget/curves", 0)
    rows = [{"answer": r.answer, "queries": r.queries, **{k: v.value for k, v in r.shares.items()}} for r in records]
    write_csv(folder / "curve.csv", ["answer", "queries", *MEASURES], rows)
    print(f"\n{aligned(extraction_rows(records))}\n\ncurve.png, curve.csv and TensorBoard logs: {folder}")
