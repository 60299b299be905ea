"""What an audit tries, in what order, and on which samples.

A sample's gap is the margin that its best example still lacks. A share is a gap over the clean input's gap.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from flashover.attacks.searches.ascent import Noise


class Ascent(NamedTuple):
    """PGD whose step falls from `first_step` budgets to `last_share` of that."""

    steps: int
    first_step: float = 1.0
    momentum: float = 0.0
    noise: Noise | None = None
    last_share: float = 0.02


class Heat(NamedTuple):
    """Targeted PGD toward each class that is still in the race. The `kept` nearest go on, if under the share."""

    ascent: Ascent
    kept: int
    below: float = math.inf


@dataclass(frozen=True)
class Sweep:
    """One pass over the samples that are still standing. Whatever is left at its default is skipped."""

    # PGD on the cross-entropy, from the input and from a random point.
    from_input: Ascent | None = None
    from_noise: Ascent | None = None
    # Most of the rest need another class than the runner-up.
    rivals: int = 0
    rivals_from_noise: bool = True
    heats: tuple[Heat, ...] = ()
    # On a smooth model these runs end about where earlier ones did. A gap within this many times what they gained has
    # not settled, and its share says nothing of how hopeless the sample is.
    unsettled_gains: float = 0
    # In L2 and L1, MinimumNorm's examples are brought into the budget.
    minimises: bool = False
    # Those end at local maxima. Noise gets past them from the best point. Each kind is for shares below its own.
    smoothings: tuple[tuple[float, Ascent], ...] = ()
    smoothing_rounds: int = 6
    # A search is repeated while this many more gains like its last would close the gap.
    further_gains: float = 12
    # Restarts are for small shares, and for gaps within this many times what smoothing gained.
    restarts: tuple[Ascent, ...] = ()
    restart_below: float = 0
    restart_gains: float = 3
    # They go on while the gap is within a few times their disagreement, or a share; both fall with each restart.
    disagreements: float = 16
    restart_floor: float = 0.2
    # Near misses get small steps in full precision.
    polish_below: float = 0
    polish: Ascent = Ascent(60, first_step=0.3, momentum=0.3)
    # Square goes on from stage to stage while it gains fast enough to close the gap. As long as it lags the gradients,
    # that is at a pace that falls, and only for the shares below `lagging_below`.
    squares: bool = False
    lagging_paces: tuple[float, ...] = (1, 0.5, 0.1, 0)
    lagging_below: float = math.inf
    # Gradients can lead most of the way and then mislead, so small shares get small squares from their best point.
    square_polish_below: float = 0
    square_polish: tuple[int, ...] = ()


# For models that threshold their input, for smooth ones, and for rugged ones.
_LOUD = Ascent(40, 0.5, 0.5, Noise(1.7, inside=True))
_OUTSIDE = Ascent(50, 0.5, 0.6, Noise(1.3, inside=False))
_FAINT = Ascent(50, 0.25, 0.6, Noise(0.08, inside=False))
# They vary, so that no one setting's flaw is shared.
_RESTARTS = tuple(Ascent(50 if n < 6 else 100, 1, (0, 0.3, 0.3, 0.6)[n // 2 % 4]) for n in range(10))

QUICK = Sweep(
    from_input=Ascent(4, last_share=0.3),
    rivals=4,
    rivals_from_noise=False,
    heats=(
        Heat(Ascent(3, last_share=0.5), 2, 0.6),
        Heat(Ascent(5, 0.7, 0.3, last_share=0.3), 1, 0.3),
        Heat(_LOUD._replace(steps=15, first_step=1), 1),
    ),
    smoothings=((0.06, _OUTSIDE._replace(steps=15)),),
    smoothing_rounds=1,
)
STANDARD = Sweep(
    from_noise=Ascent(10, first_step=2),
    rivals=9,
    heats=(Heat(Ascent(4, last_share=0.3), 3, 0.6), Heat(Ascent(15), 2)),
    unsettled_gains=8,
    minimises=True,
    smoothings=((0.3, _LOUD), (0.07, _OUTSIDE), (0.03, _FAINT)),
    further_gains=6,
    restarts=_RESTARTS[:4],
    restart_below=0.06,
    disagreements=6,
    restart_floor=0.02,
    polish_below=0.01,
    polish=Ascent(30, first_step=0.2, momentum=0.3),
    squares=True,
    lagging_paces=(1, 0.3, 0, 0),
    lagging_below=0.05,
    square_polish_below=0.03,
    square_polish=(100, 200),
)
# For the samples that the standard sweep leaves unsettled, and again for as long as they stay so.
DEEPER = Sweep(
    from_noise=Ascent(20, first_step=2),
    rivals=9,
    heats=(Heat(Ascent(8), 3), Heat(Ascent(15), 2)),
    unsettled_gains=8,
    smoothings=((0.3, _FAINT),),
    further_gains=6,
    restarts=_RESTARTS[:4],
    restart_below=0.25,
)
THOROUGH = Sweep(
    from_input=Ascent(10),
    from_noise=Ascent(20, first_step=2),
    rivals=9,
    heats=(Heat(Ascent(8), 3), Heat(Ascent(15), 2)),
    minimises=True,
    smoothings=((0.5, _LOUD), (0.1, _OUTSIDE), (0.3, _FAINT)),
    restarts=_RESTARTS,
    restart_below=0.5,
    polish_below=0.05,
    squares=True,
    square_polish_below=0.3,
    square_polish=(100, 200, 400, 800, 1600),
)
