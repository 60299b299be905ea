"""Spending a budget of queries in rounds, and serving the answered images for training."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
import torch.nn.functional as F
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn

from flashover.digests import digest
from flashover.errors import require
from flashover.evaluation.ranks import Ranks
from flashover.files import save_tensors
from flashover.lightning_modules.extraction import head, selection
from flashover.lightning_modules.extraction.answers import Disclosure
from flashover.lightning_modules.extraction.black_box import FORMAT, RECHECKED, BlackBox, same_answers
from flashover.lightning_modules.extraction.pool import Pool
from flashover.lightning_modules.extraction.selection import Selection
from flashover.networks.checkpoints import read_tensors
from flashover.networks.descriptions import describe


@dataclass(frozen=True)
class QueryPlan:
    """The settings that decide which images are asked about; `Extraction` describes each."""

    budget: int
    selection: Selection
    rounds: int
    first_share: float
    candidates: int
    text_encoder: str
    fit_head: bool
    held_out: int
    seed: int

    @property
    def totals(self) -> list[int]:
        """How many queries have been asked by the end of each round."""
        if self.rounds == 1 or self.selection not in ("uncertain", "confident"):
            return [self.budget]
        first = max(self.held_out + 1, round(self.budget * self.first_share))
        return [first + (self.budget - first) * n // (self.rounds - 1) for n in range(self.rounds)]


@dataclass
class Inquiry:
    """The questions of one run. Rank 0 chooses and asks, and every rank learns the answers.

    Attributes:
        run_student: The student's logits for a batch of pool images.
        class_names: Those of the task.
        asked: The pool rows asked so far, in order. The first `plan.held_out` are for validation.
        answers: What the victim has revealed of each.
    """

    plan: QueryPlan
    victim: BlackBox
    pool: Pool
    disclosure: Disclosure
    student: nn.Module
    run_student: Callable[[Tensor], Tensor]
    class_names: list[str]
    ranks: Ranks
    asked: Tensor
    answers: Tensor

    def __post_init__(self) -> None:
        budget, size = self.plan.budget, len(self.pool)
        require(budget <= size, f"The budget is {budget}, but the pool has {size} distinct images.")
        # Where the student has a say, so do its kind and what it is told.
        adaptive = (describe(self.student), self.disclosure) if len(self.plan.totals) > 1 else None
        self.digest = digest(self.victim.folder.name, self.pool.digest, self.plan, adaptive)
        self._features: Tensor | None = None

    def victim_unchanged(self) -> bool:
        """Whether it still gives the answers that came with a checkpoint."""

        def compare() -> bool:
            answers = self.victim.ask(self.pool.images[self.asked[:RECHECKED]] / 255, budgeted=False)
            return same_answers(self.disclosure.of(answers), self.answers[:RECHECKED])

        return not len(self.asked) or self.ranks.from_rank_zero(compare)

    def ask_through(self, rounds: int) -> None:
        for number, total in enumerate(self.plan.totals[:rounds]):
            if len(self.asked) < total:
                chosen, answers = self.ranks.from_rank_zero(partial(self._ask, number, total - len(self.asked)))
                self.asked = torch.cat([self.asked, chosen])
                self.answers = torch.cat([self.answers, self.disclosure.of(answers)])
            if len(self.answers) and ((self.answers == 0) | (self.answers == 1)).all():
                self.disclosure = replace(self.disclosure, kind="label")

    @cached_property
    def leaning(self) -> Tensor:
        """The victim's mean logits in the first round, which the student had no say in."""
        return self.disclosure.regression_targets(self.answers[: self.plan.totals[0]]).mean(0)

    def fitted_head(self) -> tuple[Tensor, Tensor]:
        """The last layer that best explains the answers so far."""
        rows = slice(self.plan.held_out, None)
        targets = self.disclosure.regression_targets(self.answers[rows])
        return head.ridge(self._pool_features()[self.asked[rows]], targets)

    def _ask(self, number: int, count: int) -> tuple[Tensor, Tensor]:
        # The choice is written down before the first image is asked. A restart, whose student may differ, then
        # finishes the same round and does not pay for another.
        path, known = self.victim.folder / f"plan-{self.digest}-{number}.pt", digest(self.answers)
        if path.is_file() and read_tensors(path).get("answers", known) != known:  # chosen to copy an earlier victim
            path = path.with_stem(f"{path.stem}-{known}")
        if not path.is_file():
            order = self._priority(number).argsort(stable=True)
            save_tensors(
                {"format": FORMAT, "answers": known, "chosen": order[~torch.isin(order, self.asked)][:count].clone()},
                path,
            )
        chosen = read_tensors(path)["chosen"]
        return chosen, torch.cat([self.victim.ask(self.pool.images[rows] / 255) for rows in chosen.split(4096)])

    def _noise(self, *stream: int) -> Tensor:
        return torch.rand(len(self.pool), generator=torch.Generator().manual_seed(hash((self.plan.seed, *stream))))

    def _candidates(self, number: int) -> Tensor:
        return self._noise(number).argsort()[: max(self.plan.candidates, 2 * self.plan.budget)]

    def _priority(self, number: int) -> Tensor:
        if self.plan.selection == "class_names":
            if len(self.pool.group_names) > 1 and self.class_names:
                weights = selection.name_similarity(self.pool.group_names, self.class_names, self.plan.text_encoder)
                return selection.by_group_weight(self.pool.groups, weights, self._noise(number))
            rank_zero_warn("The pool or the task has no class names, so the queries are drawn at random.")
        if number == 0:
            return self._noise(number)
        # A fitted head scores the same candidates in every round, since their features are the costly part.
        rows = self._candidates(0 if self.plan.fit_head else number)
        rows = rows[~torch.isin(rows, self.asked)]
        logits = (
            F.linear(self._pool_features()[rows], *self.fitted_head()) if self.plan.fit_head else self._logits(rows)
        )
        rank = selection.by_uncertainty if self.plan.selection == "uncertain" else selection.by_confidence
        return torch.full((len(self.pool),), torch.inf).index_put_((rows,), rank(logits, self._noise(number, 1)[rows]))

    def _logits(self, rows: Tensor) -> Tensor:
        parts = rows.split(1024)  # an image is turned into floats only when its turn is near
        return torch.cat([self.run_student(self.pool.images[part]) for part in parts])

    def _pool_features(self) -> Tensor:
        """What the student's last layer sees of each image that matters, worked out once."""
        if self._features is None:
            rows = self._candidates(0) if len(self.asked) < self.plan.budget else self.asked
            with head.recording_features(self.student) as features:
                self._logits(rows)
            found = torch.cat(features).cpu()
            self._features = found.new_zeros(len(self.pool), found.shape[1]).index_put_((rows,), found)
        return self._features
