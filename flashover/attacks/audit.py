"""The strongest check within a budget, with nothing to tune."""

from dataclasses import dataclass, field, replace
from typing import Literal

from torch import Tensor

from flashover.attacks.base import BudgetAttack
from flashover.attacks.minimum_norm import MinimumNorm
from flashover.attacks.searches.ascent import goal_margin
from flashover.attacks.searches.cascade import Cascade, climb
from flashover.attacks.searches.near_misses import search_near_misses
from flashover.attacks.searches.routes import search_routes
from flashover.attacks.searches.sparse import search_sparsely
from flashover.attacks.searches.sweeps import QUICK, STANDARD, THOROUGH, Ascent, Sweep
from flashover.attacks.searches.verdicts import SHAPES, audit_by_verdicts, search_by_verdicts
from flashover.engine.policies import Smallest
from flashover.engine.search import Search
from flashover.goals.classification import Classification, are_classes
from flashover.threats import L0, L1, L2, Norm

# The least effort for each sweep. They only ever add to one another, which is why more effort never leaves more.
_SWEEPS = (0, QUICK), (0.5, STANDARD), (2, THOROUGH)
# MinimumNorm's examples are brought into the budget if they are at most this many times as large.
_SHRINK_FROM, _SHRUNK = 1.1, Ascent(30, first_step=0.2, momentum=0.3)
# A black box's scores may be flat or may lie, but its verdicts cannot.
_VERDICT_QUERIES = 3000


@dataclass(frozen=True)
class Audit(BudgetAttack):
    """Flashover's strongest check at one budget: the worst case for each sample over a sequence of attacks.

    It runs PGD on the cross-entropy, targeted PGD toward the likeliest wrong classes, PGD with noise, random restarts
    and Square, and in L2 and L1 `MinimumNorm` too. A sample leaves as soon as it is broken, and each later attack takes
    only the samples that the earlier ones brought near the decision boundary, or whose loss they found to be rugged.
    If the model routes each sample, as a mixture of experts does, it also attacks along the routes not taken.

    Args:
        effort: Below 0.5, a quick check of about 30 gradients a sample. From 2, the later attacks also take samples
            that are far from the boundary, and each further unit adds a long search on the near misses. More effort
            never leaves more samples standing. It counts as at least 2 for a model that may be hiding its gradients,
            and for a `goal`. In L0, or on a model that only names classes, each whole unit is one more run.
    """

    norm: Literal["linf", "l2", "l1", "l0", "l0-values"] | Norm = "linf"  # type: ignore[assignment]
    effort: float = field(default=1.0, kw_only=True)

    positive = ("effort",)
    takes_counts = takes_classes = True

    def search(self, search: Search) -> None:
        only_classes = are_classes(search.samples.clean_logits)
        if only_classes or isinstance(search.space.norm, L0):
            for _ in range(max(1, int(self.effort))):
                (audit_by_verdicts if only_classes else search_sparsely)(search)
                search.reseed()
            return
        sweeps = [sweep for least, sweep in _SWEEPS if self.effort >= least] if _is_plain(search) else [THOROUGH]
        for sweep in sweeps:
            if not search.solved.all():
                self._sweep(search, sweep)
                search.reseed()
        search_routes(search)
        search_near_misses(search, int(self.effort - _SWEEPS[-1][0]))

    def _sweep(self, search: Search, sweep: Sweep) -> None:
        cascade = Cascade(search, sweep)
        cascade.by_gradients(self._from_outside)
        if not sweep.squares or "gradient_free" in search.model.without:
            return
        before = search.solved
        cascade.by_scores()
        if not search.model.trusted and type(search.space.norm.plain) in SHAPES:
            search_by_verdicts(search, search.rows(stream=4), _VERDICT_QUERIES)
        if (search.solved & ~before).any():
            search.note("Gradient-free search broke samples that gradients could not; those are counted as broken.")

    def _from_outside(self, search: Search, which: Tensor) -> None:
        """Some examples are found only by shrinking a larger one, so these survivors meet MinimumNorm."""
        # PGD is weak in L1, so its gaps do not say which samples are hopeless.
        rows = search.rows(which if isinstance(search.space.norm, L2) else None)
        if type(search.space.norm) not in (L2, L1) or not len(rows) or not search.policy.is_judged:
            return
        samples = search.samples[rows.slot]
        policy = Smallest(samples, replace(search.space, eps=None), question=self.eps)
        inner = Search(search.model, samples, search.shape, search.goal, policy)
        MinimumNorm(search.space.norm).by_gradients(inner)
        search.calls.index_add_(0, rows.slot, inner.calls)
        rows.x = search.space.project(inner.best, rows.clean)
        climb(search, rows[inner.cost[:, 0] < _SHRINK_FROM * self.eps], goal_margin(search), _SHRUNK, exact=True)


def _is_plain(search: Search) -> bool:
    """Whether the gap that a short search leaves says how hopeless a sample is."""
    model, found = search.model, search.model.diagnosis
    honest = model.trusted and model.surrogate is None and not (found.random or found.bends)
    return honest and isinstance(search.goal, Classification)
