"""A model whose answers cost something, so that they are counted and kept."""

import json
import uuid
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flashover.digests import row_digests
from flashover.errors import InputError, require
from flashover.networks.outputs import Model

FORMAT = 1
# With no file, answers wait in memory in case of a failure, up to this many numbers.
_MOST_IN_MEMORY = 2**27


class Service:
    """Wraps a function, and keeps its answers in a file as they come.

    An attack with the same settings and inputs asks the same questions. So after a failure, running it again on a new
    Service with that file pays for none of them twice. Use another file for another model, or another version of one.

    Args:
        ask: From a batch of inputs to classes or scores, as a tensor, an array or a list.
        answers: The file.
    """

    def __init__(self, ask: Model, answers: str | Path | None) -> None:
        self.ask, self.path = ask, None if answers is None else Path(answers)
        self._earlier: dict[str, deque[Tensor]] = defaultdict(deque)
        self._unsaved: list[tuple[list[str], Tensor]] = []
        self._held = 0
        if self.path is not None and self.path.exists() and self.path.stat().st_size:
            self._read(self.path)

    def __call__(self, inputs: Tensor) -> Any:
        keys = row_digests(inputs)
        known = [self._earlier[key].popleft() if self._earlier.get(key) else None for key in keys]
        new = [n for n, answer in enumerate(known) if answer is None]
        if not new:
            return torch.stack([answer for answer in known if answer is not None])
        output = self.ask(inputs if len(new) == len(keys) else inputs[new])
        if (answers := _as_rows(output, len(new))) is not None:
            self._keep([keys[n] for n in new], answers)
        if len(new) == len(keys):
            return output
        require(answers is not None, "A Service must answer with a tensor, an array or a list of one row an input.")
        fresh = iter(() if answers is None else answers)
        return torch.stack([next(fresh) if answer is None else answer for answer in known])

    @contextmanager
    def saving_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self.path is None and self._unsaved and not isinstance(error, InputError):
                self.path = Path(f"answers-{uuid.uuid4().hex[:8]}.jsonl").absolute()
                self._save(self.path)
            if self.path is not None:
                error.add_note(f"The answers so far are kept. To go on, attack `Service(ask, {str(self.path)!r})`.")
            raise

    def _keep(self, keys: list[str], answers: Tensor) -> None:
        self._held += answers.numel() + 16 * len(keys)
        if self.path is not None or self._held <= _MOST_IN_MEMORY:
            self._unsaved.append((keys, answers))
        if self.path is not None:
            self._save(self.path)

    def _save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a", encoding="utf-8") as file:
            # Each entry starts a line, so one that a kill has cut short spoils no other.
            file.write("" if file.tell() else json.dumps({"format": FORMAT}))
            for keys, answers in self._unsaved:
                entry = {"inputs": keys, "type": str(answers.dtype).removeprefix("torch."), "answers": answers.tolist()}
                file.write("\n" + json.dumps(entry))
        self._unsaved = []

    def _read(self, path: Path) -> None:
        with path.open(encoding="utf-8", errors="replace") as file:
            heading = file.readline(100).strip()
            require(heading == json.dumps({"format": FORMAT}), f"{path} is no file of answers that this version wrote.")
            for line in file:
                with suppress(ValueError, KeyError, TypeError, AttributeError):  # cut short; they are asked again
                    entry = json.loads(line)
                    answers = torch.tensor(entry["answers"], dtype=getattr(torch, entry["type"]), device="cpu")
                    for key, answer in zip(entry["inputs"], answers, strict=True):
                        self._earlier[key].append(answer)


def _as_rows(output: Any, count: int) -> Tensor | None:
    """None for an output that a file cannot stand in for, such as one with a gradient."""
    with suppress(TypeError, ValueError, RuntimeError):
        answers = output if isinstance(output, Tensor) else torch.as_tensor(np.asarray(output))
        if not answers.requires_grad and answers.shape[:1] == (count,):
            return answers.to("cpu", copy=True)
    return None
