"""AdvExGAN: a generator that learns to fool a classifier in one forward pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn

from flashover import lightning_adapter as adapter
from flashover.attacks import Audit, PreparedModel
from flashover.attacks.generator import COLLAPSED_BELOW, strength
from flashover.errors import InputError, require
from flashover.evaluation.tensors import TensorAttacker
from flashover.goals import Classification
from flashover.lightning_modules.base import explaining_memory
from flashover.lightning_modules.classifier import ClassifierModule
from flashover.lightning_modules.schedules import OneCycle, RunSchedule, scheduled
from flashover.networks import load_network
from flashover.networks.outputs import in_parts
from flashover.networks.sources import open_model
from flashover.reports import pictures, plots


class AdvExGAN(ClassifierModule):
    """Trains G to minimise loss(D(x + ε·G(x))) + α · max(‖G(x)‖_p, floor), where D is the classifier.

    Args:
        generator: From images, and a class for each, to perturbations in [−1, 1].
        classifier: A checkpoint to take the classifier from.
        network: The classifier itself, in place of a checkpoint.
        mode: Whether the classifier is frozen, learns on clean images, or learns on the perturbed ones too.
        eps: The L∞ budget.
        loss: The published probability of the true label, or a margin, whose gradient does not vanish.
        confidence: The margin loss stops pushing at this many logits past the boundary.
        alpha: The weight of the norm penalty.
        p: Its order.
        floor: The norm below which it is constant.
        target: The class to reach, or "random" to reach whichever class it is told; untargeted by default.
        optimizer: Builds the generator's optimizer.
        classifier_optimizer: Builds the classifier's.
        scheduler: Builds the learning-rate schedule of each.
        audit_samples: How many validation or test images also meet `Audit`.
        mixed_precision: Trains in bfloat16 where the hardware has it. Evaluation stays in float32.
    """

    parts = ("network", "generator")
    training_only = ("optimizer", "classifier_optimizer", "scheduler")
    construction_only = ("classifier",)

    def __init__(
        self,
        generator: nn.Module,
        classifier: str | None = None,
        network: nn.Module | None = None,
        mode: Literal["frozen", "joint", "adversarial"] = "frozen",
        eps: float = 8 / 255,
        loss: Literal["margin", "likelihood"] = "margin",
        confidence: float = 5.0,
        alpha: float = 0.0,
        p: float = 4.0,
        floor: float = 1e-3,
        target: int | Literal["random"] | None = None,
        optimizer: OptimizerCallable = torch.optim.Adam,
        classifier_optimizer: OptimizerCallable = torch.optim.Adam,
        scheduler: LRSchedulerCallable | None = OneCycle,
        audit_samples: int = 200,
        mixed_precision: bool = True,
    ) -> None:
        if classifier is not None:
            network = classifier if isinstance(classifier, nn.Module) else _classifier(classifier, network)
        if network is None:
            raise InputError("There is no classifier. Give --model.classifier a checkpoint, or --model.network.")
        super().__init__(network, mixed_precision)
        require(0 < eps <= 1, f"eps must be above 0 and at most 1, not {eps}. For pixel levels, write {eps:g}/255.")
        require(mode in ("frozen", "joint", "adversarial"), f"There is no mode {mode!r}.")
        require(audit_samples > 0, "audit_samples must be above zero.")
        self.automatic_optimization = False
        self.generator, self.mode, self.eps, self.target = generator, mode, eps, target
        self.audit_samples = audit_samples
        self.loss, self.confidence, self.alpha, self.p, self.floor = loss, confidence, alpha, p, floor
        self.optimizer, self.classifier_optimizer, self.scheduler = optimizer, classifier_optimizer, scheduler
        self._keeps_classifier = classifier is not None and mode == "frozen"
        self._frozen: PreparedModel | None = None
        self._shown: tuple[Tensor, Tensor] | None = None

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.network.train(mode and self.mode != "frozen")
        return self

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        if self._keeps_classifier:
            # The classifier that the user has just named wins over the one that the generator was trained against.
            generator = {k: v for k, v in checkpoint["state_dict"].items() if not k.startswith("network.")}
            checkpoint["state_dict"] = generator | self.network.state_dict(prefix="network.")

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self._frozen, self._thawed = None, [p for p in self.network.parameters() if p.requires_grad]
        if stage == "fit" and self.mode == "frozen":
            self.network.requires_grad_(False)

    def teardown(self, stage: str) -> None:
        super().teardown(stage)
        self._frozen = None
        for parameter in self._thawed:
            parameter.requires_grad_(True)

    def configure_optimizers(self) -> Any:
        optimizers = [self.optimizer(self.generator.parameters())]
        if self.mode != "frozen":
            optimizers.append(self.classifier_optimizer(self.network.parameters()))
        return [scheduled(optimizer, self.scheduler, self.trainer, self._batches()) for optimizer in optimizers]

    def _batches(self) -> float:
        # max_steps counts every optimizer's steps.
        steps, each = self.trainer.estimated_stepping_batches, ("frozen", "joint", "adversarial").index(self.mode) + 1
        return min(steps, self.trainer.max_steps // each) if self.trainer.max_steps > 0 else steps

    def perturbed(self, images: Tensor, outputs: Tensor, scale: float = 1.0) -> Tensor:
        return (images + scale * self.eps * outputs.float()).clamp(0, 1)

    def generator_loss(self, logits: Tensor, outputs: Tensor, anchors: Tensor) -> Tensor:
        """One value a sample. `anchors` are the labels, or the targets."""
        targeted = self.target is not None
        if self.loss == "margin":
            fooling = F.relu(self.confidence - Classification(targeted).margin(logits.float(), anchors[:, None]))[:, 0]
        else:
            likelihood = logits.float().softmax(1).gather(1, anchors[:, None])[:, 0]
            fooling = 1 - likelihood if targeted else likelihood
        if not self.alpha:
            return fooling
        size = torch.linalg.vector_norm(outputs.float().flatten(1), self.p, 1)
        return fooling + self.alpha * size.clamp_min(self.floor)

    @explaining_memory()
    def training_step(self, batch: Any, batch_idx: int) -> None:
        images, labels = self.labelled(batch)
        anchors, logged = self._anchors(images, labels, torch.randint_like(labels, 2**20)), {}
        if self.mode != "frozen":
            logged["classifier_loss"] = self._classifier_step(images, labels)
        with self.training_precision():
            outputs = self.generator(images, anchors)
        adversarial = self.perturbed(images, outputs)
        logits = self._logits_for_generator(adversarial)
        losses = self.generator_loss(logits, outputs, anchors)
        self._step(0, losses.mean())
        adversarial_loss = F.cross_entropy(logits.detach().float(), labels)
        if self.mode == "adversarial":
            self._classifier_step(adversarial.detach(), labels)
        self._advance_schedules("step")
        self.log_training(
            **{"classifier_loss": adversarial_loss, **logged},
            generator_loss=losses.mean(),
            perturbation_rms=self.eps * strength(outputs.detach()).mean(),
            adversarial_accuracy=(logits.argmax(1) == labels).float().mean(),
        )

    def on_train_epoch_end(self) -> None:
        self._advance_schedules("epoch")

    def _advance_schedules(self, interval: str) -> None:
        for config in self.trainer.lr_scheduler_configs:
            if isinstance(config.scheduler, RunSchedule) == (interval == "step"):
                config.scheduler.step()  # type: ignore[call-arg]

    def _anchors(self, images: Tensor, labels: Tensor, draws: Tensor) -> Tensor:
        classes = self.classes(images)
        if self.target == "random":
            return (labels + 1 + draws % (classes - 1)) % classes
        require(self.target is None or 0 <= int(self.target) < classes, f"The classifier has no class {self.target}.")
        return labels if self.target is None else torch.full_like(labels, int(self.target))

    def _classifier_step(self, images: Tensor, labels: Tensor) -> Tensor:
        with self.training_precision():
            loss = F.cross_entropy(self(images).float(), labels)
        self._step(1, loss)
        return loss

    def _logits_for_generator(self, images: Tensor) -> Tensor:
        """The classifier in eval mode, with no gradient for its weights."""
        if self.mode != "frozen":
            with self._classifier_held(), self.training_precision():
                return self(images)
        if self._frozen is None:
            self._frozen = PreparedModel(self.network)
            self._frozen.tune_now(images)
        # The mean over a batch would make gradients too small for a GPU's float16.
        with torch.autocast(self.device.type, enabled=False):
            return (self._frozen.coarse if self.device.type == "cpu" else self._frozen.exact)(images)

    @contextmanager
    def _classifier_held(self) -> Iterator[None]:
        self.network.eval().requires_grad_(False)
        yield
        self.network.train()
        for parameter in self._thawed:
            parameter.requires_grad_(True)

    def _step(self, which: int, loss: Tensor) -> None:
        optimizers = self.optimizers()
        optimizer = optimizers[which] if isinstance(optimizers, list) else optimizers
        if self.trainer.world_size > 1:
            # DDP waits for a gradient from every parameter, also those of the network that sits this step out.
            loss = loss + 0 * sum(p.flatten()[0] for p in self.parameters() if p.requires_grad)
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()
        # Autocast would otherwise go on using its half-precision copies of the old weights.
        torch.clear_autocast_cache()

    def on_validation_epoch_start(self) -> None:
        super().on_validation_epoch_start()
        self.start_evaluators(TensorAttacker(Audit(self.eps), self.network, self.device), self.audit_samples)

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        images, labels = self.labelled(batch)
        ids = self._ids[dataloader_idx].next(len(images))
        anchors = self._anchors(images, labels, ids.indices.to(self.device))
        outputs = in_parts(self.generator, images, anchors)
        right = in_parts(self, images).argmax(1) == labels
        fooled_as = in_parts(self, self.perturbed(images, outputs)).argmax(1)
        figures = {
            "accuracy": right,
            "generator_accuracy": right & (fooled_as == labels),
            "output_rms": strength(outputs),
        }
        if self.target is not None:
            figures["target_rate"] = fooled_as == anchors
        self.add_to_means(dataloader_idx, ids.counts, **figures)
        self._evaluators[dataloader_idx].add((images, labels))
        if batch_idx == 0:
            self._shown = images[:8], outputs[:8]

    def reported(self, means: dict[str, float]) -> dict[str, float]:
        weakest = min((value for name, value in means.items() if name.startswith("output_rms")), default=1.0)
        collapsed = weakest < COLLAPSED_BELOW
        if collapsed:
            rank_zero_warn(
                f"The generator has collapsed (output {weakest:.1g}): a failed attack, not a robust classifier."
            )
            means = {name: torch.nan if name.startswith("generator_") else value for name, value in means.items()}
        return {**means, **self.robust_figures("audit_accuracy"), "collapsed": float(collapsed)}

    def on_validation_epoch_end(self) -> None:
        super().on_validation_epoch_end()
        folder, stage = adapter.log_folder(self.trainer), adapter.stage_name(self.trainer)
        if self._shown is None or not self.trainer.is_global_zero or not self.trainer.loggers:
            return
        rows, names = {}, dict(enumerate(adapter.class_names(self.trainer)))
        for scale in (0, 0.25, 0.5, 1, 2):
            images = self.perturbed(*self._shown, scale)
            captions = [names.get(label, str(label)) for label in self(images).argmax(1).tolist()]
            rows[f"ε = {scale * self.eps:.3g}"] = list(zip(images, captions, strict=True))
        path, boards = folder / stage / "generator.png", adapter.tensorboards(self.trainer)
        plots.publish(pictures.picture_grid(rows), path, boards, f"{stage}/generator", self.current_epoch)


def _classifier(source: str, network: nn.Module | None) -> nn.Module:
    return load_network(source, network) if network is not None and Path(source).is_file() else open_model(source)
