"""Pretrained classifiers by name, with their own normalisation moved inside."""

from typing import Any, ClassVar

import torch.nn.functional as F
from torch import Tensor, nn

from flashover.errors import InputError, require
from flashover.extras import import_extra
from flashover.networks.normalised import Normalise
from flashover.networks.outputs import logits_in


class HubModel(nn.Module):
    """A torchvision, timm or Hugging Face image classifier that takes pixels in [0, 1].

    Args:
        name: `torchvision/resnet50`, `timm/resnet18.a1_in1k`, or any other Hugging Face name.
        classes: Gives it a new last layer with this many outputs.
        pretrained: False starts from random weights.
        size: Resizes the images to this many pixels a side, inside the network.
        small_stem: For a ResNet on tiny images: a new 3×3 first convolution of stride 1, and no max-pool.
    """

    rebuilt_with: ClassVar[dict[str, Any]] = {"pretrained": False}
    """A checkpoint brings its own weights, so nothing need be downloaded to open one."""

    def __init__(
        self,
        name: str,
        classes: int | None = None,
        pretrained: bool = True,
        size: int | None = None,
        small_stem: bool = False,
    ) -> None:
        super().__init__()
        self.name, self.classes, self.pretrained = name, classes, pretrained
        self.size, self.small_stem = size, small_stem
        library, _, model = name.partition("/")
        try:
            load = {"timm": self._from_timm, "torchvision": self._from_torchvision}.get(library)
            self.network, mean, std, self.class_names, side = load(model) if load else self._from_hugging_face()
        except InputError:
            raise
        except (OSError, RuntimeError, ValueError, KeyError) as error:
            raise InputError(f"The model {name} could not be loaded: {str(error).splitlines()[0]}") from error
        self.normalise = Normalise(mean, std)
        self.input_shape = (3, side, side) if size is None and not small_stem else None
        if small_stem:
            require(hasattr(self.network, "conv1") and hasattr(self.network, "maxpool"), f"{name} has no ResNet stem.")
            self.network.conv1 = nn.Conv2d(3, self.network.conv1.out_channels, 3, 1, 1, bias=False)
            self.network.maxpool = nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        if self.size is not None and x.shape[2:] != (self.size, self.size):
            x = F.interpolate(x, self.size, mode="bicubic")
        return logits_in(self.network(self.normalise(x)), len(x))

    def _from_timm(self, model: str) -> Any:
        import timm

        options: dict[str, Any] = {} if self.classes is None else {"num_classes": self.classes}
        require(timm.is_model(model), f"timm has no model named {model}.")
        if self.size is not None and getattr(timm.get_pretrained_cfg(model), "fixed_input_size", False):
            options["img_size"] = self.size
        network = timm.create_model(model, self.pretrained, **options)
        config = network.pretrained_cfg
        imagenet = self.classes is None and config["num_classes"] == 1000
        return network, config["mean"], config["std"], imagenet_names() if imagenet else [], config["input_size"][-1]

    def _from_torchvision(self, model: str) -> Any:
        from torchvision import models

        weights = models.get_model_weights(model)["DEFAULT"]
        # These two rescale their input, and have extra heads, only when they are given weights.
        options = {"transform_input": True, "init_weights": False} if model in ("googlenet", "inception_v3") else {}
        options |= {"aux_logits": False} if model == "googlenet" and not self.pretrained else {}
        network = models.get_model(model, weights=weights if self.pretrained else None, **options)
        if self.classes is not None:
            name, head = last_linear(network)
            network.set_submodule(name, nn.Linear(head.in_features, self.classes))
        names = weights.meta["categories"] if self.classes is None else []
        return network, weights.transforms().mean, weights.transforms().std, names, weights.transforms().crop_size[0]

    def _from_hugging_face(self) -> Any:
        transformers = import_extra("transformers", "hub")
        options = {} if self.classes is None else {"num_labels": self.classes}
        config = transformers.AutoConfig.from_pretrained(self.name, trust_remote_code=False, **options)
        auto = transformers.AutoModelForImageClassification
        if self.pretrained:
            network = auto.from_pretrained(self.name, config=config, ignore_mismatched_sizes=bool(options))
        else:
            network = auto.from_config(config, trust_remote_code=False)
        processor = transformers.AutoImageProcessor.from_pretrained(self.name, trust_remote_code=False)
        mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else ([0.0], [1.0])
        names = [] if options else [config.id2label[n] for n in range(config.num_labels)]
        return network, mean, std, names, getattr(config, "image_size", 224)


def imagenet_names() -> list[str]:
    from timm.data import ImageNetInfo

    return list(ImageNetInfo().label_descriptions())


def last_linear(network: nn.Module) -> tuple[str, nn.Linear]:
    layers = [(name, module) for name, module in network.named_modules() if isinstance(module, nn.Linear)]
    require(layers, f"{type(network).__name__} has no linear last layer.")
    return layers[-1]
