"""Ranking the pool's images by how much their answers should teach. A lower priority is asked first."""

import re
from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from flashover.extras import import_extra

Selection = Literal["random", "uncertain", "confident", "class_names"]


def by_uncertainty(logits: Tensor, noise: Tensor) -> Tensor:
    """Nearest the student's boundary first, with enough noise that a round is not all one confusion."""
    lead = -logits.topk(2).values.diff()[:, 0]
    return lead.argsort().argsort() * noise


def by_confidence(logits: Tensor, noise: Tensor) -> Tensor:
    """Each class's most typical images in turn, which finds the task's own kind of image in a foreign pool."""
    return logits.argsort(0, descending=True).argsort(0).amin(1) + noise


def by_group_weight(groups: Tensor, weights: Tensor, noise: Tensor) -> Tensor:
    """A draw without replacement in which each group's share follows its weight."""
    each = weights / torch.bincount(groups, minlength=len(weights)).clamp_min(1)
    return -noise.log() / each[groups].clamp_min(1e-20)


def name_similarity(group_names: Sequence[str], class_names: Sequence[str], encoder: str) -> Tensor:
    """For each group, the sum of its name's cosine similarities to the task's class names, scaled onto [0, 1]."""
    transformers = import_extra("transformers", "hub")
    tokenizer = transformers.AutoTokenizer.from_pretrained(encoder, trust_remote_code=False)
    model = transformers.AutoModel.from_pretrained(encoder, trust_remote_code=False).eval()

    def embedded(names: Sequence[str]) -> Tensor:
        tokens = tokenizer([_in_words(name) for name in names], padding=True, return_tensors="pt")
        with torch.no_grad():
            return F.normalize((model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(1))

    total = (embedded(group_names) @ embedded(class_names).T).sum(1)
    return (total - total.min()) / (total.max() - total.min()).clamp_min(1e-12)


def _in_words(name: str) -> str:
    """ImageNet's folders are named by WordNet id."""
    if re.fullmatch(r"n\d{8}", name):
        from timm.data import ImageNetInfo

        lemmas = ImageNetInfo()._lemmas
        return lemmas.get(name, name)
    return name.replace("_", " ")
