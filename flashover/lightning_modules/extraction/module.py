"""Training a student on a victim's answers."""

import copy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn

from flashover import lightning_adapter as adapter
from flashover.datamodules.own_data import OwnData
from flashover.errors import InputError, require
from flashover.evaluation.batches import inputs_and_labels
from flashover.evaluation.extraction import ExtractionRecord
from flashover.files import local_path
from flashover.lightning_modules.base import explaining_memory
from flashover.lightning_modules.classifier import ClassifierModule
from flashover.lightning_modules.extraction.answers import AnswerKind, Disclosure
from flashover.lightning_modules.extraction.black_box import BlackBox
from flashover.lightning_modules.extraction.data import AnsweredData
from flashover.lightning_modules.extraction.measurement import Measurement
from flashover.lightning_modules.extraction.pool import Pool, pool_from_data, pool_from_folder
from flashover.lightning_modules.extraction.queries import Inquiry, QueryPlan
from flashover.lightning_modules.extraction.selection import Selection
from flashover.lightning_modules.extraction.victims import load_victim
from flashover.lightning_modules.extraction.views import Views
from flashover.lightning_modules.schedules import OneCycle, scheduled
from flashover.models.isolation import isolated
from flashover.networks import load_network
from flashover.networks.admission import is_local
from flashover.networks.heads import last_linear
from flashover.networks.outputs import in_parts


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
        max_queries: The most that a test may ask. By default `budget` if the victim is a function, and else no limit.
        align: Also reports the accuracy after E3's test-time alignment.
        cache: The folder of answers; by default `query_cache` under the Trainer's root folder.
        victim_name: Keeps apart the answers of victims that one function reaches, even if they nearly always agree.
        query_batch_size: The most images in one call of the victim.
        seed: Decides the random part of the choice of queries.
        mixed_precision: Trains in bfloat16 where the hardware has it. Evaluation stays in float32.
        logit_adjustment: The share of the pool's leaning toward some classes that the student does not take over (Menon
            et al. 2021). It helps with a foreign pool and few queries, if the task's classes are equally common.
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
        optimizer: OptimizerCallable = torch.optim.Adam,
        scheduler: LRSchedulerCallable | None = OneCycle,
        transfer_eps: float = 8 / 255,
        transfer_samples: int = 200,
        align: bool = False,
        cache: str | None = None,
        victim_name: str = "",
        query_batch_size: int = 256,
        seed: int = 0,
        mixed_precision: bool = True,
        max_queries: int | None = None,
        logit_adjustment: float = 0.0,
    ) -> None:
        super().__init__(network, mixed_precision)
        require(min(budget - 1, rounds, top_k, decimals, query_batch_size, temperature) > 0, _POSITIVE)
        require(0 <= held_out < first_share <= 1, "held_out must be below first_share, and both between 0 and 1.")
        require(max_queries is None or max_queries >= 0, f"max_queries must be zero or more, not {max_queries}.")
        require(0 <= logit_adjustment <= 1, f"logit_adjustment must be between 0 and 1, not {logit_adjustment}.")
        require(pool is None or pool_data is None, "Give pool or pool_data, not both.")
        # In a list, so that a victim that is a module stays out of train mode and of the checkpoint.
        self._victim: list[Any] = [] if victim is None else [victim]
        self.budget, self.answer, self.top_k, self.decimals = budget, answer, top_k, decimals
        self.pool, self.pool_data, self.pool_limit = pool and str(local_path(pool).absolute()), pool_data, pool_limit
        self.selection, self.rounds, self.first_share, self.candidates = selection, rounds, first_share, candidates
        self.text_encoder, self.fit_head = text_encoder, fit_head
        self.held_out, self.temperature, self.logit_adjustment = held_out, temperature, logit_adjustment
        self.views, self.optimizer, self.scheduler = views, optimizer, scheduler
        self.transfer_eps, self.transfer_samples, self.align = transfer_eps, transfer_samples, align
        self.cache, self.victim_name = cache and str(local_path(cache).absolute()), victim_name
        self.query_batch_size, self.seed, self.max_queries = query_batch_size, seed, max_queries
        choice = (selection, rounds, first_share, candidates, text_encoder, fit_head)
        self.plan = QueryPlan(budget, *choice, int(held_out * budget), seed)
        self.disclosure = Disclosure(answer, top_k, decimals)
        self._victim_checkpoint = str(Path(str(victim)).absolute()) if _is_file(victim) else None
        self._inquiry: Inquiry | None = None
        self._stored: dict[str, Any] = {"asked": torch.empty(0).long(), "answers": torch.empty(0), "plan": None}

    @property
    def inquiry(self) -> Inquiry:
        assert self._inquiry is not None
        return self._inquiry

    @property
    def queries(self) -> int:
        """How much of the budget has been spent."""
        return len(self._state()["asked"])

    def _state(self) -> dict[str, Any]:
        if self._inquiry is None:
            return self._stored
        return {"asked": self._inquiry.asked, "answers": self._inquiry.answers, "plan": self._inquiry.digest}

    def _black_box(self, example: Tensor) -> BlackBox | None:
        """The victim, if this run has been told of one."""
        if not self._victim and not _is_file(self._victim_checkpoint):
            return None
        victim = load_victim(self._victim[0]) if self._victim else load_network(str(self._victim_checkpoint))
        if isinstance(victim, nn.Module) and not any(victim is given for given in self._victim):
            victim.to(self.device)
        cache = Path(self.cache or Path(self.trainer.default_root_dir, "query_cache"))
        return BlackBox(victim, self.victim_name, self.classes(example), cache, self.query_batch_size, self.device)

    @property
    def data(self) -> Any:
        return data.source if isinstance(data := super().data, AnsweredData) else data

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "fit":
            require(self.data is not None, "Extraction needs a DataModule, for the images' shape.")
            adapter.attach_datamodule(self.trainer, AnsweredData(self.data, self.plan))

    def teardown(self, stage: str) -> None:
        super().teardown(stage)
        if stage == "fit":
            adapter.attach_datamodule(self.trainer, self.data)

    def on_fit_start(self) -> None:
        example, _ = inputs_and_labels(next(iter(self.data.test_dataloader())))
        box, answered, ranks = self._black_box(example.to(self.device)), super().data, adapter.ranks(self.trainer)
        if box is None:
            raise InputError("There is no victim. Give --model.victim: a checkpoint, or the import path of a function.")
        pool, earlier = self._read_pool(self.data, example.shape[1:]), self._state()
        student = (self.network, self._student_logits, answered.class_names, ranks)
        inquiry = Inquiry(self.plan, box, pool, self.disclosure, *student, earlier["asked"], earlier["answers"])
        require(
            earlier["plan"] in (None, inquiry.digest) and inquiry.victim_unchanged(),
            "The checkpoint was trained with another victim, pool or plan of queries, so cannot be resumed with these.",
        )
        self._inquiry = answered.inquiry = inquiry
        inquiry.ask_through(self.rounds if self.fit_head else 1)
        self.disclosure = inquiry.disclosure
        if self.fit_head and earlier["plan"] is None:
            weight, bias = ranks.from_rank_zero(inquiry.fitted_head)
            last_linear(self.network)[1].load_state_dict({"weight": weight, "bias": bias}, strict=False)

    def _student_logits(self, images: Tensor) -> Tensor:
        with isolated(self.network, self.device, 0), torch.no_grad(), self.training_precision():
            # Divided on the host, since a GPU multiplies by the reciprocal and gives other floats.
            return in_parts(self, (images / 255).to(self.device)).float().cpu()

    def _read_pool(self, data: LightningDataModule, shape: torch.Size) -> Pool:
        if self.pool is not None:
            return pool_from_folder(Path(self.pool), shape, self.pool_limit)
        if self.pool_data is None:
            return pool_from_data(data, shape, self.pool_limit)
        source = self.pool_data
        if isinstance(source, OwnData) and source.root != getattr(data, "root", None):
            source = copy.copy(source)
            source.test_share = 0  # nothing is tested on the pool
        source.prepare_data()
        source.setup("fit")
        return pool_from_data(source, shape, self.pool_limit)

    def on_train_epoch_start(self) -> None:
        # The rounds are spread over the first 60% of the epochs, and the last epoch has them all.
        epochs = max(1, self.trainer.max_epochs or 1)
        share = 1.0 if self.current_epoch + 1 >= epochs else min(1.0, self.current_epoch / (0.6 * epochs))
        self.inquiry.ask_through(1 + int(share * (self.rounds - 1)))
        adapter.log_shared(self, {"queries": self.queries, "recheck_queries": self.inquiry.victim.rechecks})

    @explaining_memory()
    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        images, answers = batch
        count = max(1, round(self.views.share * len(images))) if self.views.share else 0
        varied, weights = self._varied(images[:count]) if count else (images[:0], None)
        with self.training_precision():
            logits = self(varied if count == len(images) else torch.cat([varied, images[count:]]))
        logits = self._as_on_the_pool(logits)
        loss_of_views = partial(
            self.disclosure.loss, logits[:count], temperature=self.views.temperature or self.temperature
        )
        losses = loss_of_views(answers[:count])
        if weights is not None:
            losses = loss_of_views(answers[:count].roll(1, 0)).lerp(losses, weights)
        if count < len(images):
            losses = torch.cat([losses, self.disclosure.loss(logits[count:], answers[count:], self.temperature)])
        self.log_training(loss=(loss := losses.mean()))
        return loss

    def _as_on_the_pool(self, logits: Tensor) -> Tensor:
        if not self.logit_adjustment:
            return logits
        return logits + self.logit_adjustment * self.inquiry.leaning.to(logits.device)

    def _varied(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        """The views; and, under mixup, each one's weight against the one before it."""
        images = self.views.of(images, self.current_epoch / max(1, self.trainer.max_epochs or 1))
        if not self.views.mixup:
            return images, None
        weights = self.views.blend_weights(images)
        return images.roll(1, 0).lerp(images, weights.view(-1, 1, 1, 1)), weights

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        if not adapter.fitting(self.trainer):
            self.test_step(batch, batch_idx, dataloader_idx)
            return
        images, answers = batch
        logits = self._as_on_the_pool(self(images))
        loss = self.disclosure.loss(logits, answers, self.temperature)
        counts = self._ids[dataloader_idx].next(len(images)).counts
        self.add_to_means(dataloader_idx, counts, agreement=logits.argmax(1) == answers.argmax(1), loss=loss)

    def on_validation_epoch_start(self) -> None:
        super().on_validation_epoch_start()
        if not adapter.fitting(self.trainer):
            transfer = self.transfer_eps, self.transfer_samples
            self.start_evaluators(
                Measurement(self, self.device, self._black_box, *transfer, self.align, self._test_limit)
            )

    def _test_limit(self, box: BlackBox) -> int | None:
        """For each dataloader."""
        if self.max_queries is None and isinstance(box.victim, nn.Module):
            return None
        most = self.budget if self.max_queries is None else self.max_queries
        return most // len(adapter.evaluation_loaders(self.trainer))

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._evaluators[dataloader_idx].add(self.labelled(batch))

    def reported(self, means: dict[str, float]) -> dict[str, float]:
        if adapter.fitting(self.trainer):
            return means
        evaluators, self._evaluators = self._evaluators, []
        measurement, records = evaluators[0].attacker, [r for each in evaluators for r in each.conclude().records]
        assert isinstance(measurement, Measurement)
        shares, asked = measurement.figures(records, adapter.ranks(self.trainer))
        if missing := [name for name in ("agreement", "transfer_rate") if name not in shares]:
            rank_zero_warn(f"Left out: {' and '.join(missing)}. {self._why_left_out()}")
        folder = adapter.new_run_folder(self.trainer, f"{adapter.stage_name(self.trainer)}/extraction")
        if self.trainer.is_global_zero:
            ExtractionRecord(self.queries, str(self.disclosure), asked, shares).write(folder)
        counts = {"queries": float(self.queries), "measurement_queries": float(asked)}
        return {name: share.value for name, share in shares.items()} | counts

    def _why_left_out(self) -> str:
        if self._victim or _is_file(self._victim_checkpoint):
            return "That needs more max_queries or transfer_samples, and test images that the victim gets right."
        return "That needs the victim, which a checkpoint never holds. Give --model.victim again."

    def configure_optimizers(self) -> Any:
        return scheduled(self.optimizer(self.network.parameters()), self.scheduler, self.trainer, self._steps())

    def _steps(self) -> int:
        """The length of the run, which Lightning would ask the dataloader for before there are any answers."""
        per_epoch = adapter.datamodule(self.trainer).batches_in_epoch(self.trainer.world_size)
        planned = per_epoch * max(1, self.trainer.max_epochs or 1)
        return min(planned, self.trainer.max_steps) if self.trainer.max_steps > 0 else planned

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["flashover"]["extraction"] = {**self._state(), "victim_checkpoint": self._victim_checkpoint}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        state = checkpoint["flashover"]["extraction"]
        self._inquiry = None
        self._stored = {"asked": state["asked"].cpu(), "answers": state["answers"].cpu(), "plan": state["plan"]}
        if not self._victim and is_local(str(state["victim_checkpoint"])):
            self._victim_checkpoint = state["victim_checkpoint"]


_POSITIVE = "budget must be 2 or more, and rounds, top_k, decimals, query_batch_size and temperature above zero."


def _is_file(path: object) -> bool:
    return isinstance(path, str | Path) and Path(path).is_file()
