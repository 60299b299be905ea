"""The model and the samples on which the checks run."""

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flashover.attacks import PreparedModel
from flashover.datamodules import MNISTSample
from flashover.networks import ResNet8

T = TypeVar("T")


@dataclass
class Workload:
    """A trained network with some of MNISTSample's first test digits, all on the host, and the device to try."""

    network: nn.Module
    inputs: Tensor
    labels: Tensor
    device: torch.device

    @cached_property
    def batch(self) -> tuple[Tensor, Tensor]:
        return self.inputs.to(self.device), self.labels.to(self.device)

    def prepared(self, *, fast: bool, around: Callable[[nn.Module], nn.Module] = lambda same: same) -> PreparedModel:
        """A copy on the device, with its set-up done."""
        prepared = PreparedModel(around(copy.deepcopy(self.network).to(self.device)).eval(), fast=fast)
        prepared.tune_now(self.batch[0])
        return prepared

    def true_logits(self, inputs: Tensor) -> Tensor:
        """In float64 on the host, which shares no kernel with either path."""
        return self._reference(inputs.cpu().double())

    @cached_property
    def _reference(self) -> nn.Module:
        return copy.deepcopy(self.network).double().requires_grad_(False)

    def timed(self, work: Callable[[], T]) -> tuple[T, float]:
        start, result = time.perf_counter(), work()
        torch.zeros((), device=self.device).item()  # waits for the device
        return result, time.perf_counter() - start


def trained_network() -> nn.Module:
    """Has all that the fast path changes: wide convolutions, BatchNorm, pooling and a dense layer."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        network, batches = ResNet8((1, 28, 28), width=16), MNISTSample(batch_size=32).train_dataloader()
    optimizer = torch.optim.Adam(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, len(batches))
    for images, labels in batches:
        optimizer.zero_grad()
        F.cross_entropy(network(images), labels).backward()
        optimizer.step()
        schedule.step()
    return network.eval()


def digits(count: int) -> tuple[Tensor, Tensor]:
    return MNISTSample().test_set.__getitems__(range(count))
