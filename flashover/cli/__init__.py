"""The `flashover` command. Nothing heavy is imported until a command needs it."""

import difflib
import gc
import importlib
import io
import os
import sys
from collections.abc import Sequence
from types import ModuleType

from flashover import __version__
from flashover.cli import standby
from flashover.cli.help import short_help
from flashover.errors import InputError

# Each command's module, and its line of help.
COMMANDS = {
    "audit": ("audit", "from a model and data to robust accuracy, its curve and a page"),
    "demo": ("demo", "train a small victim and attack it; needs no network"),
    "fit": ("trainer", "train a victim, a copy of one, or an AdvExGAN"),
    "validate": ("trainer", "evaluate and attack a model on the validation data"),
    "test": ("trainer", "evaluate and attack a model on the test data"),
    "curve": ("curve", "extract a victim at several budgets, for each kind of answer"),
    "transfer": ("transfer", "the matrix of generators and source models against target models"),
    "report": ("report", "a page, or a table for a paper, from the records of runs"),
    "batch-size": ("batch_size", "find the largest batch that fits; takes the options of test"),
    "doctor": ("doctor", "check the fast path against the plain one on this machine"),
    "recipes": ("recipes", "list the recipes that --config takes by name"),
}


def usage() -> str:
    commands = "\n".join(f"  {name:<12}{summary}" for name, (_, summary) in COMMANDS.items())
    return (
        "usage: flashover COMMAND [options]\n\nMeasures how easily a model is fooled or copied.\n\n"
        f"{commands}\n\n`flashover COMMAND --help` lists a command's options, and `flashover --version` the version."
    )


def main(argv: Sequence[str] | None = None) -> None:
    command, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if command in ("-h", "--help", "--version"):
        print(f"flashover {__version__}" if command == "--version" else usage())
        return
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a pipe on Windows cannot take ∞, or every class name
    try:
        if command not in COMMANDS:
            raise InputError(f"There is no command {command!r}.{suggestion(command, list(COMMANDS))}")
        if COMMANDS[command][0] == "trainer" and {"-h", "--help"} & set(arguments):
            print(short_help(command))
            return
        if argv is None and not sys.stderr.isatty():
            os.environ.setdefault("TQDM_DISABLE", "1")  # other libraries' bars, which would litter a log file
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())  # for the classes that a user names
        if argv is None and COMMANDS[command][0] == "trainer":
            standby.start(arguments)
        load = _import_for_good if argv is None else importlib.import_module
        module = load(f"flashover.cli.{COMMANDS[command][0]}")
        standby.wait_to_be_called()
        module.run(command, arguments)
    except Exception as error:
        cause = _users_fault(error)
        if cause is None:
            raise
        print(f"flashover: error: {cause}", file=sys.stderr)
        raise SystemExit(2) from None


def _import_for_good(name: str) -> ModuleType:
    """Keeps the garbage collector off the million objects that the imports make, which saves a third of a short run."""
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        gc.freeze()
        gc.enable()


def suggestion(given: str, known: list[str]) -> str:
    close = difflib.get_close_matches(given, known, 1)
    return f" Did you mean {close[0]}?" if close else f" There are: {', '.join(known)}."


def _users_fault(error: BaseException | None) -> BaseException | None:
    """The error in a chain that the user can put right, since the parser wraps what a constructor raises."""
    while error is not None:
        if isinstance(error, InputError | OSError) or type(error).__name__ == "MisconfigurationException":
            return error
        error = error.__cause__
    return None
