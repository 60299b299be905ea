"""Noticing a model that does no better than guessing, which a wrong set-up causes far more often than bad training."""

from collections.abc import Callable, Sequence

from flashover.errors import require
from flashover.evaluation.records import Record
from flashover.metrics import Proportion

_FEWEST_SAMPLES = 30
# As shares of the way from chance to perfect: where the accuracy, and the top of its interval, must stay under.
_NEAR, _SURELY_BELOW = 0.1, 0.25


def check_above_chance(records: Sequence[Record], classes: Callable[[], int | None], complete: bool) -> None:
    """`records` has one for each sample so far, and `complete` says that no more will come."""
    accuracy = Proportion.of(record.clean_correct for record in records)
    # Asking for the classes costs a pass, and no accuracy above this is near any chance.
    if accuracy.total < _FEWEST_SAMPLES or accuracy.value > (1 + _NEAR) / 2 or not (count := classes()):
        return
    # Data that come class by class may begin with the one that the model cannot do.
    if not complete and len({record.label for record in records}) < min(3, count):
        return
    chance = 1 / count
    skill, most = ((share - chance) / (1 - chance) for share in (accuracy.value, accuracy.interval[1]))
    require(
        skill > _NEAR or most > _SURELY_BELOW,
        f"The model gets {accuracy} of the clean inputs right, and guessing gets {chance:.1%}. Check that its weights "
        "are loaded; that the inputs are scaled, sized and normalised as in training (`mean`, `std`); and that the "
        "labels are in the order of its outputs. To attack it as it is, set `allow_chance_accuracy` to true.",
    )
