"""The victim as a source of answers that cost something, so that each is asked for once and kept."""

import functools
import inspect
import pkgutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flashover.digests import digest, network_digest, row_digests
from flashover.errors import InputError, require
from flashover.files import save_tensors
from flashover.models.isolation import isolated
from flashover.models.readout import are_probabilities
from flashover.networks import load_network
from flashover.networks.checkpoints import read_tensors
from flashover.networks.outputs import logits_in

FORMAT = 1


def load_victim(source: str | Path | Callable[..., Any]) -> Callable[..., Any]:
    """From a checkpoint, or from the import path of a function."""
    if callable(source):
        return source
    name = str(source)
    if (
        Path(name).exists()
        or name.endswith((".ckpt", ".pt"))
        or not name.replace(".", "").replace(":", "").isidentifier()
    ):
        return load_network(name)
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"The victim {name} is neither a checkpoint nor a function that can be imported: {error}"
        ) from error
    require(callable(found) and not isinstance(found, type), f"The victim {name} is not a function.")
    return found


def victim_digest(victim: Callable[..., Any]) -> str:
    """A network is known by its weights; a function by its name, and by the networks and text that it closes over."""
    if isinstance(victim, nn.Module):
        return network_digest(victim)
    if isinstance(victim, functools.partial):
        name, held, used = victim_digest(victim.func), [*victim.args, *victim.keywords.values()], []
    elif inspect.isfunction(victim):
        scope = inspect.getclosurevars(victim)
        name, held, used = (
            f"{victim.__module__}.{victim.__qualname__}",
            [*scope.nonlocals.values()],
            [*scope.globals.values()],
        )
    else:
        owner = getattr(victim, "__self__", victim)
        name = f"{type(owner).__module__}.{type(owner).__qualname__}.{getattr(victim, '__name__', '')}"
        held, used = [*getattr(owner, "__dict__", {}).values()], []
    networks = sorted(network_digest(value) for value in held + used if isinstance(value, nn.Module))
    return digest(name, networks, [value for value in held if isinstance(value, str)])


class BlackBox:
    """Answers with probabilities, from a cache on disk where it can. A bare label is a probability of one.

    Args:
        victim: From a batch of images in [0, 1] to probabilities or labels; a module may return logits.
        name: Tells apart victims that look the same from here, such as two versions behind one address.
        classes: The number of classes.
        cache: The folder that holds every victim's answers.
        batch_size: The most images in one call.
        device: Where a victim that is a module runs.
    """

    def __init__(
        self, victim: Callable[..., Any], name: str, classes: int, cache: Path, batch_size: int, device: torch.device
    ) -> None:
        self.victim, self.classes, self.batch_size = victim, classes, batch_size
        self.device = next(victim.parameters(), torch.empty(0)).device if isinstance(victim, nn.Module) else device
        self.folder = cache / digest(victim_digest(victim), name)
        self._answers: dict[str, Tensor] = {}
        for path in self.folder.glob("answers-*.pt"):
            stored = read_tensors(path)
            require(stored["format"] <= FORMAT, f"{path} is from a later Flashover; upgrade to read it.")
            self._answers.update(zip(stored["images"], stored["answers"], strict=True))

    def ask(self, images: Tensor) -> Tensor:
        """For float images in [0, 1]."""
        keys = row_digests(images)
        new = list({key: row for row, key in enumerate(keys) if key not in self._answers}.items())
        for start in range(0, len(new), self.batch_size):
            names, rows = zip(*new[start : start + self.batch_size], strict=True)
            answers = self._call(images[list(rows)])
            sound = answers.isfinite().all(1) & (answers >= 0).all(1) & _sums_to_about_one(answers)
            self._keep([name for name, keep in zip(names, sound.tolist(), strict=True) if keep], answers[sound])
            require(
                sound.all(),
                f"The victim answered {answers[~sound][:1].flatten().tolist()}, which are not probabilities; "
                f"a function must apply its own softmax. {self._kept()}",
            )
        return torch.stack([self._answers[key] for key in keys]) if keys else torch.empty(0, self.classes)

    def _call(self, images: Tensor) -> Tensor:
        try:
            with isolated(self.victim, self.device, 0), torch.no_grad():
                raw = self.victim(images.to(self.device if isinstance(self.victim, nn.Module) else "cpu"))
            if isinstance(self.victim, nn.Module):
                raw = logits_in(raw, len(images)).float()
                raw = raw if are_probabilities(raw) else raw.softmax(1)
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
        if keys:
            stored = {"format": FORMAT, "images": keys, "answers": answers}
            save_tensors(stored, self.folder / f"answers-{uuid.uuid4().hex}.pt")
            self._answers.update(zip(keys, answers, strict=True))

    def _kept(self) -> str:
        return f"Its {len(self._answers)} answers so far are kept in {self.folder}, and will not be asked for again."


def _sums_to_about_one(answers: Tensor) -> Tensor:
    """Cutting to the top few lowers the sum, and rounding to one decimal can raise it by a half."""
    return (answers.sum(1) > 0) & (answers.sum(1) <= 1.5) & (answers.amax(1) <= 1 + 1e-5)
