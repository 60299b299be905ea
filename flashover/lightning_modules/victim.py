"""Training the classifier that is to be attacked, plainly or adversarially."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
import torch.nn.functional as F
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn

from flashover import lightning_adapter as adapter
from flashover.attacks import PGD, Attack, BudgetAttack
from flashover.callbacks import AttackCallback, LastCheckpoint
from flashover.callbacks.checkpointing import MostRobustCheckpoint
from flashover.errors import require
from flashover.evaluation.batches import BatchKeys, Parts, inputs_and_labels
from flashover.evaluation.tensors import TensorAttacker
from flashover.lightning_modules.base import explaining_memory
from flashover.lightning_modules.classifier import ClassifierModule
from flashover.lightning_modules.schedules import OneCycle, scheduled
from flashover.networks.normalised import Normalised
from flashover.networks.outputs import in_parts
from flashover.networks.weights import load_weights_file
from flashover.settings import Size
from flashover.training import TRADES, Adversary, WeightPerturbation
from flashover.training.adversary import at_share


class Victim(ClassifierModule):
    """Trains and tests any classifier.

    It also holds any other network for `test` and `validate`, under attacks with a goal such as `Segmentation`. The
    clean accuracy is then the one that the attack reports for its goal.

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
        robust_samples: How many validation images are attacked by a 20-step PGD during adversarial training.
        robust_eps: That PGD's budget; by default the attack's.
        mixed_precision: Trains in bfloat16 where the hardware has it. Evaluation stays in float32.
        weight_perturbation: γ of adversarial weight perturbation (Wu et al. 2020), such as 0.01.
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
        robust_eps: Size | None = None,
        mixed_precision: bool = True,
        weight_perturbation: float | None = None,
    ) -> None:
        require((mean is None) == (std is None), "Give both mean and std, or neither.")
        require(attack is None or isinstance(attack, BudgetAttack), "Adversarial training needs an attack with an eps.")
        require(robust_samples > 0, "robust_samples must be above zero.")
        if weights is not None:
            load_weights_file(network, weights, normalisation_given=mean is not None)
        super().__init__(network if mean is None or std is None else Normalised(network, mean, std), mixed_precision)
        self.untrained = weights is None and getattr(network, "starts_untrained", False) and network.training
        self.optimizer, self.scheduler, self.label_smoothing = optimizer, scheduler, label_smoothing
        self.attack, self.trades, self.attack_warmup = attack, trades, attack_warmup
        self.robust_samples, self.robust_eps = robust_samples, robust_eps
        self.weight_perturbation = weight_perturbation
        self._moved_weights = WeightPerturbation(weight_perturbation) if weight_perturbation else None
        self._trades = None if trades is None else TRADES(cast(PGD, attack), trades, label_smoothing=label_smoothing)
        self._adversary = self._trades.adversary if self._trades else Adversary()
        self._best = MostRobustCheckpoint(Path())

    def configure_optimizers(self) -> Any:
        return scheduled(self.optimizer(self.network.parameters()), self.scheduler, self.trainer)

    @explaining_memory()
    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        inputs, labels = self.labelled(batch)
        loss_of_weights = partial(self._loss, inputs, self._examples(inputs, labels, batch), labels)
        if self._moved_weights is not None:
            self._moved_weights.apply(self.network, loss_of_weights)
        self.log_training(loss=(loss := loss_of_weights()))
        return loss

    def _examples(self, inputs: Tensor, labels: Tensor, batch: Any) -> Tensor:
        if self.attack is None:
            return inputs
        share, mask = adapter.warmed_up(self.trainer, self.attack_warmup), BatchKeys().parts(batch).mask
        if self._trades is not None:
            return self._trades.examples(self.network, inputs, labels, share, mask)
        return self._adversary.examples(at_share(self.attack, share), self.network, Parts(inputs, labels, mask=mask))

    def _loss(self, inputs: Tensor, examples: Tensor, labels: Tensor) -> Tensor:
        with self.training_precision():
            if self._trades is not None:
                return self._trades.loss(self.network, inputs, examples, labels)
            return F.cross_entropy(self(examples).float(), labels, label_smoothing=self.label_smoothing)

    def on_after_backward(self) -> None:
        if self._moved_weights is not None:
            self._moved_weights.undo()

    @property
    def best_path(self) -> Path | None:
        """The most robust checkpoint so far."""
        return Path(self._best.best_model_path) if self._best.best_model_path else None

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "fit" and self.attack is not None:
            # Not by `configure_callbacks`, which would take the place of the user's own ModelCheckpoint.
            callbacks, earlier = adapter.callbacks(self.trainer), self._best
            last = next((c.path for c in callbacks if isinstance(c, LastCheckpoint)), None)
            self._best = MostRobustCheckpoint(
                last.parent if last else adapter.new_run_folder(self.trainer, "checkpoints")
            )
            self._best.best_model_score, self._best.best_model_path = earlier.best_model_score, earlier.best_model_path
            callbacks[:] = [*(c for c in callbacks if not isinstance(c, MostRobustCheckpoint)), self._best]
            self._best.setup(self.trainer, self, stage)

    def teardown(self, stage: str) -> None:
        super().teardown(stage)
        self._adversary.forget()

    def on_validation_epoch_start(self) -> None:
        super().on_validation_epoch_start()
        self._evaluators = []
        if self.attack is not None and adapter.fitting(self.trainer):
            # Never the training attack itself, which a model can learn to dodge.
            threat = self.robust_eps or self.attack.eps, self.attack.norm
            check = PGD(*threat, steps=20, bounds=self.attack.bounds, goal=self.attack.goal)
            self.start_evaluators(TensorAttacker(check, self.network, self.device), self.robust_samples)

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        if self._left_to_attacks(batch):
            return
        inputs, labels = self.labelled(batch)
        ids, logits = self._ids[dataloader_idx].next(len(inputs)), in_parts(self, inputs).float()
        loss = F.cross_entropy(logits, labels, reduction="none")
        self.add_to_means(dataloader_idx, ids.counts, accuracy=logits.argmax(1) == labels, loss=loss)
        if self._evaluators:
            self._evaluators[dataloader_idx].add((inputs, labels))

    def _left_to_attacks(self, batch: Any) -> bool:
        """Whether there are attacks to run, and no classes by which to measure a plain accuracy."""
        attacks = (c.attack for c in adapter.callbacks(self.trainer) if isinstance(c, AttackCallback))
        goals = [attack.untargeted_goal for attack in attacks if isinstance(attack, Attack)]
        if not goals or adapter.fitting(self.trainer):
            return False
        return not all(goal.has_classes for goal in goals) or inputs_and_labels(batch)[1] is None

    def reported(self, means: dict[str, float]) -> dict[str, float]:
        means |= self.robust_figures("robust_accuracy")
        name = next((name for name in means if name.startswith("robust_accuracy")), None)  # the first dataloader's
        if name is None or self.trainer.sanity_checking:
            return means
        self._best.monitor, robust, best = f"val/{name}", means[name], self._best_robust
        overfitted = best > 0.2 and robust < best / 2
        if overfitted:
            rank_zero_warn(
                f"Catastrophic overfitting: robust accuracy fell from {best:.1%} to {robust:.1%}. "
                "best.ckpt keeps the earlier weights; an attack with more steps avoids it."
            )
        return {**means, "catastrophic_overfitting": float(overfitted)}

    @property
    def _best_robust(self) -> float:
        return -1.0 if self._best.best_model_score is None else float(self._best.best_model_score)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["flashover"]["best"] = {
            "robust_accuracy": self._best_robust,
            "path": self.best_path and str(self.best_path),
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        best = checkpoint["flashover"].get("best", {"robust_accuracy": -1.0, "path": None})
        self._best.best_model_score = torch.tensor(best["robust_accuracy"])
        self._best.best_model_path = best["path"] or ""
