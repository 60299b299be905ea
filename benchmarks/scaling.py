"""How the time and memory of `flashover test` grow with the number of samples."""

import argparse
import os
import subprocess
import sys
import tempfile

from benchmarks import harness


def main() -> None:
    parser = argparse.ArgumentParser(description=f"{__doc__} Every other option goes to that command.")
    parser.add_argument("--samples", type=int, nargs="+", default=[1, 1000, 10_000])
    options, passed_on = parser.parse_known_args()
    harness.header("samples", "seconds", "peak memory, MB")
    for count in options.samples:
        with tempfile.TemporaryDirectory() as root:
            command = [sys.executable, "-m", "flashover", "test", *passed_on, f"--trainer.default_root_dir={root}"]
            process = subprocess.Popen([*command, f"--max_samples={count}"], stdout=subprocess.DEVNULL)
            (_, status, usage), seconds = harness.timed(lambda: os.wait4(process.pid, 0))  # noqa: B023
        assert status == 0
        harness.row(count, f"{seconds:.1f}", usage.ru_maxrss // 1024)


if __name__ == "__main__":
    main()
