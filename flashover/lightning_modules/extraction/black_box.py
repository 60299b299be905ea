"""The victim as a source of answers that cost something, so that each is asked for once and kept."""

import uuid
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flashover.digests import digest, row_digests
from flashover.errors import InputError, require
from flashover.files import save_tensors
from flashover.lightning_modules.extraction.victims import lambda_digest, victim_digest
from flashover.models.isolation import isolated
from flashover.networks.checkpoints import read_tensors
from flashover.networks.outputs import LogitReader

FORMAT = 2
# How many cached images are asked again. Bare labels say little, so take more.
RECHECKED, _RECHECKED_WITH_PROBABILITIES = 16, 4


def same_answers(first: Tensor, second: Tensor) -> bool:
    """Allows for a service that computes in half precision, or in other batches."""
    return first.shape == second.shape and torch.allclose(first, second, rtol=0.02, atol=1e-6)


class BlackBox:
    """Answers with probabilities, from a cache on disk where it can. A bare label is a probability of one.

    The cache holds answers in series, each known to come from one victim. A series is used only once the victim has
    repeated a few of its answers, and is otherwise left for the victim that gave it.

    Args:
        victim: From a batch of images in [0, 1] to probabilities or labels; a module may return logits.
        name: Tells apart victims that look the same from here, such as two versions behind one address.
        classes: The number of classes.
        cache: The folder that holds every victim's answers.
        batch_size: The most images in one call.
        device: Where a victim that is a module runs.

    Attributes:
        rechecks: How many queries have gone on making sure that the victim has not changed.
        frugal: Asks about no image twice, and so takes a victim that adds noise for one that has changed.
    """

    def __init__(
        self, victim: Callable[..., Any], name: str, classes: int, cache: Path, batch_size: int, device: torch.device
    ) -> None:
        self.victim, self.classes, self.batch_size = victim, classes, batch_size
        self.device = next(victim.parameters(), torch.empty(0)).device if isinstance(victim, nn.Module) else device
        self.folder = cache / digest(victim_digest(victim), name)
        self.rechecks, self.frugal = 0, False
        self._series, self._code = uuid.uuid4().hex, lambda_digest(victim)
        self._answers: dict[str, Tensor] = {}
        self._unchecked: dict[str, dict[str, Tensor]] = defaultdict(dict)
        self._confirmed = Counter[str]()
        for path in sorted(self.folder.glob("answers-*.pt")):
            stored = read_tensors(path)
            require(stored["format"] <= FORMAT, f"{path} is from a later Flashover; upgrade to read it.")
            # Format 1 had one series for each folder.
            if stored.get("code", self._code) == self._code and stored["answers"].shape[1] == classes:
                self._unchecked[stored.get("series", "")].update(zip(stored["images"], stored["answers"], strict=True))

    def ask(self, images: Tensor, budgeted: bool = True) -> Tensor:
        """For float images in [0, 1]. Queries that are not `budgeted` count as rechecks."""
        keys = row_digests(images)
        rows = {key: row for row, key in enumerate(keys)}
        for series in sorted(self._unchecked, key=lambda series: -len(self._unchecked[series])):
            if any(key in self._unchecked[series] and key not in self._answers for key in rows):
                self._recheck(series, rows, images)
        new = [key for key in rows if key not in self._answers]
        self.rechecks += 0 if budgeted else len(new)
        for start in range(0, len(new), self.batch_size):
            part = new[start : start + self.batch_size]
            self._keep(part, self._call(images[[rows[key] for key in part]]))
        return torch.stack([self._answers[key] for key in keys]) if keys else torch.empty(0, self.classes)

    def _recheck(self, series: str, rows: dict[str, int], images: Tensor) -> None:
        """Takes up a series if the victim still gives its answers to some of these images."""
        stored = self._unchecked[series]
        # Two victims differ most where one of them is least sure.
        keys = sorted((k for k in rows if k in stored and k not in self._answers), key=lambda k: float(stored[k].max()))
        needed = RECHECKED if stored[keys[0]].max() == 1 else _RECHECKED_WITH_PROBABILITIES
        keys = keys[: max(1, needed - self._confirmed[series])]
        before = torch.stack([stored[key] for key in keys])

        def ask_again() -> Tensor:
            self.rechecks += len(keys)
            answers = torch.cat([self._call(part) for part in images[[rows[k] for k in keys]].split(self.batch_size)])
            self._require_sound(answers)
            return answers

        now = ask_again()
        # A victim that adds noise differs from its old answers by no more than it does from itself.
        if not same_answers(now, before) and (
            self.frugal or (now - before).abs().sum() > 3 * (now - ask_again()).abs().sum()
        ):
            del self._unchecked[series]
            self._keep(keys, now)
            return
        self._confirmed[series] += len(keys)
        self._answers.update(zip(keys, before, strict=True))
        if self._confirmed[series] >= min(needed, len(stored)):
            self._series, self._answers = series, self._answers | self._unchecked.pop(series)

    def _call(self, images: Tensor) -> Tensor:
        try:
            with isolated(self.victim, self.device, 0), torch.no_grad():
                if isinstance(self.victim, nn.Module):
                    raw = LogitReader()(self.victim, images.to(self.device)).softmax(1)
                else:
                    raw = self.victim(images.cpu())
            answers = torch.as_tensor(raw).detach().cpu()
        except Exception as error:  # a remote victim fails in its own ways
            raise InputError(f"The victim failed: {error!r}. {self._kept()}") from error
        if answers.shape == (len(images),):
            known = (answers == answers.long()) & (answers >= 0) & (answers < self.classes)
            return F.one_hot(answers.long() * known, self.classes).float().where(known[:, None], torch.nan)
        require(
            answers.shape == (len(images), self.classes),
            f"The victim answered {len(images)} images with shape {tuple(answers.shape)}; expected a label for each, "
            f"or a probability for each of the student's {self.classes} classes. {self._kept()}",
        )
        return answers.float()

    def _keep(self, keys: list[str], answers: Tensor) -> None:
        """Stores those of the answers that are sound, and then refuses the others."""
        sound = _are_sound(answers)
        if kept := [key for key, keep in zip(keys, sound.tolist(), strict=True) if keep]:
            about = {"format": FORMAT, "series": self._series, "code": self._code}
            path = self.folder / f"answers-{uuid.uuid4().hex}.pt"
            save_tensors({**about, "images": kept, "answers": answers[sound]}, path)
            self._answers.update(zip(kept, answers[sound], strict=True))
        self._require_sound(answers)

    def _require_sound(self, answers: Tensor) -> None:
        unsound = answers[~_are_sound(answers)][:1].flatten().tolist()
        require(
            not unsound,
            f"The victim answered {unsound}, which are not probabilities; a function must apply its own softmax. "
            f"{self._kept()}",
        )

    def _kept(self) -> str:
        count = len(set(self._answers).union(*self._unchecked.values()))
        return f"Its {count} answers so far are kept in {self.folder}, and will be used again."


def _are_sound(answers: Tensor) -> Tensor:
    """Cutting to the top few lowers the sum, and rounding to one decimal can raise it by a half."""
    total = answers.sum(1)
    return (answers >= 0).all(1) & (total > 0) & (total <= 1.5) & (answers.amax(1) <= 1 + 1e-5)
