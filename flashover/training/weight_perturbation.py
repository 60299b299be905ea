"""Adversarial weight perturbation (Wu et al. 2020)."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from flashover.errors import require
from flashover.models.isolation import isolated


class WeightPerturbation:
    """Moves each layer's weights up the loss by γ times their own norm, in one step, until `undo`.

    Take the training gradient in between. Biases and normalisation layers stay as they are, as in the authors' code.
    Here the optimizer steps after `undo`, so weight decay acts on the weights themselves and not on the moved ones.

    Args:
        gamma: γ; the paper uses 0.005 to 0.01.
    """

    def __init__(self, gamma: float) -> None:
        require(0 < gamma < 1, f"The weight perturbation must be above 0 and below 1, not {gamma}.")
        self.gamma = gamma
        self._originals: list[tuple[Tensor, Tensor]] = []

    def apply(self, network: nn.Module, loss: Callable[[], Tensor]) -> None:
        """`loss` runs in the network's present modes, and leaves its gradients and buffers as they were."""
        self.undo()
        weights: list[Tensor] = [p for p in network.parameters() if p.requires_grad and p.ndim > 1]
        require(weights, "The network has no trainable layer whose weights could be perturbed.")
        modes = {module: module.training for module in network.modules()}
        with isolated(network, weights[0].device, int(torch.randint(2**31, ()))):
            for module, training in modes.items():
                module.training = training
            gradients = torch.autograd.grad(loss(), weights, materialize_grads=True)
        with torch.no_grad():
            for weight, gradient in zip(weights, gradients, strict=True):
                self._originals.append((weight, weight.clone()))
                weight += gradient * (self.gamma * weight.norm() / gradient.norm().clamp_min(1e-20))

    def undo(self) -> None:
        while self._originals:
            weight, original = self._originals.pop()
            weight.data.copy_(original)
