"""From what the user typed to what the parser is given."""

from flashover.cli import parsing
from flashover.cli.recipes import config_file
from flashover.cli.stored import stored_options


def expanded(command: str, arguments: list[str]) -> tuple[list[str], set[str]]:
    """The arguments as the parser needs them, and the classes that they name.

    The checkpoint's settings come first, recipes become paths, and 8/255 a number.
    """
    given = [("--config" if option == "-c" else option, value) for option, value in parsing.options(arguments)]
    given = [(o, str(config_file(v)) if o == "--config" and v and v[0] != "{" else v) for o, v in given]
    checkpoint, typed, trust = None, [option for option, _ in given], set()
    for option, value in given:
        if option == "--config" and value:
            config = parsing.read_config(value)
            checkpoint = config.get("ckpt_path") or checkpoint
            trust |= parsing.classes_named("", config)
            typed += ["--data"] if "class_path" in (config.get("data") or {}) else []
        elif option == "--ckpt_path":
            checkpoint = value
        else:
            trust |= parsing.classes_named(option, value)
    first = [] if checkpoint is None else stored_options(checkpoint, command, typed, sorted(trust))
    if not first and "--model" not in typed:
        first = ["--model=flashover.lightning_modules.Victim"]
    if any(option.startswith("--attacks") for option in typed):
        first = [option for option in first if not option.startswith("--attacks")]
    return [command, *first, *(parsing.joined(option, value) for option, value in given)], trust
