"""One progress bar for all the attacks of an evaluation. In a log file it is a plain line now and then."""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tqdm.auto import tqdm

from flashover.evaluation.evaluator import Evaluator

_SECONDS_BETWEEN_REDRAWS, _SECONDS_BEFORE_A_LINE, _SECONDS_BETWEEN_LINES = 0.2, 5, 30
_USUAL_PASSES = 200


def is_watched() -> bool:
    """Whether there is a terminal or a notebook, in which a line can be redrawn."""
    return sys.stderr.isatty() or "ipykernel" in sys.modules


@dataclass
class Track:
    """One attack's work, in passes of a sample through the model, since samples finish only a group at a time.

    Attributes:
        guess: The passes that a sample is taken to need until a group has finished.
    """

    name: str
    guess: float
    changed: Callable[["Track"], None]
    evaluators: list[Evaluator] = field(default_factory=list)
    passes: int = 0
    _finished: int = 0
    _attacked: int = 0
    _settled: int = 0

    def count(self, passes: int = 0) -> None:
        finished = sum(evaluator.finished for evaluator in self.evaluators)
        if finished > self._finished:  # those that an earlier run had done cost no passes
            self._attacked += (finished - self._finished) * (self.passes > self._settled)
            self._finished, self._settled = finished, self.passes
        self.passes += passes
        self.changed(self)

    @property
    def samples(self) -> str:
        expected = [evaluator.expected for evaluator in self.evaluators]
        return f"{self._finished}" if None in expected else f"{self._finished}/{sum(filter(None, expected))}"

    @property
    def remaining(self) -> float:
        waiting = sum(evaluator.waiting for evaluator in self.evaluators)
        later = max(0, sum(evaluator.expected or 0 for evaluator in self.evaluators) - self._finished - waiting)
        rate, spent = self._settled / self._attacked if self._attacked else self.guess, self.passes - self._settled
        # A group that overruns its estimate is likely to go on for a while yet.
        current = max(rate * waiting - spent, spent / 4)
        return current + later * max(rate, (spent + current) / max(waiting, 1))


class Progress:
    """Shows the share done and the time left. Both are estimates, since a sample stops once it is fooled."""

    def __init__(self, shown: bool = True) -> None:
        self.shown, self.share = shown, 0.0
        self.tracks: dict[str, Track] = {}
        self._bar: Any = None
        self._passes, self._start, self._watched = 0, time.monotonic(), is_watched()
        self._due = self._start + (0 if self._watched else _SECONDS_BEFORE_A_LINE)

    def track(self, name: str, attack: object) -> Track:
        steps = getattr(attack, "steps", None) or getattr(attack, "queries", _USUAL_PASSES)
        self.tracks[name] = Track(name, steps * getattr(attack, "restarts", 1), self._update)
        return self.tracks[name]

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar, self.shown = None, False

    def _update(self, active: Track) -> None:
        if not self.shown or (now := time.monotonic()) < self._due:
            return
        tracks = self.tracks.values()
        passes, remaining = sum(each.passes for each in tracks), sum(each.remaining for each in tracks)
        if step := passes - self._passes:  # a share of what is left, so that the bar never goes back
            self.share, self._passes = self.share + (1 - self.share) * step / (step + remaining), passes
        times = tqdm.format_interval(now - self._start)
        times += f", about {tqdm.format_interval((now - self._start) * remaining / passes)} left" if passes else ""
        status = f"{times} ({active.name}, {active.samples} samples)"
        self._due = now + (_SECONDS_BETWEEN_REDRAWS if self._watched else _SECONDS_BETWEEN_LINES)
        if not self._watched:
            print(f"{self.share:.0%} after {status}", file=sys.stderr, flush=True)
            return
        if self._bar is None:
            self._bar = tqdm(total=1.0, bar_format="{percentage:3.0f}%|{bar}| {desc}", leave=False, dynamic_ncols=True)
        self._bar.n = self.share
        self._bar.set_description_str(status)
