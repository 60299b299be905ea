"""Pretrained classifiers by name, which see their images as their own pipelines would give them."""

import re
from typing import Any, ClassVar, Literal

import torch.nn.functional as F
from PIL.Image import Image
from torch import Tensor, nn

from flashover.errors import InputError, require
from flashover.networks import hub_sources
from flashover.networks.normalised import Normalise
from flashover.networks.outputs import logits_in


def _needs_no_download(name: str) -> bool:
    library, _, model = name.partition("/")
    if library in hub_sources.LIBRARIES:
        return bool(re.fullmatch(r"[\w.-]+", model))
    return hub_sources.cached_folder(name) is not None


class HubModel(nn.Module):
    """A torchvision, timm or Hugging Face image classifier that takes RGB pixels in [0, 1].

    Args:
        name: `torchvision/resnet50`, `timm/resnet18.a1_in1k`, or any other Hugging Face name.
        classes: Gives it a new last layer with this many outputs.
        pretrained: False starts from random weights.
        size: Resizes the images to this many pixels a side, inside the network; `any` takes them as they come. By
            default, unless it has new layers, images of another size than its own are scaled and cropped as it expects.
        small_stem: For a ResNet on tiny images: a new 3×3 first convolution of stride 1, and no max-pool.
    """

    rebuilt_with: ClassVar[dict[str, Any]] = {"pretrained": False}
    """A checkpoint brings its own weights, so nothing need be downloaded to open one."""

    safe_text: ClassVar[dict[str, Any]] = {"name": _needs_no_download}
    """Which names a checkpoint may give."""

    def __init__(
        self,
        name: str,
        classes: int | None = None,
        pretrained: bool = True,
        size: int | Literal["any"] | None = None,
        small_stem: bool = False,
    ) -> None:
        super().__init__()
        self.name, self.classes, self.pretrained = name, classes, pretrained
        self.size, self.small_stem = size, small_stem
        self._side = None if size == "any" else size
        library, _, model = name.partition("/")
        try:
            if library in hub_sources.LIBRARIES:
                found = hub_sources.LIBRARIES[library](model, classes, pretrained, self._side)
            else:
                found = hub_sources.from_hugging_face(name, classes, pretrained)
        except InputError:
            raise
        except (OSError, RuntimeError, ValueError, KeyError) as error:
            raise InputError(f"The model {name} could not be loaded: {str(error).splitlines()[0]}") from error
        self.network, self.class_names, self._pipeline = found.network, found.class_names, found.pipeline
        self.normalise = Normalise(self._pipeline.mean, self._pipeline.std)
        self.input_shape = self._pipeline.shape if self._side is None and not small_stem else None
        self.starts_untrained = classes is not None or small_stem or not pretrained
        if small_stem:
            require(hasattr(self.network, "conv1") and hasattr(self.network, "maxpool"), f"{name} has no ResNet stem.")
            self.network.conv1 = nn.Conv2d(3, self.network.conv1.out_channels, 3, 1, 1, bias=False)
            self.network.maxpool = nn.Identity()

    def frame(self, image: Image) -> Tensor:
        """A photo scaled and cropped by the model's own pipeline, as uint8 pixels."""
        return self._pipeline.frame(image)

    def forward(self, x: Tensor) -> Tensor:
        if self._side is not None and x.shape[2:] != (self._side, self._side):
            x = F.interpolate(x, self._side, mode="bicubic")
        elif self.size is None and self.classes is None and self.input_shape and x.shape[1:] != self.input_shape:
            x = self._pipeline.frame_batch(x)
        return logits_in(self.network(self._pipeline.in_channel_order(self.normalise(x))), len(x))
