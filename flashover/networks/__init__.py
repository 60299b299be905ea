"""Architectures, and loading one from a checkpoint. Each takes pixels in [0, 1] and returns logits."""

from flashover.networks.checkpoints import load_network
from flashover.networks.deep import VGG16, GoogLeNet, ResNet8, ResNet18
from flashover.networks.generators import ConditionalGenerator, FlatGenerator, GatedGenerator
from flashover.networks.hub import HubModel
from flashover.networks.normalised import Normalised
from flashover.networks.small import CNNet, FCNet, LeNet, TwoScaleNet

__all__ = [
    "VGG16",
    "CNNet",
    "ConditionalGenerator",
    "FCNet",
    "FlatGenerator",
    "GatedGenerator",
    "GoogLeNet",
    "HubModel",
    "LeNet",
    "Normalised",
    "ResNet8",
    "ResNet18",
    "TwoScaleNet",
    "load_network",
]
