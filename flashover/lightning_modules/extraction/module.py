"""Training a student on a victim's answers."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor, nn
from torch.utils.data import DataLoader

from flashover.attacks.engine.isolation import isolated
from flashover.digests import digest
from flashover.errors import InputError, require
from flashover.lightning_modules.classifier import ClassifierModule
from flashover.lightning_modules.extraction import head, selection
from flashover.lightning_modules.extraction.answers import AnswerKind, Disclosure
from flashover.lightning_modules.extraction.black_box import BlackBox, load_victim
from flashover.lightning_modules.extraction.measurement import Measurement
from flashover.lightning_modules.extraction.pool import Pool, pool_from_data, pool_from_folder
from flashover.lightning_modules.extraction.queries import Answered, ask_round, round_sizes
from flashover.lightning_modules.extraction.selection import Selection
from flashover.lightning_modules.extraction.views import Views
from flashover.lightning_modules.schedules import OneCycle, scheduled
from flashover.networks import load_network
from flashover.networks.descriptions import describe
from flashover.networks.hub import last_linear
from flashover.runs.batches import inputs_and_labels
from flashover.runs.loaders import training_loader, evaluation_loader
from flashover.runs.outputs import from_rank_zero, patient_group


class Extraction(ClassifierModule):
    """Copies a black-box victim within a budget of queries. The DataModule gives the test images and the default pool.

    Args:
        network: The student.
        victim: A checkpoint; or a function, or its import path, from images in [0, 1] to probabilities or labels.
        budget: How many images the victim is asked about.
        answer: What the victim reveals.
        top_k: How many probabilities a `top_k` answer shows.
        decimals: How many decimals a `rounded` answer has.
        pool: A folder of images to ask about; by default the DataModule's training images, without their labels.
        pool_data: Another DataModule whose training images are the pool.
        pool_limit: The most pool images to hold in memory.
        selection: How queries are chosen: at random, by the student in rounds, or by the pool's class names.
        rounds: How many rounds the student's choice takes. The first is random.
        first_share: The share of the budget that the first of several rounds takes.
        candidates: The most pool images that the student scores in a round, or twice the budget if that is more.
        text_encoder: The Hugging Face model that compares class names.
        fit_head: Fits a pretrained student's last layer in closed form first, and lets that choose all the rounds.
        held_out: The share of the queries that is kept for validation.
        temperature: Softens both sets of logits; a high one matches the logits themselves.
        views: The variations of each image to train on.
        optimizer: Builds the optimizer from the parameters.
        scheduler: Builds the learning-rate schedule from the optimizer.
        transfer_eps: The L∞ budget of the examples that are made on the student and tried on the victim.
        transfer_samples: How many test images get such an example.
        align: Also reports the accuracy after E3's test-time alignment.
        cache: The folder of answers; by default `query_cache` under the Trainer's root folder.
        victim_name: Tells apart victims that one function reaches, such as two versions of a remote model.
        query_batch_size: The most images in one call of the victim.
        seed: Decides the random part of the choice of queries.
        mixed_precision: Trains in bfloat16 where the hardware has it. Evaluation stays in float32.
    """

    # A function's name must never come out of a checkpoint, since it would be imported.
    construction_only = ("victim",)

    def __init__(
        self,
        network: nn.Module,
        victim: str | Callable[..., Any] | None = None,
        budget: int = 2000,
        answer: AnswerKind = "probabilities",
        top_k: int = 3,
        decimals: int = 2,
        pool: str | None = None,
        pool_data: LightningDataModule | None = None,
        pool_limit: int = 200_000,
        selection: Selection = "random",
        rounds: int = 4,
        first_share: float = 0.25,
        candidates: int = 20_000,
        text_encoder: str = "sentence-transformers/all-MiniLM-L6-v2",
        fit_head: bool = False,
        held_out: float = 0.02,
        temperature: float = 100.0,
        views: Views = Views(),  # noqa: B008 - frozen
        optimizer: OptimizerCallable = torch.optim.AdamW,
        scheduler: LRSchedulerCallable | None = OneCycle,
        transfer_eps: float = 8 / 255,
        transfer_samples: int = 200,
        align: bool = False,
        cache: str | None = None,
        victim_name: str = "",
        query_batch_size: int = 256,
        seed: int = 0,
        mixed_precision: bool = True,
    ) -> None:
        super().__init__(network, mixed_precision)
        require(min(budget - 1, rounds, top_k, decimals, query_batch_size, temperature) > 0, _POSITIVE)
        require(0 <= held_out < first_share <= 1, "held_out must be below first_share, and both between 0 and 1.")
        require(pool is None or pool_data is None, "Give pool or pool_data, not both.")
        # In a list, so that a victim that is a module stays out of train mode and of the checkpoint.
        self._victim: list[Any] = [] if victim is None else [victim]
        self.budget, self.answer, self.top_k, self.decimals = budget, answer, top_k, decimals
        self.pool, self.pool_data, self.pool_limit = pool and str(Path(pool).absolute()), pool_data, pool_limit
        self.selection, self.rounds, self.first_share, self.candidates = selection, rounds, first_share, candidates
        self.text_encoder, self.fit_head, self.held_out, self.temperature = (
            text_encoder,
            fit_head,
            held_out,
            temperature,
        )
        self.views, self.optimizer, self.scheduler = views, optimizer, scheduler
        self.transfer_eps, self.transfer_samples, self.align = transfer_eps, transfer_samples, align
        self.cache, self.victim_name, self.query_batch_size = (
            cache and str(Path(cache).absolute()),
            victim_name,
            query_batch_size,
        )
        self.seed = seed
        self.disclosure = Disclosure(answer, top_k, decimals)
        self.asked, self.answers = torch.empty(0, dtype=torch.long), torch.empty(0)
        self._victim_checkpoint = str(Path(victim).absolute()) if _is_file(victim) else None  # type: ignore[arg-type]
        self._stored_plan: str | None = None
        self._features: Tensor | None = None

    @property
    def _sizes(self) -> list[int]:
        by_student = self.selection in ("uncertain", "confident")
        return round_sizes(self.budget, self.rounds if by_student else 1, self.first_share)

    @property
    def _validation_size(self) -> int:
        return int(self.held_out * self.budget)

    def black_box(self, classes: int) -> BlackBox | None:
        """The victim, if this run has been told of one."""
        if not self._victim and not _is_file(self._victim_checkpoint):
            return None
        victim = load_victim(self._victim[0]) if self._victim else load_network(str(self._victim_checkpoint))
        if self._victim_checkpoint is not None and isinstance(victim, nn.Module):
            victim.to(self.device)
        cache = Path(self.cache or Path(self.trainer.default_root_dir, "query_cache"))
        return BlackBox(victim, self.victim_name, classes, cache, self.query_batch_size, self.device)

    def setup(self, stage: str) -> None:
        super().setup(stage)
        patient_group(self.trainer)
        if stage == "fit":
            require(self.trainer.datamodule is not None, "Extraction needs a DataModule, for the images' shape.")  # type: ignore[attr-defined]
            # The student trains and validates on the victim's answers, never on the DataModule's labels.
            self.trainer.fit_loop._data_source.instance = self
            self.trainer.fit_loop.epoch_loop.val_loop._data_source.instance = self

    def on_fit_start(self) -> None:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        example, _ = inputs_and_labels(next(iter(data.test_dataloader())))
        box = self.black_box(self.classes(example.to(self.device)))
        if box is None:
            raise InputError("There is no victim. Give --model.victim: a checkpoint, or the import path of a function.")
        self._box, self._pool = box, self._read_pool(data, example.shape[1:])
        require(
            self.budget <= len(self._pool),
            f"The budget is {self.budget}, but the pool has {len(self._pool)} distinct images.",
        )
        choice = (self._sizes, self.selection, self.candidates, self.fit_head, self.seed, self.disclosure)
        student = describe(self.network) if len(self._sizes) > 1 else None
        self._plan = digest(box.folder.name, self._pool.digest, choice, student)
        require(
            self._stored_plan in (None, self._plan),
            "The checkpoint was trained with another victim, pool or plan of queries, so it cannot be resumed with these.",
        )
        if not len(self.asked):
            self._ask_through(len(self._sizes) if self.fit_head else 1)
            if self.fit_head:
                self._fit_head()
        self._note_bare_labels()

    def _read_pool(self, data: LightningDataModule, shape: torch.Size) -> Pool:
        if self.pool is not None:
            return pool_from_folder(Path(self.pool), shape, self.pool_limit)
        if self.pool_data is not None:
            self.pool_data.prepare_data()
            self.pool_data.setup("fit")
        return pool_from_data(self.pool_data or data, shape, self.pool_limit)

    def train_dataloader(self) -> DataLoader[Any]:
        held = self._validation_size
        answered = Answered(self._pool.images, self.budget - held, lambda: (self.asked[held:], self.answers[held:]))
        batch_size = getattr(self.trainer.datamodule, "batch_size", 128)  # type: ignore[attr-defined]
        return training_loader(answered, batch_size, self.seed, self.trainer)

    def val_dataloader(self) -> Any:
        held = self._validation_size
        return (
            evaluation_loader(Answered(self._pool.images, held, lambda: (self.asked, self.answers)), 256)
            if held
            else []
        )

    def on_train_epoch_start(self) -> None:
        # The rounds are spread over the first 60% of the epochs, and the last epoch has them all.
        epochs = max(1, self.trainer.max_epochs or 1)
        share = 1.0 if self.current_epoch + 1 >= epochs else min(1.0, self.current_epoch / (0.6 * epochs))
        self._ask_through(1 + int(share * (len(self._sizes) - 1)))
        self.log("queries", float(len(self.asked)), sync_dist=True, reduce_fx="max")

    def _ask_through(self, rounds: int) -> None:
        for number, size in enumerate(self._sizes[:rounds]):
            if size and len(self.asked) < sum(self._sizes[: number + 1]):
                plan = self._box.folder / f"plan-{self._plan}-{number}.pt"
                chosen, answers = from_rank_zero(
                    lambda: ask_round(self._box, self._pool, self.asked, size, lambda: self._priority(number), plan),  # noqa: B023
                    self.trainer,
                )
                self.asked = torch.cat([self.asked, chosen])
                self.answers = torch.cat([self.answers, self.disclosure.of(answers)])
                self._note_bare_labels()

    def _note_bare_labels(self) -> None:
        if bool(((self.answers == 0) | (self.answers == 1)).all()):
            self.disclosure = replace(self.disclosure, kind="label")

    def _priority(self, number: int) -> Tensor:
        noise = torch.rand(len(self._pool), generator=torch.Generator().manual_seed(hash((self.seed, number))))
        if self.selection == "class_names":
            task_names = getattr(self.trainer.datamodule, "class_names", ())  # type: ignore[attr-defined]
            if len(self._pool.group_names) > 1 and task_names:
                weights = selection.name_similarity(self._pool.group_names, task_names, self.text_encoder)
                return selection.by_group_weight(self._pool.groups, weights, noise)
            rank_zero_info("The pool or the task has no class names, so the queries are drawn at random.")
        if number == 0:
            return noise
        if self.fit_head:
            rows, logits = self._scored, torch.nn.functional.linear(self._pool_features()[self._scored], *self._ridge())
        else:
            rows = noise.argsort()[: max(self.candidates, 2 * self.budget)]
            rows = rows[~torch.isin(rows, self.asked)]
            logits = self._student_logits(rows)
        rank = selection.by_uncertainty if self.selection == "uncertain" else selection.by_confidence
        return torch.full_like(noise, torch.inf).index_put_(
            (rows,), rank(logits, torch.rand(len(rows), generator=torch.Generator().manual_seed(number)))
        )

    @cached_property
    def _scored(self) -> Tensor:
        """The pool images that a fitted head chooses among."""
        order = torch.randperm(len(self._pool), generator=torch.Generator().manual_seed(self.seed))
        return order[: max(self.candidates, 2 * self.budget)]

    def _student_logits(self, rows: Tensor) -> Tensor:
        with isolated(self.network, self.device, 0), torch.no_grad(), self.training_precision():
            parts = rows.split(64 if self.device.type == "cpu" else 512)
            return torch.cat([self(self._pool.images[part].to(self.device) / 255).float().cpu() for part in parts])

    def _pool_features(self) -> Tensor:
        """What the student's last layer sees of each image that matters, worked out once."""
        if self._features is None:
            choosing = len(self.asked) < self.budget
            rows = torch.cat([self.asked, self._scored]).unique() if choosing else self.asked
            with head.recording_features(self.network) as features:
                self._student_logits(rows)
            found = torch.cat(features).cpu()
            self._features = found.new_zeros(len(self._pool), found.shape[1]).index_put_((rows,), found)
        return self._features

    def _ridge(self) -> tuple[Tensor, Tensor]:
        held = self._validation_size
        targets = self.disclosure.regression_targets(self.answers[held:])
        return head.ridge(self._pool_features()[self.asked[held:]], targets)

    def _fit_head(self) -> None:
        weight, bias = from_rank_zero(self._ridge, self.trainer)
        last_linear(self.network)[1].load_state_dict({"weight": weight, "bias": bias}, strict=False)
        self._features = None

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        images, answers = batch
        images = self.views.of(images, self.current_epoch / max(1, self.trainer.max_epochs or 1))
        weights = self.views.blend_weights(images) if self.views.mixup else None
        with self.training_precision():
            logits = self(images if weights is None else images.roll(1, 0).lerp(images, weights.view(-1, 1, 1, 1)))
        losses = self.disclosure.loss(logits, answers, self.temperature)
        if weights is not None:
            losses = self.disclosure.loss(logits, answers.roll(1, 0), self.temperature).lerp(losses, weights)
        self.log_training(loss=(loss := losses.mean()))
        return loss

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        if self.trainer.state.fn != "fit":
            self.test_step(batch, batch_idx, dataloader_idx)
            return
        images, answers = batch
        logits = self(images)
        loss = self.disclosure.loss(logits, answers, self.temperature)
        counts = self._ids[dataloader_idx].next(len(images)).counts
        self.add_to_means(dataloader_idx, counts, agreement=logits.argmax(1) == answers.argmax(1), loss=loss)

    def on_validation_epoch_start(self) -> None:
        super().on_validation_epoch_start()
        self._measurement = Measurement(self)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        images, labels = self.labelled(batch)
        self._measurement.add(images, labels, self._ids[dataloader_idx].next(len(images)))

    def on_validation_epoch_end(self) -> None:
        super().on_validation_epoch_end()
        if self.trainer.state.fn != "fit":
            self._measurement.conclude()

    def configure_optimizers(self) -> Any:
        return scheduled(self.optimizer(self.network.parameters()), self.scheduler, self.trainer, self._steps())

    def _steps(self) -> int:
        """The length of the run, which Lightning would ask the dataloader for before there are any answers."""
        batch_size = getattr(self.trainer.datamodule, "batch_size", 128)  # type: ignore[attr-defined]
        per_epoch = -(-(self.budget - self._validation_size) // (batch_size * self.trainer.world_size))
        planned = per_epoch * max(1, self.trainer.max_epochs or 1)
        return min(planned, self.trainer.max_steps) if self.trainer.max_steps > 0 else planned

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        state = {"asked": self.asked, "answers": self.answers, "plan": getattr(self, "_plan", self._stored_plan)}
        checkpoint["flashover"]["extraction"] = {**state, "victim_checkpoint": self._victim_checkpoint}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        state = checkpoint["flashover"]["extraction"]
        self.asked, self.answers, self._stored_plan = state["asked"].cpu(), state["answers"].cpu(), state["plan"]
        if not self._victim:
            self._victim_checkpoint = state["victim_checkpoint"]


_POSITIVE = "budget must be 2 or more, and rounds, top_k, decimals, query_batch_size and temperature above zero."


def _is_file(path: object) -> bool:
    return isinstance(path, str | Path) and Path(path).is_file()
