"""TRADES (Zhang et al. 2019)."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import torch.nn.functional as F
from torch import Tensor, nn

from flashover import randomness
from flashover.attacks import PGD
from flashover.attacks.searches.ascent import ascend, goal_loss
from flashover.engine.search import Search
from flashover.errors import require
from flashover.evaluation.batches import Parts
from flashover.networks.outputs import LogitReader
from flashover.training.adversary import Adversary, at_share

_START_DEVIATION = 0.001


class TRADES:
    """CE(f(x), y) + β · KL(f(x) ‖ f(x')), where x' maximises that divergence within the budget.

    As in the paper, x' starts from x with Gaussian noise of deviation 0.001 and is the last of the steps, which are
    taken in eval mode. The loss then calls the model on x and on x' apart, in the mode that it is in.

    Args:
        attack: Gives the budget, the steps and their size.
        beta: The weight of the divergence.
        mean: What the inputs have had subtracted from each channel, if they are normalised.
        std: What each channel has been divided by.
        label_smoothing: The share of each label spread over all classes.
    """

    def __init__(
        self,
        attack: PGD,
        beta: float = 6.0,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        label_smoothing: float = 0.0,
    ) -> None:
        require(isinstance(attack, PGD) and attack.goal is None, "TRADES needs a PGD with no `goal` as its attack.")
        require(beta >= 0, f"TRADES needs a weight of zero or more, not {beta}.")
        self.attack = _FromNearby(**{setting.name: getattr(attack, setting.name) for setting in fields(PGD)})
        self.beta, self.label_smoothing, self.adversary = beta, label_smoothing, Adversary(mean, std)
        self._logits = LogitReader()

    def __call__(self, model: nn.Module, inputs: Tensor, labels: Tensor, mask: Tensor | None = None) -> Tensor:
        return self.loss(model, inputs, self.examples(model, inputs, labels, mask=mask), labels)

    def examples(
        self, model: nn.Module, inputs: Tensor, labels: Tensor, share: float = 1.0, mask: Tensor | None = None
    ) -> Tensor:
        """x', within that share of the budget, and each sample's `mask`."""
        attack, batch = at_share(self.attack, share), Parts(inputs, labels, mask=mask)
        return self.adversary.examples(attack, model, batch, lambda z, rows: _divergence(rows.clean_logits, z))

    def loss(self, model: nn.Module, inputs: Tensor, examples: Tensor, labels: Tensor) -> Tensor:
        clean, attacked = self._logits(model, inputs), self._logits(model, examples)
        natural = F.cross_entropy(clean, labels.long().reshape(-1), label_smoothing=self.label_smoothing)
        return natural + self.beta * _divergence(clean, attacked).mean()


@dataclass(frozen=True)
class _FromNearby(PGD):
    rebuildable = False

    def search(self, search: Search) -> None:
        rows, space = search.rows(), search.space
        noise = randomness.normal(rows.key, rows.clean.shape[1])
        rows.x = space.project(rows.clean + _START_DEVIATION * noise, rows.clean)
        step_size = self.step_size or 2.5 * (space.eps or 0) / self.steps
        rows = ascend(search, rows, goal_loss(search), self.steps, lambda _: step_size)
        search.submit(rows, rows.x)


def _divergence(clean: Tensor, attacked: Tensor) -> Tensor:
    """KL(clean ‖ attacked), as a column."""
    terms = F.kl_div(attacked.log_softmax(1), clean.log_softmax(1), reduction="none", log_target=True)
    return terms.sum(1, keepdim=True)
