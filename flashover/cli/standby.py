"""Starting the other ranks early, so that their seconds of imports pass beside the first rank's and not after them."""

import atexit
import json
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

_MARK = "FLASHOVER_STANDBY"
# Under these, something else has started the ranks.
_LAUNCHED = ("LOCAL_RANK", "SLURM_NTASKS", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "JSM_NAMESPACE_RANK")
_waiting: dict[str, "subprocess.Popen[str]"] = {}


def start(arguments: Sequence[str]) -> None:
    """Runs this same command for each further rank that it asks for. A wrong guess costs only time."""
    counts = re.findall(r"--trainer\.devices[= ](\d+)(?= |$)", " ".join(arguments))
    if not counts or int(counts[-1]) > (os.cpu_count() or 1) or any(name in os.environ for name in _LAUNCHED):
        return
    atexit.register(_dismiss)
    for rank in map(str, range(1, int(counts[-1]))):
        environment = os.environ | {_MARK: "1", "LOCAL_RANK": rank}
        command = [sys.executable, *sys.orig_argv[1:]]
        _waiting[rank] = subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, text=True)


def wait_to_be_called() -> None:
    if os.environ.pop(_MARK, None):
        if not (environment := sys.stdin.read()):
            raise SystemExit
        os.environ.update(json.loads(environment))


def call(command: Sequence[str], env: dict[str, str], **options: Any) -> "subprocess.Popen[Any]":
    """As `subprocess.Popen`, but takes the process that is waiting for that rank if there is one."""
    process = _waiting.pop(env["LOCAL_RANK"], None)
    if process is None or process.stdin is None or process.poll() is not None:
        return subprocess.Popen(command, env=env, **options)
    with process.stdin as orders:
        json.dump(env, orders)
    return process


def _dismiss() -> None:
    for process in _waiting.values():
        process.kill()
        process.wait()
