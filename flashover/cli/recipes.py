"""The recipes that ship in the package."""

import argparse
from pathlib import Path

from flashover.cli import suggestion
from flashover.errors import require

_FOLDER = Path(__file__).parent.parent / "configs"


def shipped() -> dict[str, Path]:
    return {path.relative_to(_FOLDER).with_suffix("").as_posix(): path for path in sorted(_FOLDER.rglob("*.yaml"))}


def config_file(name: str) -> Path:
    """The file at `name`, or else the shipped recipe of that name."""
    if Path(name).is_file():
        return Path(name)
    recipes, name = shipped(), name.removesuffix(".yaml")
    require(name in recipes, f"There is no file or recipe named {name}.{suggestion(name, list(recipes))}")
    return recipes[name]


def run(command: str, arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(f"flashover {command}", description="Lists the shipped recipes, or prints one.")
    parser.add_argument("name", nargs="?")
    name = parser.parse_args(arguments).name
    if name is not None:
        print(config_file(name).read_text(encoding="utf-8"), end="")
        return
    for name, path in shipped().items():
        print(f"{name:<30}{path.read_text(encoding='utf-8').splitlines()[0].removeprefix('# ')}")
