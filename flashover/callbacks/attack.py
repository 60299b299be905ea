"""Attacking a model on a Trainer's validation and test batches."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import lightning
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from flashover import lightning_adapter as adapter
from flashover.attacks import Attack, FunctionAttack, SpeechAttack
from flashover.callbacks.hyperparameters import log_hyperparameters
from flashover.errors import require
from flashover.evaluation.attacker import Attacker
from flashover.evaluation.batches import BatchKeys, Key
from flashover.evaluation.evaluator import Evaluator
from flashover.evaluation.names import snake_case
from flashover.evaluation.records import AttackRecords
from flashover.evaluation.speech import SpeechAttacker
from flashover.evaluation.summary import summarise
from flashover.evaluation.targets import Target
from flashover.evaluation.tensors import TensorAttacker
from flashover.goals import Classification
from flashover.networks.descriptions import describe
from flashover.reports.formats import markdown
from flashover.reports.gallery import show
from flashover.reports.progress import Progress
from flashover.reports.tables import summary_rows, summary_table
from flashover.settings import Size


def default_name(attack: object) -> str:
    if isinstance(attack, SpeechAttack):
        return attack.loss
    attack = attack.function if isinstance(attack, FunctionAttack) else attack
    return snake_case(getattr(attack, "__name__", type(attack).__name__))


class AttackCallback(Callback):
    """Attacks any LightningModule whose forward pass gives logits, or a SpeechVictim.

    It logs `<val|test>/<name>/robust_accuracy` and its neighbours, and writes `samples.csv` and pictures to
    `<log directory>/<val|test>/<name>/`.

    Args:
        attack: An attack, or a function `(model, inputs, labels) -> adversarial`.
        name: Names the metrics and the folder of records; by default the attack's class in snake case.
        target: A class, "random", "least_likely", or "all" for every wrong class in turn; untargeted by default.
        eps: For an attack without a budget, the largest distance that counts against robust accuracy.
        max_samples: Attacks only the first samples of each dataloader, however many devices share them.
        every_n_epochs: While fitting, attacks after every n-th epoch, and after the first and the last.
        export_png: Also searches on the 8-bit grid, and saves each example as a PNG file that is judged again.
        mean: What the dataloader has subtracted from each channel, if it normalises.
        std: What it has divided each channel by.
        allow_chance_accuracy: Attacks a model even if it does no better than guessing. Outside a fit that is otherwise
            an error, since it usually means wrong weights or normalisation.
        input_key: The key or position of the inputs in a batch, if that is ambiguous.
        label_key: The key or position of the labels.
        fixed_keys: The keys of the further arguments of `forward`, in order. The attack does not change them.
        save_examples: Saves the examples as `examples.safetensors`, with a row for each row of `samples.csv`.
        model_name: What reports call the model.
        data_name: What reports call the data.
        mask_key: The batch's entry that is true where each sample may change; by default one called `attack_mask`.

    Attributes:
        results: The latest records, one entry for each dataloader.
    """

    safe_text: ClassVar[dict[str, Any]] = {"mask_key": lambda text: True}

    def __init__(
        self,
        attack: Attack | SpeechAttack,
        name: str | None = None,
        target: Target = None,
        eps: Size | None = None,
        max_samples: int | None = None,
        every_n_epochs: int = 1,
        export_png: bool = False,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        allow_chance_accuracy: bool = False,
        input_key: Key | None = None,
        label_key: Key | None = None,
        fixed_keys: Sequence[Key] | None = None,
        save_examples: bool = False,
        model_name: str | None = None,
        data_name: str | None = None,
        mask_key: Key | None = None,
    ) -> None:
        require(callable(attack) and not isinstance(attack, type), f"{attack!r} is not an attack; build one first.")
        self.attack = attack if isinstance(attack, Attack | SpeechAttack) else FunctionAttack(attack)
        self.name, self.max_samples, self.every_n_epochs = name or default_name(attack), max_samples, every_n_epochs
        self.target, self.eps, self.export_png, self.mean, self.std = target, eps, export_png, mean, std
        self.allow_chance_accuracy, self.prints = allow_chance_accuracy, True
        self.input_key, self.label_key, self.fixed_keys, self.mask_key = input_key, label_key, fixed_keys, mask_key
        self.save_examples, self.model_name, self.data_name = save_examples, model_name, data_name
        self.results: list[AttackRecords] = []
        self._evaluators: list[Evaluator] = []
        self._folders: dict[str, Path] = {}
        self._progress = Progress(shown=False)
        self._hidden_bar: Any = None
        self._check_settings()

    def _check_settings(self) -> None:
        name, target = self.name, self.target
        require(re.fullmatch(r"\w[\w.+=-]*", name), f"The attack name {name!r} must be letters, digits and _.+=- only.")
        require(self.max_samples is None or self.max_samples > 0, "max_samples must be above zero.")
        require(self.every_n_epochs > 0, "every_n_epochs must be above zero.")
        require(
            target is None or isinstance(target, int) or target in ("random", "least_likely", "all"),
            f"target must be a class index, random, least_likely or all, not {target!r}.",
        )
        goal = getattr(self.attack, "goal", None) or Classification()
        require(
            target is None or goal.has_classes, f"A `target` is a class, which {type(goal).__name__} does not take."
        )
        limited = getattr(self.attack, "max_queries", None) is not None
        require(not (limited and self.export_png), "export_png asks the model again, which max_queries does not allow.")
        require(not (limited and target == "all"), "max_queries is for one attack on a sample, so choose one `target`.")
        require((self.mean is None) == (self.std is None), "Give both mean and std, or neither.")
        if isinstance(self.attack, SpeechAttack):
            plain = (target, self.eps, self.mean, self.export_png or self.save_examples) == (None, None, None, False)
            require(plain, "target, eps, export_png, save_examples, mean and std do not apply to speech.")
            require(self.mask_key is None, "A mask does not apply to speech.")
        elif self.eps is not None:
            self.attack.evidence.require_searched(self.eps)

    @property
    def state_key(self) -> str:
        return f"AttackCallback{ {'name': self.name}!r}"

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._check_settings()  # the command line sets some after building the callback
        adapter.require_full_precision_inputs(trainer)
        namesakes = [callback for callback in adapter.callbacks(trainer) if callback.state_key == self.state_key]
        require(len(namesakes) == 1, f"Two attacks are named {self.name!r}. Give each its own `name`.")
        adapter.set_up(trainer)
        adapter.leave_inference_mode(trainer)
        self._folders, self.results, bar = {}, [], trainer.progress_bar_callback
        if stage != "fit" and self is _all_of(trainer)[0]:
            log_hyperparameters(trainer, pl_module, {each.name: each.attack for each in _all_of(trainer)})
            if bar is not None and getattr(bar, "is_enabled", False):  # it would stand still while an attack runs
                self._hidden_bar = bar
                bar.disable()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._progress.close()
        if self._hidden_bar is not None:
            self._hidden_bar.enable()
        self._evaluators, self._hidden_bar, self._progress = [], None, Progress(shown=False)

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._evaluators, fitting, first = [], adapter.fitting(trainer), _all_of(trainer)[0]
        shown = self._hidden_bar is not None or getattr(trainer.progress_bar_callback, "is_enabled", False)
        self._progress = Progress(shown and trainer.is_global_zero) if self is first else first._progress
        if trainer.sanity_checking or (fitting and not self._is_due(trainer)):
            return
        adapter.require_chosen_weights(trainer)
        track = self._progress.track(self.name, self.attack)
        attacker, loaders = self._attacker(trainer, pl_module), adapter.evaluation_loaders(trainer)
        self._evaluators = [
            Evaluator(
                attacker,
                loader,
                self.name if len(loaders) == 1 else f"{self.name}/dataloader_{number}",
                stage=adapter.stage_name(trainer),
                ranks=adapter.ranks(trainer),
                max_samples=self.max_samples,
                root=adapter.log_folder(trainer) if fitting else Path(trainer.default_root_dir),
                stop_at_chance=not (self.allow_chance_accuracy or fitting),
            )
            for number, loader in enumerate(loaders)
        ]
        track.evaluators = self._evaluators

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._evaluators:
            self._evaluators[dataloader_idx].add(batch)
            if (
                batch_idx + 1
                == (trainer.num_test_batches if trainer.testing else trainer.num_val_batches)[dataloader_idx]
            ):
                self._evaluators[dataloader_idx].flush()  # before any callback waits for the other ranks
            self._show_progress(trainer, 0)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._evaluators:
            self.results = [self._conclude(trainer, pl_module, evaluator) for evaluator in self._evaluators]
        if self is _all_of(trainer)[-1]:
            self._progress.close()
            found = [records for each in _all_of(trainer) if each._evaluators for records in each.results]
            for board in adapter.tensorboards(trainer) if found else ():
                board.add_text(
                    f"{found[0].stage}/summary", markdown(summary_rows(found)), adapter.logging_step(trainer)
                )

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for evaluator in self._evaluators:
            evaluator.close()
        if self._evaluators and self.prints and trainer.is_global_zero and not adapter.fitting(trainer):
            print(summary_table(self.results))
        self._evaluators = []

    on_test_epoch_start = on_validation_epoch_start
    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end
    on_test_end = on_validation_end

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "")

    def _is_due(self, trainer: Trainer) -> bool:
        epoch = trainer.current_epoch + 1

        def would_save_by_an_old_figure(saver: Any) -> bool:
            watches = isinstance(saver, ModelCheckpoint) and (saver.monitor or "").startswith(f"val/{self.name}/")
            period = watches and saver.every_n_epochs
            # One that looks at every epoch for the single best has seen the old figure already.
            return bool(period) and epoch % period == 0 and (period, saver.save_top_k) != (1, 1)

        regular = epoch % self.every_n_epochs == 0 or epoch in (1, trainer.max_epochs) or not self.results
        return regular or any(map(would_save_by_an_old_figure, trainer.checkpoint_callbacks))

    def _attacker(self, trainer: Trainer, module: LightningModule) -> Attacker:
        on_passes = partial(self._show_progress, trainer)
        if isinstance(self.attack, SpeechAttack):
            return SpeechAttacker(self.attack, module, module.device, on_passes)
        options = {name: getattr(self, name) for name in ("target", "export_png", "mean", "std", "save_examples")}
        keys = BatchKeys(self.input_key, self.label_key, self.fixed_keys, self.mask_key)
        # Flashover's own modules turn a network's output into logits, and other goals read it as it is.
        raw = not self.attack.untargeted_goal.has_classes and getattr(module, "gives_logits_of_network", False)
        network: Any = module.network if raw else module
        return TensorAttacker(self.attack, network, module.device, keys=keys, on_passes=on_passes, **options)

    def _show_progress(self, trainer: Trainer, passes: int) -> None:
        """Shows that a long attack is alive, and lets SIGTERM end it."""
        self._progress.tracks[self.name].count(passes)
        if not adapter.fitting(trainer):
            adapter.stop_on_sigterm(trainer)

    def _conclude(self, trainer: Trainer, module: LightningModule, evaluator: Evaluator) -> AttackRecords:
        found, data = evaluator.conclude(), adapter.datamodule(trainer)
        found.threshold, found.class_names, tag = self.eps, adapter.class_names(trainer), f"{found.stage}/{found.name}"
        found.settings = {
            "model_name": self.model_name,
            "data_name": self.data_name,
            "model": describe(getattr(module, "network", module)),
            "checkpoint": trainer.ckpt_path and str(trainer.ckpt_path),
            "epoch": trainer.current_epoch,
            "data": None if data is None else describe(data),
            "versions": {"lightning": lightning.__version__},
        }
        figures = {f"{tag}/{name}": value for name, value in summarise(found).scalars().items()}
        adapter.log_shared(module, figures, ("median_distance" if found.budget is None else "robust_accuracy",))
        if tag not in self._folders:  # one for the whole of a fit
            self._folders[tag] = adapter.new_run_folder(trainer, tag)
        evaluator.save(found, self._folders[tag])
        if trainer.is_global_zero:
            show(found, evaluator, adapter.tensorboards(trainer), adapter.logging_step(trainer))
        return found


def _all_of(trainer: Trainer) -> list[AttackCallback]:
    return [callback for callback in adapter.callbacks(trainer) if isinstance(callback, AttackCallback)]


class SpeechAttackCallback(AttackCallback):
    """An AttackCallback with only the options that apply to speech. It writes a WAV file for each success.

    Args:
        attack: The attack.
        name: Names the metrics and the folder of records; by default the attack's loss.
        max_samples: Attacks only the first clips, which are the shortest.
    """

    def __init__(self, attack: SpeechAttack, name: str | None = None, max_samples: int | None = None) -> None:
        super().__init__(attack, name, max_samples=max_samples)
