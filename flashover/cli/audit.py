"""`flashover audit`: from a model and data to figures and a page, with no config."""

import argparse
from dataclasses import fields
from pathlib import Path
from typing import Any

from flashover.cli import suggestion
from flashover.cli.report import add_gate, check_worst_cases, number
from flashover.errors import InputError, require

_EXAMPLES = """examples:
  flashover audit timm/resnet18.a1_in1k photos --eps 4/255
  flashover audit last.ckpt MNIST --eps 1.5 --norm l2
  flashover audit "nets.py:Net(depth=20)" CIFAR10 --weights net.pt --mean .49 .48 .45 --std .25 .24 .26 --eps 8/255"""


def _options(command: str, arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        f"flashover {command}",
        usage="%(prog)s MODEL DATA [--eps EPS] [options]",
        description="Finds a model's robust accuracy at a budget and its curve over all budgets, and writes a page.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="a hub name (timm/..., torchvision/...), a checkpoint, or file.py:Name")
    add(
        "data",
        metavar="DATA",
        help="a folder of images, a file, or MNIST, FashionMNIST, CIFAR10, CIFAR100 or MNISTSample",
    )
    add("--eps", type=number, help="the budget, such as 8/255; without it there is only the curve")
    add("--norm", type=str.lower, default="linf", help="linf (the default), l2, l1 or l0")
    goals = "what counts as fooled: TopK, MultiLabel, Segmentation or Embedding, as in `--goal TopK k=3`"
    add("--goal", nargs="+", metavar=("NAME", "SETTING=VALUE"), help=goals)
    add("--effort", type=float, default=1.0, help="0.1 for a quick check, 2 or more for a thorough one (1)")
    add("--max_samples", type=int, default=1000, metavar="N", help="attack only the first samples (1000)")
    add("--curve_samples", type=int, metavar="N", help="those for the curve (200, or 8 for a large model on a CPU)")
    add("--autoattack", action="store_true", help="also run AutoAttack; needs flashover[autoattack]")
    add("--out", default="audit", metavar="FOLDER", help="for the page and the records (audit)")
    add("--name", help="what the page calls the model")
    add("--data_name", metavar="NAME", help="what it calls the data")
    add("--save_examples", action="store_true", help="save the examples as safetensors")
    add_gate(parser)
    add = parser.add_argument_group("the model").add_argument
    add("--weights", metavar="FILE", help="a state dict, training checkpoint or safetensors file")
    add("--mean", type=number, nargs="+", help="for a model that takes normalised images: each channel's mean")
    add("--std", type=number, nargs="+", help="and its standard deviation")
    add("--device", help="by default a GPU, if there is one")
    add("--trust", action="append", default=[], metavar="CLASS", help="a class that the checkpoint may import")
    add("--allow_chance_accuracy", action="store_true", help="go on with a model that only guesses")
    add = parser.add_argument_group("the data").add_argument
    add("--root", metavar="FOLDER", help="where a named data set is, or is downloaded to (data)")
    add("--size", type=int, help="the side to scale and crop images to, if the model does not say")
    add("--channels", type=int, help="1 for grey images, if the model does not say")
    add("--classes", nargs="+", metavar="NAME", help="the class of each output in order, if the model does not say")
    add("--label", metavar="COLUMN", help="a CSV file's column of classes")
    add("--bounds", type=number, nargs=2, metavar=("LOW", "HIGH"), help="the range of an input (0 1)")
    return parser.parse_args(arguments)


def _goal(name: str, *settings: str) -> Any:
    from flashover import goals

    kinds = {kind.lower(): getattr(goals, kind) for kind in goals.__all__ if kind != "Goal"}
    require(name.lower() in kinds, f"There is no goal {name!r}.{suggestion(name.lower(), list(kinds))}")
    kind, given = kinds[name.lower()], {}
    defaults = {setting.name: setting.default for setting in fields(kind)}
    for key, _, value in (setting.partition("=") for setting in settings):
        require(key in defaults, f"{kind.__name__} takes {', '.join(defaults) or 'no settings'}, and not {key!r}.")
        wanted: Any = type(defaults[key])
        try:
            given[key] = {"true": True, "false": False}[value.lower()] if wanted is bool else wanted(value)
        except (KeyError, ValueError):
            raise InputError(f"Write the goal's {key} as in {key}={defaults[key]}, not {key}={value}.") from None
    return kind(**given)


def run(command: str, arguments: list[str]) -> None:
    options = vars(_options(command, arguments))
    require(options["eps"] is not None or not options["autoattack"], "--autoattack needs --eps.")
    least = options.pop("min_robust_accuracy")
    require(options["eps"] is not None or least is None, "--min_robust_accuracy needs --eps.")

    from flashover.attacks import AutoAttack
    from flashover.auditing import audit, best_device
    from flashover.datamodules.sources import open_data
    from flashover.networks.sources import open_model
    from flashover.reports.page import Report

    def taken(*names: str) -> dict[str, Any]:
        return {name: value for name in names if (value := options.pop(name)) is not None}

    options["goal"] = goal = options["goal"] and _goal(*options["goal"])
    source, threat = options.pop("model"), taken("bounds", "goal")
    data = open_data(options.pop("data"), goal, **taken("root", "size", "channels", "classes", "label"))
    further = [AutoAttack(options["eps"], options["norm"], **threat)] if options.pop("autoattack") else []
    model = open_model(source, **taken("weights", "trust"), normalisation_given=options["mean"] is not None)
    options |= {"name": options["name"] or source, "device": options["device"] or best_device()}
    found = audit(model, data, attacks=further, **threat, **options)
    print(f"{found}\n\nReport: {found.report(Path(found.folder, 'report.html'))}")
    if least is not None:
        check_worst_cases(Report([found.folder]), least, asked=True)
