"""`fit`, `validate` and `test`: LightningCLI with recipes, attacks, and checkpoints that bring their own settings."""

import logging
import sys
import warnings
from collections import Counter
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar, TQDMProgressBar
from lightning.pytorch.cli import ArgsType, LightningArgumentParser, LightningCLI, SaveConfigCallback
from lightning.pytorch.plugins import CheckpointIO

import flashover.datamodules  # noqa: F401 - the parser finds imported classes by their short names
from flashover import lightning_adapter as adapter
from flashover.attacks import Attack, SpeechAttack
from flashover.callbacks import AtomicCheckpointIO, AttackCallback, LastCheckpoint
from flashover.callbacks.epoch_lines import EpochLines
from flashover.cli import parsing, standby
from flashover.cli.arguments import expanded
from flashover.cli.stored import resumed_settings
from flashover.errors import require
from flashover.evaluation.ranks import destroy_process_groups
from flashover.evaluation.targets import Target
from flashover.files import local_path
from flashover.lightning_modules.base import FlashoverModule
from flashover.networks.admission import trusting
from flashover.reports.tables import summary_table

_NO_DATA = "There are no data. Name them, as in `--data MNIST`, or use a recipe."
_SHARED_ATTACK_OPTIONS = {
    "max_samples": (int | None, "Attack only the first samples."),
    "target": (Target, "The class to reach: an index, random, least_likely or all."),
    "export_png": (bool | None, "Save each example as a PNG that is judged again."),
    "save_examples": (bool | None, "Save the examples as safetensors."),
    "mask_key": (str | None, "The batch's entry that is true where each sample may change."),
    "name": (str | None, "What reports call the model."),
    "data_name": (str | None, "What reports call the data."),
    "allow_chance_accuracy": (bool | None, "Attack a model even if it does no better than guessing."),
}


class FlashoverCLI(adapter.PlainCLI):
    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        # Checkpoints are always opened with weights_only.
        return {name: skip | {"weights_only"} for name, skip in LightningCLI.subcommands().items() if name != "predict"}

    @property
    def options(self) -> Any:
        """The subcommand's options, with their classes built."""
        return self.config_init[self.subcommand]

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument(
            "--attacks",
            type=list[Attack | SpeechAttack | AttackCallback],
            default=[],
            help="Add one with --attacks+=PGD, then set it with --attacks.eps=8/255.",
        )
        for name, (kind, meaning) in _SHARED_ATTACK_OPTIONS.items():
            parser.add_argument(f"--{name}", type=kind, help=meaning)
        parser.add_argument("--trust", action="append", help="A class of yours that the checkpoint may import.")

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        assert isinstance(args, list)
        self.config = parser.parse_args(args)

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        settings = self.options.trainer
        local_path(settings.default_root_dir or ".")
        callbacks, plugins = _listed(settings.callbacks) + self._attack_callbacks(), _listed(settings.plugins)
        if checkpointing := self.subcommand == "fit" and settings.enable_checkpointing is not False:
            callbacks.append(LastCheckpoint())
        if settings.enable_progress_bar is not False and not any(isinstance(c, ProgressBar) for c in callbacks):
            callbacks.append(TQDMProgressBar(refresh_rate=10) if sys.stdout.isatty() else EpochLines())
        if not any(isinstance(plugin, CheckpointIO) for plugin in plugins):
            plugins.append(AtomicCheckpointIO())
        if isinstance(self.model, FlashoverModule) and self.subcommand == "fit":
            self.model.run_settings = resumed_settings(self.plain_config())
        return super().instantiate_trainer(callbacks=callbacks, plugins=plugins, enable_checkpointing=checkpointing)

    def _attack_callbacks(self) -> list[Callback]:
        shared = {name: self.options[name] for name in _SHARED_ATTACK_OPTIONS if self.options[name] is not None}
        shared = {"model_name" if name == "name" else name: value for name, value in shared.items()}
        callbacks, uses = list[Callback](), Counter[str]()
        for attack in self.options.attacks:
            callback = attack if isinstance(attack, AttackCallback) else AttackCallback(attack)
            uses[callback.name] += 1
            if uses[callback.name] > 1 and callback is not attack:
                callback.name += f"_{uses[callback.name]}"
            vars(callback).update(shared, prints=False)
            callbacks.append(callback)
        return callbacks

    def execute(self, ckpt_path: str | None, **arguments: Any) -> None:
        command = str(self.subcommand)
        require(self.datamodule is not None or not isinstance(self.model, FlashoverModule), _NO_DATA)
        require(
            command == "fit" or ckpt_path or not getattr(self.model, "untrained", False),
            "The network has no trained weights. Give --ckpt_path, or --model.weights.",
        )
        adapter.choose_checkpoint(self.trainer, ckpt_path, resumable=command == "fit")
        adapter.start_ranks_by(self.trainer, standby.call)
        try:
            getattr(self.trainer, command)(
                **arguments | ({} if command == "fit" else {"verbose": False}), weights_only=True
            )
        except (SystemExit, RuntimeError):  # the latter from a collective whose other ranks have already gone
            if self.trainer.received_sigterm:
                raise SystemExit(143) from None
            raise
        self._print_results()
        destroy_process_groups()

    # LightningCLI runs a subcommand through the method of its name.
    def fit(self, **arguments: Any) -> None:
        self.execute(**arguments)

    validate = test = fit

    def test_after_fit(self) -> None:
        adapter.choose_checkpoint(self.trainer, None, resumable=False)
        with trusting(self.options.trust or ()):
            self.trainer.test(self.model, self.datamodule, verbose=False)

    def _print_results(self) -> None:
        folder, callbacks = adapter.log_folder(self.trainer), adapter.callbacks(self.trainer)
        if not self.trainer.is_global_zero:
            return
        attacks = [found for c in callbacks if isinstance(c, AttackCallback) for found in c.results]
        for name, value in self.trainer.callback_metrics.items():
            if not name.startswith(("train/", *(f"{found.stage}/{found.name}/" for found in attacks))):
                print(f"{name}: {float(value):.5g}")
        if attacks:
            print(f"\n{summary_table(attacks)}\n")
        for path in (c.path for c in callbacks if isinstance(c, LastCheckpoint)):
            print(f"Checkpoint: {path}")
        if self.subcommand == "fit" and getattr(self.model, "best_path", None):
            print(f"Most robust checkpoint: {self.model.best_path}")
        for found in attacks:
            print(f"Records and pictures: {found.folder}")
        print(f"TensorBoard logs: {folder}")


class SetUpOnly(FlashoverCLI):
    """Builds the model, the data and the Trainer, and runs nothing."""

    def execute(self, ckpt_path: str | None, **arguments: Any) -> None:
        require(self.datamodule is not None, _NO_DATA)


class _SaveConfig(SaveConfigCallback):
    """Takes a free name, since without a logger the folder may hold another run's `config.yaml`, or the user's own."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        folder, number = adapter.log_folder(trainer), 1
        while not self.already_saved and (folder / self.config_filename).exists():
            self.config_filename = f"config-{(number := number + 1)}.yaml"
        super().setup(trainer, pl_module, stage)


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list) else [value]


def quieten() -> None:
    """Silences Lightning's advertisements, and its advice that does not fit data held in memory."""
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)
    logging.getLogger("lightning.fabric.utilities.seed").setLevel(logging.WARNING)
    warnings.filterwarnings(
        "ignore", "(?s).*(was deprecated in v4|Changing class_path|JsonargparseDeprecationWarning per type)"
    )
    for advice in ("does not have many workers", "smaller than the logging interval", "DistributedSampler", "LeafSpec"):
        warnings.filterwarnings("ignore", f".*{advice}")
    for advice in (
        "used to create the checkpoint",
        "Total length of",
        "in eval mode at the start",
        "resuming from a checkpoint that ended",
    ):
        warnings.filterwarnings("ignore", f"(?s).*{advice}")


def run(command: str, arguments: list[str], kind: type[FlashoverCLI] = FlashoverCLI) -> FlashoverCLI:
    quieten()
    arguments, trust = expanded(command, ["--help"] if "--trainer.help" in arguments else arguments)
    with trusting(trust):
        return kind(
            args=arguments,
            parser_class=parsing.Parser,
            parser_kwargs={"prog": "flashover"},
            trainer_defaults={"num_sanity_val_steps": 0, "enable_model_summary": False, "max_epochs": 10},
            save_config_callback=_SaveConfig,
            save_config_kwargs={"overwrite": True},
            seed_everything_default=0,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )
