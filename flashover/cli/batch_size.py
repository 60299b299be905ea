"""`flashover batch-size`: the largest batch whose forward and backward pass fits the device."""

from collections.abc import Callable
from typing import Any

import psutil
import torch

from flashover.cli import trainer
from flashover.errors import require
from flashover.evaluation.batches import inputs_and_labels
from flashover.models.isolation import isolated
from flashover.networks.recognisers import SpeechModel

_LIMIT = 2**16


def largest_that_fits(fits: Callable[[int], bool], limit: int) -> int:
    """Doubles, then bisects."""
    good, bad = 0, limit + 1
    while bad - good > 1:
        size = min(limit, max(1, 2 * good)) if bad > limit else (good + bad) // 2
        good, bad = (size, bad) if fits(size) else (good, size)
    return good


def _pass(model: Any, batch: Any, device: torch.device) -> Callable[[int], torch.Tensor]:
    if isinstance(getattr(model, "network", None), SpeechModel):
        longest = max((clip["waveform"] for clip in batch), key=len).to(device)
        return lambda size: sum(z.sum() for z in model.network([longest.clone().requires_grad_()] * size))  # type: ignore[return-value]
    sample = inputs_and_labels(batch)[0][:1].to(device)
    return lambda size: model(sample.repeat_interleave(size, 0).requires_grad_()).sum()


def run(command: str, arguments: list[str]) -> None:
    cli = trainer.run("test", arguments, trainer.SetUpOnly)
    device, data = cli.trainer.strategy.root_device, cli.datamodule
    model = cli.model.to(device).requires_grad_(False)
    cli.trainer.strategy.connect(model)
    data.trainer = cli.trainer
    data.prepare_data()
    data.setup("test")
    loader = data.test_dataloader()
    # Speech comes shortest first, and the longest clip sets the limit.
    one_pass = _pass(model, loader.dataset.__getitems__([len(loader.dataset) - 1]), device)

    def fits(size: int) -> bool:
        try:
            one_pass(size).backward()
        except torch.OutOfMemoryError:
            return False
        return True

    with isolated(model, device, 0):
        # A host that runs out of memory kills the process, so there the answer is worked out and not tried.
        size = _LIMIT if device.type == "cpu" else largest_that_fits(fits, _LIMIT)
        if device.type == "cpu":
            size = min(
                size,
                int(0.5 * psutil.virtual_memory().available / (_kept_bytes(one_pass, 2) - _kept_bytes(one_pass, 1))),
            )
    require(size, f"Not even one sample fits on {device}.")
    print(f"The largest batch that fits on {device}: {size}")


def _kept_bytes(one_pass: Callable[[int], torch.Tensor], size: int) -> int:
    """What autograd holds for the backward pass."""
    kept: dict[int, int] = {}

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        one_pass(size)
    return sum(kept.values()) + size
