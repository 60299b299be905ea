"""Making a segmentation model mislabel a share of the pixels."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from flashover.errors import require
from flashover.goals.classification import others
from flashover.goals.goal import Goal
from flashover.goals.quorum import Quorum
from flashover.goals.readers import MapReader
from flashover.networks.outputs import Reader


@dataclass(frozen=True)
class Segmentation(Quorum):
    """Fooled when a share of the labelled pixels is wrong. Labels are maps of classes, as large as the inputs.

    Args:
        share: How many of the labelled pixels must be wrong or, if `targeted`, be as the target map says.
        ignore_index: The label of pixels that do not count.
        targeted: Takes the labels as target maps. Passing `targets` to an attack sets this.
    """

    share: float = 0.5
    ignore_index: int = 255
    targeted: bool = False

    has_classes = False

    def __post_init__(self) -> None:
        require(0 < self.share <= 1, f"share must be above 0 and at most 1, not {self.share}.")

    def reader(self) -> Reader:
        return MapReader()

    def aimed(self) -> Goal:
        return replace(self, targeted=True)

    def anchors(self, given: Tensor | None, scores: Tensor, what: str) -> Tensor:
        shape, classes = scores[:, 0].shape, scores.shape[1]
        given = self.predict(scores) if given is None else torch.as_tensor(given, device=scores.device)
        require(
            given.shape in (shape, scores[:, :1].shape),
            f"The {what} have shape {tuple(given.shape)}; Segmentation needs a class for each pixel, {tuple(shape)}.",
        )
        require((given == given.long()).all(), f"The {what} must be whole class indices, not shares of 255.")
        given = given.long().reshape(shape).clone()
        labelled = given != self.ignore_index
        require(
            labelled.flatten(1).any(1).all(), f"One of the {what} has no pixel but the ignored {self.ignore_index}."
        )
        low, high = int(given[labelled].min()), int(given[labelled].max())
        require(
            low >= 0 and high < classes,
            f"The {what} range from {low} to {high}, but the model has classes 0 to {classes - 1}. "
            "If a value marks unlabelled pixels, give it as `ignore_index`.",
        )
        return given

    def conditions(self, scores: Tensor, anchor: Tensor) -> tuple[Tensor, Tensor]:
        scores, anchor = scores.flatten(2), anchor.reshape(len(scores), 1, -1)
        labelled = anchor != self.ignore_index
        anchor = anchor * labelled
        leads = others(scores, anchor).amax(1, keepdim=True) - scores.gather(1, anchor)
        leads = torch.where(labelled, -leads if self.targeted else leads, -torch.inf)[:, 0]
        # In whole numbers, so that 0.7 of ten pixels is seven.
        count = (labelled.sum(2) * round(self.share * 10**6) + 10**6 - 1) // 10**6
        return leads, count.clamp_min(1)

    def scale(self, scores: Tensor) -> Tensor:
        return (scores.amax(1) - scores.amin(1)).nan_to_num(posinf=0).flatten(1).mean(1, keepdim=True) / 2

    def tolerance(self, scores: Tensor, precision: float) -> Tensor:
        return 1e-4 * self.scale(scores) + 2 * precision * scores.flatten(1).amax(1, keepdim=True).abs() + 1e-5


@dataclass(frozen=True)
class MostPixels(Segmentation):
    """Never met, and the nearer the more pixels are wrong: for the pixel accuracy that is left within a budget."""

    def margin(self, scores: Tensor, anchor: Tensor) -> Tensor:
        leads = self.conditions(scores, anchor)[0]
        return (leads > 0).sum(1, keepdim=True).to(leads.dtype) / leads.isfinite().sum(1, keepdim=True) - 2

    def loss(self, scores: Tensor, anchor: Tensor) -> Tensor:
        leads = self.conditions(scores, anchor)[0]
        # Steepest at the pixels that are about to turn, and never quite flat.
        width = self.scale(scores.detach()) / 10 + 1e-6
        return F.softsign(leads.nan_to_num(neginf=0) / width).mean(1, keepdim=True)
