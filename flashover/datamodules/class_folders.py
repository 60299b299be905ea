"""Which of a model's outputs each class folder stands for. A guess would mislabel silently, so none is made."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

from flashover.errors import require


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFC", name).casefold()).strip()


def _lookup(class_names: Sequence[str]) -> dict[str, set[int]]:
    """The outputs that answer to each name. ImageNet's have synonyms, and WordNet ids."""
    synonyms = defaultdict(set)
    for output, name in enumerate(class_names):
        for synonym in name.split(","):
            synonyms[_plain(synonym)].add(output)
    if len(class_names) == 1000 and _plain(class_names[0]).startswith("tench"):
        from timm.data import ImageNetInfo

        synonyms.update({wordnet_id: {output} for output, wordnet_id in enumerate(ImageNetInfo().label_names())})
    whole = defaultdict(set)
    for output, name in enumerate(class_names):
        whole[_plain(name)].add(output)
    return synonyms | whole


def match_classes(
    folders: list[str], class_names: Sequence[str] | None, outputs: int | None, training: bool
) -> tuple[dict[str, int], list[str]]:
    """Each folder's output, and each output's name.

    Args:
        folders: The class folders, sorted.
        class_names: The outputs' names, if they are known.
        outputs: How many outputs the model has, if that is known.
        training: Whether the model is about to learn these classes, so that any order will do.
    """
    numbered = all(folder.isdecimal() for folder in folders)
    if class_names is not None:
        require(outputs in (None, len(class_names)), f"There are {len(class_names)} class names for {outputs} outputs.")
        lookup = _lookup(class_names)
        found = {folder: lookup.get(_plain(folder), set()) for folder in folders}
        if any(found.values()) or not numbered:
            unmatched = [folder for folder, matches in found.items() if len(matches) != 1]
            require(
                not unmatched,
                f"These labels do not name exactly one of the model's classes: {', '.join(unmatched[:10])}. "
                f"Name each after its class (such as {class_names[0].split(',')[0]}), or all by their index.",
            )
            return {folder: min(matches) for folder, matches in found.items()}, list(class_names)
    if numbered and (outputs is None or max(map(int, folders)) < outputs):
        count = outputs or max(map(int, folders)) + 1
        return {folder: int(folder) for folder in folders}, list(class_names or map(str, range(count)))
    require(
        class_names is None and (training or outputs is None) and outputs in (None, len(folders)),
        f"The data's {len(folders)} classes cannot be matched to the model's {outputs} outputs. List every class in "
        "the order of the outputs, as in --data.classes='[cat, dog]', or name them by their index from 0.",
    )
    return {folder: output for output, folder in enumerate(folders)}, folders
