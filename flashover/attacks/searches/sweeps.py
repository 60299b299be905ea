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
    """Targeted PGD toward each class that is still in the race. The `kept` nearest go on, if under the share.

    The last step is never tried, so each class is credited with `trust` times the gain that its gradient forecasts.
    """

    ascent: Ascent
    kept: int
    below: float = math.inf
    trust: float = 0


class Smoothing(NamedTuple):
    """PGD with noise from a sample's best point, for the shares `below` this."""

    below: float
    ascent: Ascent


class Reach(NamedTuple):
    """The gaps that a further search might close: under a share, or within a multiple of a sign of ruggedness.

    On a smooth loss, all three are nearly zero. The slope is the gain that PGD's last gradient forecasts for a further
    step of one budget. The disagreement is between the gaps at which separate runs end. The jumps are the gain that
    came from crossing plateaus, as with saturated units, and that the last gradient does not explain.
    """

    share: float = 0
    slopes: float = 0
    disagreements: float = 0
    jumps: float = 0


class Restart(NamedTuple):
    """From random points: PGD on the cross-entropy, or a race of the classes."""

    reach: Reach
    plan: Ascent | tuple[Heat, ...]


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
    # In L2 and L1, a model that thresholds its input is fooled by a few large changes, which only loud noise reveals.
    past_thresholds: tuple[Smoothing, ...] = ()
    threshold_gains: float = 2
    # There, MinimumNorm's examples are brought into the budget: for small shares, and in place of restarts for the gaps
    # within this many times what that noise gained.
    minimises_below: float = 0
    minimising_gains: float = 0
    # Any other sample is at a smooth maximum far from the boundary, where neither smoothing nor Square can help.
    unsure: Reach = Reach(math.inf)
    # Noise gets past local maxima. Each kind is repeated while this many more gains like its last would close the gap.
    smoothings: tuple[Smoothing, ...] = ()
    smoothing_rounds: int = 6
    further_gains: float = 12
    restarts: tuple[Restart, ...] = ()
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


# For thresholds anywhere in the range, for thresholds just beyond the budget, for smooth models, and for rugged ones.
_ACROSS_RANGE = Ascent(30, 1.5, 0.6, Noise(0.55, of_range=True))
_LOUD = Ascent(40, 0.5, 0.5, Noise(1.7, inside=True))
_OUTSIDE = Ascent(50, 0.5, 0.6, Noise(1.3))
_FAINT = Ascent(50, 0.25, 0.6, Noise(0.08))
# A loss with cliffs needs long runs, with little momentum, that end in very small steps.
_LONG = Ascent(60, 1.5, 0.15, Noise(0.4), last_share=0.005)
# Saturated units have a gradient only near their threshold, which takes far louder noise to reach than a pixel's.
_OVER_PLATEAUS = Ascent(80, 1.5, 0.8, Noise(8))


def _long_race(final: Ascent, patience: int = 1) -> tuple[Heat, ...]:
    """The more rugged the loss, the more `patience` it takes to tell which class is nearest."""
    return (
        Heat(Ascent(3 * patience, 2, last_share=0.5), 4, trust=0.5),
        Heat(Ascent(5 * patience, 1.5, last_share=0.3), 2, trust=0.5),
        Heat(final, 1),
    )


QUICK = Sweep(
    from_input=Ascent(2, 2, last_share=0.5),
    rivals=4,
    rivals_from_noise=False,
    heats=(
        Heat(Ascent(1, 2), 3, trust=1),
        Heat(Ascent(2, 1.5, last_share=0.7), 2, below=0.8, trust=0.5),
        Heat(Ascent(3, 1.5, 0.3, last_share=0.5), 1, below=0.4, trust=0.5),
        Heat(Ascent(15, 1.2, 0.25), 1),
    ),
    past_thresholds=(Smoothing(0.3, _ACROSS_RANGE._replace(steps=10)),),
    smoothings=(Smoothing(0.2, _LOUD._replace(steps=15, first_step=1)), Smoothing(0.05, _OUTSIDE._replace(steps=15))),
    smoothing_rounds=1,
)
STANDARD = Sweep(
    from_noise=Ascent(10, first_step=2),
    rivals=9,
    heats=(
        Heat(Ascent(2, 2, last_share=0.7), 4, trust=0.5),
        Heat(Ascent(3, 1.5, 0.3, last_share=0.5), 2, below=0.6, trust=0.5),
        Heat(Ascent(10, 1, 0.3), 2),
    ),
    past_thresholds=(Smoothing(math.inf, _ACROSS_RANGE),),
    minimises_below=0.1,
    minimising_gains=3,
    unsure=Reach(0.08, slopes=5, disagreements=8, jumps=100),
    smoothings=(Smoothing(0.3, _LOUD), Smoothing(0.07, _OUTSIDE), Smoothing(0.03, _FAINT)),
    further_gains=6,
    restarts=(
        Restart(Reach(slopes=3, disagreements=8, jumps=20), _LONG._replace(steps=40)),
        Restart(Reach(0.08), _long_race(Ascent(30, 2, 0.3, Noise(3)))),
        Restart(Reach(slopes=0.15, disagreements=4), _long_race(_LONG)),
        Restart(Reach(slopes=0.2, disagreements=3), _LONG),
        Restart(Reach(slopes=0.1, disagreements=2), _long_race(_LONG, patience=2)),
        Restart(Reach(slopes=0.1, disagreements=1), _long_race(_LONG._replace(steps=100), patience=2)),
        Restart(Reach(slopes=0.07), _long_race(_LONG._replace(steps=100), patience=2)),
        *(Restart(Reach(jumps=jumps), _long_race(_OVER_PLATEAUS)) for jumps in (8, 2)),
    ),
    polish_below=0.01,
    polish=Ascent(30, first_step=0.2, momentum=0.3),
    squares=True,
    lagging_paces=(1, 0.3, 0, 0),
    lagging_below=0.05,
    square_polish_below=0.03,
    square_polish=(100, 200),
)
THOROUGH = Sweep(
    from_input=Ascent(10),
    from_noise=Ascent(20, first_step=2),
    rivals=9,
    heats=(Heat(Ascent(8), 3), Heat(Ascent(15), 2)),
    past_thresholds=STANDARD.past_thresholds,
    minimises_below=math.inf,
    smoothings=(Smoothing(0.5, _LOUD), Smoothing(0.1, _OUTSIDE), Smoothing(0.3, _FAINT)),
    # They vary, so that no one setting's flaw is shared.
    restarts=(
        Restart(Reach(0.5, slopes=3, disagreements=8), Ascent(50)),
        Restart(Reach(0.3, slopes=0.5, disagreements=8), _long_race(_LONG)),
        Restart(Reach(0.2, slopes=0.5, disagreements=6), _LONG._replace(steps=100)),
        Restart(Reach(0.1, slopes=0.2, disagreements=4), _long_race(Ascent(50, momentum=0.3))),
        Restart(Reach(0.03, slopes=0.2, disagreements=3), Ascent(100, momentum=0.6)),
        Restart(Reach(0.01, slopes=0.1, disagreements=2), _long_race(_LONG._replace(steps=100))),
        Restart(Reach(0.35, jumps=20), _long_race(_OVER_PLATEAUS)),
    ),
    polish_below=0.05,
    squares=True,
    square_polish_below=0.3,
    square_polish=(100, 200, 400, 800, 1600),
)
