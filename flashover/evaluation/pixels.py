"""A segmentation model's pixel accuracy and mean IoU, before and under attack."""

from dataclasses import dataclass, fields
from typing import Any

from torch import Tensor
from torchmetrics.functional.classification import multiclass_stat_scores

from flashover.attacks import Attack, AttackResult, BudgetAttack, PreparedModel
from flashover.attacks.searches.annealing import Annealing
from flashover.attacks.searches.ascent import ascend, goal_loss
from flashover.engine.search import Search
from flashover.goals import Segmentation
from flashover.goals.segmentation import MostPixels
from flashover.threats.counts import Counting

_ASCENT, _MOMENTUM = Annealing(40, 1, 0.05), 0.3


@dataclass(frozen=True)
class MostWrong(BudgetAttack):
    """For `perturb` with the goal `MostPixels`."""

    ranks_classes = False

    def search(self, search: Search) -> None:
        def sizes(age: Tensor) -> Tensor:
            return self.eps * _ASCENT.cosine(age)

        search.try_last(ascend(search, search.rows(), goal_loss(search), _ASCENT.steps, sizes, momentum=_MOMENTUM))


def pixel_counts(
    attack: Attack, model: PreparedModel, inputs: Tensor, result: AttackResult, mask: Tensor | None
) -> list[dict[str, Any]]:
    """Extra columns for each record: for each class that occurs, its right pixels, labelled pixels, and their union.

    An attack stops once its share of the pixels is wrong, and returns the clean input if it falls short of that. So
    under a budget, the figures come from a further search for as many wrong pixels as can be had, if that finds more.
    Where there can be no such search, there is no figure under attack.
    """
    goal, space, labels = attack.goal, attack.space, result.labels
    assert isinstance(goal, Segmentation)
    if space.eps is not None and (isinstance(space.norm, Counting) or goal.targeted or attack.max_queries):
        return [{"clean_pixels": own} for own in _counts(result.clean_prediction, labels, goal.ignore_index)]
    attacked = result.adversarial_prediction
    if space.eps is not None:
        settings: dict[str, Any] = {f.name: getattr(attack, f.name) for f in fields(Attack)} | {
            "goal": MostPixels(1, goal.ignore_index)
        }
        examples = MostWrong(space.eps, space.norm, **settings).perturb(model, inputs, labels, mask=mask)
        further = attack.judge(model, examples, examples, labels).clean_prediction
        worse = (further == labels).sum((1, 2)) < (attacked == labels).sum((1, 2))
        attacked = further.where(worse[:, None, None], attacked)
    clean, attacked_counts = (_counts(maps, labels, goal.ignore_index) for maps in (result.clean_prediction, attacked))
    return [
        {"clean_pixels": before, "robust_pixels": after} for before, after in zip(clean, attacked_counts, strict=True)
    ]


def _counts(predicted: Tensor, labels: Tensor, ignored: int) -> list[str]:
    classes = max(2, int(max(predicted.max(), labels[labels != ignored].max())) + 1)
    scores = multiclass_stat_scores(predicted.cpu(), labels.cpu(), classes, None, 1, "samplewise", ignored, False)
    return [
        " ".join(
            f"{n}:{hit}:{hit + missed}:{hit + missed + false}"
            for n, (hit, false, _, missed, _) in enumerate(own)
            if hit + false + missed
        )
        for own in scores.tolist()
    ]
