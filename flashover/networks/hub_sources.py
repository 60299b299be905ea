"""Getting a classifier, its pipeline and its class names from timm, torchvision or Hugging Face."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from flashover.errors import require
from flashover.extras import import_extra
from flashover.networks.heads import last_linear
from flashover.networks.pipelines import Pipeline, pipeline_of_processor

_GIVE_CLASSES = "so its answers would be arbitrary. Name a classifier, or give `classes` and train a new last layer."


class Found(NamedTuple):
    network: Any
    pipeline: Pipeline
    class_names: Sequence[str]


def from_timm(model: str, classes: int | None, pretrained: bool, size: int | None) -> Found:
    import timm

    options: dict[str, Any] = {} if classes is None else {"num_classes": classes}
    require(timm.is_model(model), f"timm has no model named {model}.")
    published = timm.get_pretrained_cfg(model)
    require(classes or getattr(published, "num_classes", True), f"timm/{model} has no last layer, {_GIVE_CLASSES}")
    if size is not None and getattr(published, "fixed_input_size", False):
        options["img_size"] = size
    network = timm.create_model(model, pretrained, **options)
    data = timm.data.resolve_data_config(model=network)
    framing = timm.data.create_transform(**data, normalize=False)
    imagenet = classes is None and network.pretrained_cfg["num_classes"] == 1000
    pipeline = Pipeline(framing, tuple(data["input_size"]), data["mean"], data["std"])
    return Found(network, pipeline, imagenet_names() if imagenet else [])


def from_torchvision(model: str, classes: int | None, pretrained: bool, size: int | None) -> Found:
    from timm.data.transforms import MaybePILToTensor
    from torchvision import models, transforms

    # Its detectors and segmenters would download a backbone whatever `pretrained` says.
    require(model.lower() in models.list_models(models), f"torchvision has no classifier named {model}.")
    weights = models.get_model_weights(model)["DEFAULT"]
    # These two rescale their input, and have extra heads, only when they are given weights.
    options = {"transform_input": True, "init_weights": False} if model in ("googlenet", "inception_v3") else {}
    options |= {"aux_logits": False} if model == "googlenet" and not pretrained else {}
    own = weights.transforms()
    # One ViT's weights are for larger images than its architecture's default.
    options |= {"image_size": own.crop_size[0]} if model.startswith("vit_") and not pretrained else {}
    network = models.get_model(model, weights=weights if pretrained else None, **options)
    if classes is not None:
        name, head = last_linear(network)
        network.set_submodule(name, nn.Linear(head.in_features, classes))
    steps = [transforms.Resize(own.resize_size, own.interpolation), transforms.CenterCrop(own.crop_size[0])]
    pipeline = Pipeline(transforms.Compose([*steps, MaybePILToTensor()]), (3, *own.crop_size * 2), own.mean, own.std)
    return Found(network, pipeline, weights.meta["categories"] if classes is None else [])


LIBRARIES = {"timm": from_timm, "torchvision": from_torchvision}


def from_hugging_face(name: str, classes: int | None, pretrained: bool) -> Found:
    transformers = import_extra("transformers", "hub")
    source = name if pretrained else cached_folder(name) or name
    options = {} if classes is None else {"num_labels": classes}
    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False, **options)
    auto, safely = transformers.AutoModelForImageClassification, {"trust_remote_code": False, "dtype": torch.float32}
    if pretrained:
        safely["use_kernels"] = False  # on a GPU they would be downloaded whenever the model changes mode
        network, loading = auto.from_pretrained(
            source, config=config, ignore_mismatched_sizes=bool(options), output_loading_info=True, **safely
        )
        missing = unloaded(loading["missing_keys"])
        require(options or not missing, f"{name} has no trained weights for {missing}, {_GIVE_CLASSES}")
    else:
        network = auto.from_config(config, **safely)
    processor = transformers.AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
    pipeline = pipeline_of_processor(processor, getattr(config, "num_channels", 3))
    return Found(network, pipeline, [] if options else [config.id2label[n] for n in range(config.num_labels)])


def unloaded(missing_keys: Collection[str]) -> str:
    """Names a few of the weights that a Hugging Face model left random, apart from those that only training reads."""
    unread = ("num_batches_tracked", "mask_token", "masked_spec_embed")
    return ", ".join(sorted(key for key in missing_keys if not key.endswith(unread))[:3])


def cached_folder(name: str) -> str | None:
    """Where a Hugging Face model's settings are, if this machine has fetched them before."""
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # not the name of a repository
        if isinstance(config := try_to_load_from_cache(name, "config.json"), str):
            folder = Path(config).parent
            return str(folder) if any(folder.glob("*processor_config.json")) else None
    return None


def imagenet_names() -> list[str]:
    from timm.data import ImageNetInfo

    return list(ImageNetInfo().label_descriptions())
