"""A trained AdvExGAN as an ordinary attack."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from flashover.attacks.base import Attack
from flashover.digests import network_digest
from flashover.engine.search import Search
from flashover.errors import InputError, require
from flashover.networks import load_network
from flashover.networks.checkpoints import read_tensors, stored_part
from flashover.networks.outputs import in_parts
from flashover.threats import Linf, Space

# A working generator uses most of its budget; a dead one, a millionth of it.
COLLAPSED_BELOW = 0.01


class CollapsedGeneratorError(InputError):
    """The attack failed, which says nothing of the model."""


def strength(outputs: Tensor) -> Tensor:
    """The root mean square of each of a generator's outputs; zero where it is not finite."""
    return outputs.float().flatten(1).square().mean(1).sqrt().nan_to_num(0, 0, 0)


@dataclass(frozen=True)
class GeneratorAttack(Attack):
    """Perturbs each sample by one forward pass of a generator, without looking at the model.

    Args:
        checkpoint: An AdvExGAN checkpoint.
        eps: The L∞ budget; by default the one that the generator was trained for.
        trust: Class paths of your own that the checkpoint may import.
    """

    checkpoint: str
    eps: float | None = None
    trust: tuple[str, ...] = ()

    uses_gradients = False
    positive = ("eps",)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.bounds == (0, 1) and not self.whole_columns, "A generator works on images in [0, 1].")
        require("generator" in self._stored["networks"], f"{self.checkpoint} holds no generator.")

    @cached_property
    def _stored(self) -> dict[str, Any]:
        return stored_part(read_tensors(self.checkpoint), self.checkpoint)

    @cached_property
    def generator(self) -> nn.Module:
        return load_network(self.checkpoint, trust=self.trust, part="generator").requires_grad_(False)

    @property
    def space(self) -> Space:
        return Space(Linf(), self.eps or self._stored["model"]["init_args"]["eps"], self.domain)

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"generator_digest": network_digest(self.generator)}

    def examples(self, inputs: Tensor, classes: Tensor) -> Tensor:
        """The perturbed inputs, before any referee. `classes` are the labels, or a targeted generator's targets."""
        known = getattr(self.generator, "classes", None)
        require(known is None or classes.max() < known, f"The generator knows only {known} classes.")
        generator = self.generator.to(inputs.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        with torch.no_grad():
            outputs = in_parts(generator, inputs.float(), classes)
        if strength(outputs).mean() < COLLAPSED_BELOW:
            raise CollapsedGeneratorError(
                f"The generator in {self.checkpoint} has collapsed, to {strength(outputs).mean():.1g} of its "
                "budget. That is a failed attack, and says nothing of the model's robustness."
            )
        assert self.space.eps is not None
        return self.space.clip(inputs + self.space.eps * outputs.clamp(-1, 1))

    def search(self, search: Search) -> None:
        rows, target = search.rows(), self._stored["model"]["init_args"]["target"]
        if search.goal != self.untargeted_goal:
            reachable = target == "random" or (target is not None and bool((rows.anchor == target).all()))
            require(reachable, f"The generator was trained with target={target}, so it cannot aim at these targets.")
        else:
            require(target is None, f"The generator was trained with target={target}, so it needs targets.")
        search.submit(rows, self.examples(rows.clean.view(-1, *search.shape), rows.anchor[:, 0]).flatten(1))
