"""Training the classifier that is to be attacked, plainly or adversarially."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn

from flashover import lightning_adapter as adapter
from flashover.attacks import PGD, BudgetAttack, PreparedModel
from flashover.callbacks import LastCheckpoint
from flashover.engine.rows import Trajectories
from flashover.errors import require
from flashover.evaluation.tensors import TensorAttacker
from flashover.lightning_modules.base import explaining_memory
from flashover.lightning_modules.classifier import ClassifierModule
from flashover.lightning_modules.schedules import OneCycle, scheduled
from flashover.networks.normalised import Normalised
from flashover.networks.outputs import in_parts
from flashover.networks.weights import load_weights_file


class Victim(ClassifierModule):
    """Trains and tests any classifier.

    Args:
        network: Takes inputs in [0, 1] and returns logits.
        weights: A state dict or safetensors file to load into the network.
        mean: For a network that expects normalised images, what to subtract from each channel.
        std: What to divide each channel by.
        optimizer: Builds the optimizer from the parameters.
        scheduler: Builds the learning-rate schedule from the optimizer.
        label_smoothing: The share of each label spread over all classes.
        attack: Trains on this attack's examples, and keeps the most robust epoch as `best.ckpt`.
        trades: Trains by TRADES, with this weight on the divergence between clean and attacked outputs.
        attack_warmup: The share of the run over which the attack's budget grows from zero.
        robust_samples: How many validation images meet a 20-step PGD during adversarial training.
        robust_eps: That PGD's budget; by default the attack's.
        mixed_precision: Trains in bfloat16 where the hardware has it. Evaluation stays in float32.
    """

    construction_only = ("weights", "mean", "std")

    def __init__(
        self,
        network: nn.Module,
        weights: str | None = None,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        optimizer: OptimizerCallable = torch.optim.Adam,
        scheduler: LRSchedulerCallable | None = OneCycle,
        label_smoothing: float = 0.0,
        attack: BudgetAttack | None = None,
        trades: float | None = None,
        attack_warmup: float = 0.0,
        robust_samples: int = 500,
        robust_eps: float | None = None,
        mixed_precision: bool = True,
    ) -> None:
        require((mean is None) == (std is None), "Give both mean and std, or neither.")
        require(attack is None or isinstance(attack, BudgetAttack), "Adversarial training needs an attack with an eps.")
        require(
            trades is None or (isinstance(attack, PGD) and attack.random_start),
            "TRADES needs PGD with a random start as its attack, since its loss has no gradient at the clean input.",
        )
        require(robust_samples > 0, "robust_samples must be above zero.")
        if weights is not None:
            load_weights_file(network, weights, normalisation_given=mean is not None)
        super().__init__(network if mean is None or std is None else Normalised(network, mean, std), mixed_precision)
        self.untrained = weights is None and getattr(network, "starts_untrained", False) and network.training
        self.optimizer, self.scheduler, self.label_smoothing = optimizer, scheduler, label_smoothing
        self.attack, self.trades, self.attack_warmup = attack, trades, attack_warmup
        self.robust_samples, self.robust_eps = robust_samples, robust_eps
        self.best_path: Path | None = None
        self._best_robust, self._improved = -1.0, False
        self._checkpoints = Path()
        self._attacked: PreparedModel | None = None

    def configure_optimizers(self) -> Any:
        return scheduled(self.optimizer(self.network.parameters()), self.scheduler, self.trainer)

    @explaining_memory()
    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        inputs, labels = self.labelled(batch)
        adversarial = inputs if self.attack is None else self._adversarial(self.attack, inputs, labels)
        with self.training_precision():
            logits = self(adversarial if self.trades is None else torch.cat([inputs, adversarial])).float()
        loss = F.cross_entropy(logits[: len(inputs)], labels, label_smoothing=self.label_smoothing)
        if self.trades is not None:
            loss = loss + self.trades * _divergence(*logits.chunk(2)).mean()
        self.log_training(loss=loss)
        return loss

    def _adversarial(self, attack: BudgetAttack, inputs: Tensor, labels: Tensor) -> Tensor:
        share = (self.global_step + 1) / (self.attack_warmup * self.trainer.estimated_stepping_batches or 1)
        if self._attacked is None:
            self._attacked = PreparedModel(self.network)
            self._attacked.tune_now(inputs)
        self._attacked.refresh()
        attack = replace(attack, eps=attack.eps * share, levels=None) if share < 1 else attack
        seed = int(torch.randint(2**31, ()))
        if self.trades is None:
            return attack.perturb(self._attacked, inputs, labels, seed)

        def divergence(logits: Tensor, rows: Trajectories) -> Tensor:
            return _divergence(rows.clean_logits, logits)

        return attack.perturb(self._attacked, inputs, labels, seed, divergence)

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "fit" and self.attack is not None:
            last = next((c.path for c in self.trainer.checkpoint_callbacks if isinstance(c, LastCheckpoint)), None)
            self._checkpoints = last.parent if last else adapter.new_run_folder(self.trainer, "checkpoints")

    def teardown(self, stage: str) -> None:
        super().teardown(stage)
        self._attacked = None

    def on_validation_epoch_start(self) -> None:
        super().on_validation_epoch_start()
        self._evaluators = []
        if self.attack is not None and adapter.fitting(self.trainer):
            # Never the training attack itself, which a model can learn to dodge.
            threat = self.robust_eps or self.attack.eps, self.attack.norm
            check = PGD(*threat, steps=20, bounds=self.attack.bounds, goal=self.attack.goal)
            self.start_evaluators(TensorAttacker(check, self.network, self.device), self.robust_samples)

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        inputs, labels = self.labelled(batch)
        ids, logits = self._ids[dataloader_idx].next(len(inputs)), in_parts(self, inputs).float()
        loss = F.cross_entropy(logits, labels, reduction="none")
        self.add_to_means(dataloader_idx, ids.counts, accuracy=logits.argmax(1) == labels, loss=loss)
        if self._evaluators:
            self._evaluators[dataloader_idx].add((inputs, labels))

    def reported(self, means: dict[str, float]) -> dict[str, float]:
        means |= self.robust_figures("robust_accuracy")
        name = next((name for name in means if name.startswith("robust_accuracy")), None)  # the first dataloader's
        if name is None or self.trainer.sanity_checking:
            return means
        if means[name.replace("accuracy", "accuracy_unreliable")]:
            return {**means, "catastrophic_overfitting": 0.0}  # an epoch that hides from the attack is not the best
        robust, best = means[name], self._best_robust
        overfitted = best > 0.2 and robust < best / 2
        if overfitted:
            rank_zero_warn(
                f"Catastrophic overfitting: robust accuracy fell from {best:.1%} to {robust:.1%}. "
                "best.ckpt keeps the earlier weights; an attack with more steps avoids it."
            )
        self._best_robust, self._improved = max(best, robust), robust > best
        return {**means, "catastrophic_overfitting": float(overfitted)}

    def on_validation_end(self) -> None:
        # At once: with several checks in an epoch, the weights at its end are not those that were measured.
        if self._improved:
            self._improved, self.best_path = False, self._checkpoints / "best.ckpt"
            adapter.save_checkpoint(self.trainer, self.best_path)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["flashover"]["best"] = {
            "robust_accuracy": self._best_robust,
            "path": self.best_path and str(self.best_path),
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        best = checkpoint["flashover"].get("best", {"robust_accuracy": -1.0, "path": None})
        self._best_robust, self.best_path = best["robust_accuracy"], best["path"] and Path(best["path"])


def _divergence(clean: Tensor, attacked: Tensor) -> Tensor:
    """KL(clean ‖ attacked), as a column."""
    terms = F.kl_div(attacked.log_softmax(1), clean.log_softmax(1), reduction="none", log_target=True)
    return terms.sum(1, keepdim=True)
