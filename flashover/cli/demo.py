"""`flashover demo`: the main job from end to end, on the sample of MNIST that ships in the package."""

import argparse
from pathlib import Path

from flashover.files import local_path, new_folder


def run(command: str, arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(f"flashover {command}", description="Trains a small victim and attacks it.")
    parser.add_argument("--out", default="flashover_demo", help="the folder for everything it writes")
    folder = local_path(parser.parse_args(arguments).out)

    from flashover.callbacks import LastCheckpoint
    from flashover.cli import trainer
    from flashover.reports.page import Report

    where = [f"--trainer.default_root_dir={new_folder(folder)}", "--trainer.devices=1"]
    print("Training a small network on 5,000 MNIST digits...", flush=True)
    fitted = trainer.run("fit", ["--config=demo/victim", *where])
    checkpoint = next(c.path for c in fitted.trainer.checkpoint_callbacks if isinstance(c, LastCheckpoint))
    print("\nAttacking it on digits that it has not seen...", flush=True)
    tested = trainer.run("test", ["--config=demo/attacks", f"--ckpt_path={checkpoint}", *where])
    root = Path(tested.trainer.default_root_dir)
    (report := Report([root])).write(page := root / "report.html")
    print(f"Checkpoint: {checkpoint}\n\n{report.text()}\n\nOpen the report in a browser: {page}")
