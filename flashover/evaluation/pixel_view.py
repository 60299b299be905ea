"""A model and its batches as an attack needs them: one input, in the units of the budget."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from flashover.errors import require
from flashover.evaluation.batches import Parts
from flashover.models.fixed_inputs import FixedInputs, FixedValues, values_of_each
from flashover.models.prepared import PreparedModel
from flashover.networks.normalised import Normalise, Normalised


class PixelView:
    """Undoes a dataloader's normalisation, and holds the further inputs that a batch has for the network.

    Attributes:
        model: The network, as a function of the pixels alone.
    """

    def __init__(
        self,
        network: Any,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        on_passes: Callable[[int], object] | None = None,
    ) -> None:
        self.network, self._on_passes = network, on_passes
        self._normalise = None if mean is None or std is None else Normalise(mean, std)
        self._held: FixedInputs | None = None
        self._keyword: str | None = None
        self._seen_normalised = False
        self.model = self._prepared(network)

    def pixels(self, inputs: Tensor, bounds: Any) -> Tensor:
        if self._normalise is None:
            return inputs
        require(
            inputs.ndim >= 3 and len(self._normalise.mean) in (1, inputs.shape[-3]),
            f"mean and std need one value for each channel of an image, and a batch has shape {tuple(inputs.shape)}.",
        )
        if not self._seen_normalised:
            self._seen_normalised = not any(self._normalise.mean) or bool(inputs.min() < 0 or inputs.max() > 1)
            require(
                self._seen_normalised,
                "`mean` and `std` say that the batches are normalised, but they lie in [0, 1]. For plain pixels, leave "
                "those out and give the model as `flashover.networks.Normalised(model, mean, std)`.",
            )
        inputs = self._normalise.undo(inputs.to(self._normalise.shift.device))
        clipped = inputs.clamp(*(torch.as_tensor(bound).to(inputs) for bound in bounds))
        return torch.where((inputs - clipped).abs() < 1e-5, clipped, inputs)

    def to(self, device: torch.device) -> "PixelView":
        if self._normalise is not None:
            with torch.inference_mode(False):
                self._normalise.to(device)
        return self

    def as_loaded(self, pixels: Tensor) -> Tensor:
        return pixels if self._normalise is None else self._normalise(pixels)

    def fixed_values(self, parts: Parts) -> list[FixedValues]:
        """Each sample's further inputs; none if the network takes only the inputs, as its first argument."""
        if not parts.fixed and parts.keyword is None:
            return []
        values, self._keyword = values_of_each(parts.fixed, len(parts.inputs)), parts.keyword
        if self._held is None:
            self._held = FixedInputs(self.network)
            self.model = self._prepared(self._held)
            self.hold(values[0])
        return values

    def hold(self, values: FixedValues | None) -> None:
        if self._held is not None and values is not None:
            self._held.hold(values, self._keyword)

    def _prepared(self, network: Any) -> PreparedModel:
        if self._normalise is not None:
            network = Normalised(network, self._normalise.mean, self._normalise.std)
            network.normalise = self._normalise
        prepared = PreparedModel(network)
        prepared.on_passes = self._on_passes
        return prepared
