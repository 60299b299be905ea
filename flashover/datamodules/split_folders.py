"""Telling a folder of splits from a folder of classes, one of which may well be called `train` or `valid`."""

from collections.abc import Sequence
from pathlib import Path

from flashover.errors import require
from flashover.files import subfolders

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def split_folders(root: Path, class_names: Sequence[str]) -> dict[str, Path]:
    """The root's `train`, `val` and `test` folders, under any of their usual names; none if it holds classes."""
    inside = {folder: {each.name for each in subfolders(folder)} for folder in subfolders(root)}
    named = [folder for folder in inside if _split_of(folder) and folder.name not in class_names]
    splits = {str(_split_of(folder)): folder for folder in named}
    # A split holds class folders, where a class holds images.
    if not any(inside[folder] for folder in named) and (len(named) < len(inside) or len(splits) < len(named)):
        return {}
    require(len(splits) == len(named), f"{root} has two folders for one split: {', '.join(f.name for f in named)}.")
    if list(splits) == ["train"] and len(inside) > 1:
        twins = [folder.name for folder in inside if folder not in named and inside[folder] & inside[named[0]]]
        require(
            not twins,
            f"{root} has {named[0].name} beside {', '.join(twins[:3])}. If these are splits, call them train, val and "
            "test. If they are classes, list them in --data.classes.",
        )
        return {}
    return splits


def _split_of(folder: Path) -> str | None:
    """Also for names such as `seg_train` and `test_set`."""
    words = folder.name.casefold().replace("-", "_").replace(" ", "_").split("_")
    return next((_SPLITS[word] for word in words if word in _SPLITS), None) if len(words) <= 2 else None
