"""One progress bar for all the attacks of an evaluation. In a log file it is a plain line now and then."""

import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tqdm.auto import tqdm

from flashover.attacks import Attack, SpeechAttack
from flashover.evaluation.evaluator import Evaluator

_SECONDS_BETWEEN_REDRAWS, _SECONDS_BEFORE_A_LINE, _SECONDS_BETWEEN_LINES = 0.2, 5, 30
_BAR = "{percentage:3.0f}%|{bar}| {desc}"
# For a sample, by whether the attack is a minimising one.
_USUAL_PASSES = {False: 20, True: 150}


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
        current = max(rate * waiting - spent, spent / 2)
        return current + later * max(rate, (spent + current) / max(waiting, 1))


class Progress:
    """Shows the share done and the time left. Both are estimates, since a sample stops once it is fooled."""

    def __init__(self, shown: bool = True) -> None:
        self.shown, self.share = shown, 0.0
        self.tracks: dict[str, Track] = {}
        self._bar: Any = None
        self._active: Track | None = None
        self._first_passes: tuple[float, int] | None = None
        self._passes, self._start, self._watched = 0, time.monotonic(), is_watched()
        self._due = self._start + (0 if self._watched else _SECONDS_BEFORE_A_LINE)
        self._drawing, self._closed = threading.Lock(), threading.Event()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, as in a process that a Trainer spawns, shows nothing."""
        return Progress, (False,)

    def track(self, name: str, attack: Attack | SpeechAttack) -> Track:
        usual = _USUAL_PASSES[getattr(attack, "eps", None) is None]
        steps = getattr(attack, "steps", None) or getattr(attack, "queries", usual)
        steps = min(steps, _USUAL_PASSES[True]) if isinstance(attack, SpeechAttack) else steps  # it ends long before
        self.tracks[name] = Track(name, steps * getattr(attack, "restarts", 1), self._update)
        if self.shown and self._active is None:
            self._active = self.tracks[name]
            threading.Thread(target=self._keep_time, daemon=True).start()
        return self.tracks[name]

    def close(self) -> None:
        self._closed.set()
        with self._drawing:
            if self._bar is not None:
                self._bar.close()
            self._bar, self.shown = None, False

    def _keep_time(self) -> None:
        """A large model's first passes may take a minute."""
        while not self._closed.wait(1):
            self._draw()

    def _update(self, active: Track) -> None:
        self._active = active
        if self._first_passes is None and active.passes:  # the time until now went on examining the model
            self._first_passes = time.monotonic(), active.passes
        self._draw()

    def _draw(self) -> None:
        with self._drawing:
            if not self.shown or (now := time.monotonic()) < self._due:
                return
            self._due = now + (_SECONDS_BETWEEN_REDRAWS if self._watched else _SECONDS_BETWEEN_LINES)
            status = self._advanced(now)
            if not self._watched:
                print(f"{self.share:.0%} after {status}", file=sys.stderr, flush=True)
                return
            if self._bar is None:
                self._bar = tqdm(total=1.0, bar_format=_BAR, leave=False, dynamic_ncols=True)
            self._bar.n = self.share
            self._bar.set_description_str(status)

    def _advanced(self, now: float) -> str:
        """Brings `share` up to date, and says where the work stands."""
        tracks, times = list(self.tracks.values()), tqdm.format_interval(now - self._start)
        passes, remaining = sum(each.passes for each in tracks), sum(each.remaining for each in tracks)
        if step := passes - self._passes:  # a share of what is left, so that the bar never goes back
            self.share, self._passes = self.share + (1 - self.share) * step / (step + remaining), passes
        since, before = self._first_passes or (now, passes)
        if passes > before:
            times += f", about {tqdm.format_interval((now - since) * remaining / (passes - before))} left"
        return times + (f" ({self._active.name}, {self._active.samples} samples)" if self._active else "")
