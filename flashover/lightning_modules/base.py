"""What Flashover's LightningModules share: checkpoints that describe themselves, exact resuming and exact counts."""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torchmetrics import MeanMetric

from flashover import __version__
from flashover import lightning_adapter as adapter
from flashover.callbacks.hyperparameters import log_hyperparameters
from flashover.errors import InputError
from flashover.evaluation.sample_ids import SampleIds
from flashover.models.precision import mixed, native_bfloat16
from flashover.networks import checkpoints, training_sets
from flashover.networks.descriptions import class_path, describe, from_known_library


@contextmanager
def explaining_memory() -> Iterator[None]:
    """A training batch cannot be split behind the user's back, since that would change BatchNorm's statistics."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise InputError(
            "Training ran out of memory. Lower the data's `batch_size` (`--data.batch_size`). For a Victim or an "
            "Extraction, raising the Trainer's `accumulate_grad_batches` to match keeps the size of a step."
        ) from error


class FlashoverModule(LightningModule):
    """A module round one or more networks, the main one being `network`."""

    parts: ClassVar[tuple[str, ...]] = ("network",)
    """The attributes that `load_network` can take from a checkpoint."""

    training_only: ClassVar[tuple[str, ...]] = ("optimizer", "scheduler")
    """Arguments that only the command line can describe, and that evaluation does without."""

    construction_only: ClassVar[tuple[str, ...]] = ()
    """Arguments whose effect is already in a checkpoint's networks."""

    network: nn.Module

    def __init__(self, mixed_precision: bool) -> None:
        super().__init__()
        self.mixed_precision = mixed_precision
        self.run_settings: dict[str, Any] = {}
        training_sets.keep_in_state_dict(self)
        self._seed = int(torch.randint(2**31, ()))
        self._ids: list[SampleIds] = []
        self._means: dict[str, MeanMetric] = {}

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | Path, map_location: Any = "cpu", trust: Collection[str] = (), **overrides: Any
    ) -> Self:
        """The module as it was saved. `trust` lists class paths of your own that may be imported."""
        checkpoint = checkpoints.read_tensors(checkpoint_path)
        stored = checkpoints.stored_part(checkpoint, checkpoint_path)["model"]
        arguments = {k: v for k, v in (stored["init_args"] or {}).items() if k not in cls.training_only}
        own_path = f"{cls.__module__}.{cls.__qualname__}"
        described = {"class_path": own_path, "init_args": arguments}
        module: Self = checkpoints.rebuild(described, cls, checkpoint, checkpoint_path, [own_path, *trust], **overrides)
        module.on_load_checkpoint(checkpoint)
        module.load_state_dict(checkpoint["state_dict"])
        return module.to(map_location)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        with checkpoints.explaining_misfit(self.network, "the checkpoint"):
            return super().load_state_dict(*args, **kwargs)

    @property
    def data(self) -> Any:
        """The user's DataModule, if there is one."""
        return adapter.datamodule(self.trainer)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["flashover"] = {
            "format": checkpoints.FORMAT,
            "version": __version__,
            "model": self.description(),
            "networks": {part: describe(getattr(self, part)) for part in self.parts},
            "data": None if self.data is None else describe(self.data),
            "run": {name: value for name, value in self.run_settings.items() if name != "model"},
            "seed": self._seed,
            training_sets.KEY: training_sets.training_sets(self),
        }

    def description(self) -> dict[str, Any]:
        described = describe(self, skip=self.training_only + self.construction_only)
        configured = self.run_settings.get("model", {})
        training = {name: configured[name] for name in self.training_only if name in configured}
        return {**described, "init_args": {**(described["init_args"] or {}), **training}}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._seed = checkpoint["flashover"]["seed"]
        training_sets.note_training_sets(self, training_sets.stored_training_sets(checkpoint))

    def setup(self, stage: str) -> None:
        adapter.set_up(self.trainer)
        adapter.leave_inference_mode(self.trainer)
        if stage == "fit":
            log_hyperparameters(self.trainer, self, {}, self.description())
            self.train()  # a network passed in eval mode would otherwise train in it
            self._set_layout(torch.channels_last)

    def teardown(self, stage: str) -> None:
        if stage == "fit":
            self._set_layout(torch.contiguous_format)

    def _set_layout(self, layout: torch.memory_format) -> None:
        for network in self.children():
            # Code that calls view() cannot take channels-last, and only the libraries' is known not to.
            if all(from_known_library(class_path(module)) for module in network.modules()):
                for conv in (module for module in network.modules() if isinstance(module, nn.Conv2d)):
                    conv.weight.data = torch.empty_like(conv.weight, memory_format=layout).copy_(conv.weight.data)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        # Random state is not in a checkpoint, so dropout draws from where the run stands.
        seed = hash((self._seed, self.current_epoch, batch_idx, self.global_rank))
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    @explaining_memory()
    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        super().backward(loss, *args, **kwargs)

    def training_precision(self) -> AbstractContextManager[Any]:
        """bfloat16 where the hardware has it, unless the Trainer has been given a precision."""
        if self.mixed_precision and self.trainer.precision == "32-true" and native_bfloat16(self.device):
            return mixed(self.device.type, torch.bfloat16)
        return nullcontext()

    def log_training(self, **values: Tensor) -> None:
        """Logs on the steps that the loggers write, since logging costs as much as a small network's step."""
        if adapter.logs_this_step(self.trainer):
            self.log_dict({f"train/{name}": value.detach().float() for name, value in values.items()}, prog_bar=True)

    def suffix(self, loader: int) -> str:
        return f"/dataloader_{loader}" if len(self._ids) > 1 else ""

    def add_to_means(self, loader: int, counts: Tensor, **values: Tensor) -> None:
        """Takes one value a sample for each `val/` or `test/` figure. Only the samples that `counts` marks are used."""
        counts, suffix = counts.to(self.device), self.suffix(loader)
        for name, value in values.items():
            mean = self._means.setdefault(name + suffix, MeanMetric(nan_strategy="disable").to(self.device))
            mean.update(value.float()[counts])

    def reported(self, means: dict[str, float]) -> dict[str, float]:
        """What to log of an epoch, from its means. Every rank calls this, with the same ones."""
        return means

    def on_validation_epoch_start(self) -> None:
        adapter.require_chosen_weights(self.trainer)
        ranks = adapter.ranks(self.trainer)
        self._ids, self._means = [SampleIds(loader, ranks) for loader in adapter.evaluation_loaders(self.trainer)], {}

    def on_validation_epoch_end(self) -> None:
        self.log_figures(self.reported({name: float(mean.compute()) for name, mean in self._means.items()}))

    def log_figures(self, figures: dict[str, float]) -> None:
        named = {f"{adapter.stage_name(self.trainer)}/{name}": value for name, value in figures.items()}
        adapter.log_shared(self, named, ("accuracy", "agreement"))

    def on_test_epoch_start(self) -> None:
        self.on_validation_epoch_start()

    def on_test_epoch_end(self) -> None:
        self.on_validation_epoch_end()

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self.validation_step(batch, batch_idx, dataloader_idx)
