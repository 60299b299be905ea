"""`fit`, `validate` and `test`: LightningCLI with recipes, attacks, and checkpoints that bring their own settings."""

import logging
import warnings
from collections import Counter
from typing import Any

import yaml
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar, TQDMProgressBar
from lightning.pytorch.cli import ArgsType, LightningArgumentParser, LightningCLI
from lightning.pytorch.plugins import CheckpointIO
from lightning.pytorch.utilities.exceptions import SIGTERMException

import flashover.datamodules  # noqa: F401 - the parser finds imported classes by their short names
from flashover.attacks import Attack
from flashover.attacks.speech import SpeechAttack
from flashover.callbacks import AtomicCheckpointIO, AttackCallback, LastCheckpoint, SpeechAttackCallback
from flashover.callbacks.recording import RecordingCallback
from flashover.callbacks.targets import Target
from flashover.cli import parsing
from flashover.cli.arguments import expanded
from flashover.cli.stored import resumed_settings
from flashover.errors import require
from flashover.lightning_modules.base import FlashoverModule
from flashover.networks.descriptions import trusting
from flashover.reports.tables import summary_table
from flashover.runs.outputs import log_folder, part_ways

_NO_DATA = "There are no data. Name them, as in `--data MNIST`, or use a recipe."
_SHARED_ATTACK_OPTIONS = ("max_samples", "target", "export_png")


class FlashoverCLI(LightningCLI):
    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        # Checkpoints are always opened with weights_only.
        return {name: skip | {"weights_only"} for name, skip in LightningCLI.subcommands().items() if name != "predict"}

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument(
            "--attacks",
            type=list[Attack | SpeechAttack | RecordingCallback],
            default=[],
            help="Add one with --attacks+=PGD, then set it with --attacks.eps=8/255.",
        )
        parser.add_argument("--max_samples", type=int | None, help="Attack only the first samples.")
        parser.add_argument("--target", type=Target, help="The class to reach: an index, random, least_likely or all.")
        parser.add_argument("--export_png", type=bool | None, help="Save each example as a PNG that is judged again.")
        parser.add_argument("--trust", action="append", help="A class of yours that the checkpoint may import.")

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        assert isinstance(args, list)
        self.config = parser.parse_args(args)

    def _parse_ckpt_path(self) -> None:
        """Lightning would let the checkpoint override the command line, and import whatever it names."""

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        settings = self._get(self.config_init, "trainer")
        callbacks = _listed(settings.callbacks) + self._attack_callbacks()
        plugins = _listed(settings.plugins)
        if self.subcommand == "fit" and settings.enable_checkpointing is not False:
            callbacks.append(LastCheckpoint())
        if settings.enable_progress_bar is not False and not any(isinstance(c, ProgressBar) for c in callbacks):
            callbacks.append(TQDMProgressBar(refresh_rate=10))
        if not any(isinstance(plugin, CheckpointIO) for plugin in plugins):
            plugins.append(AtomicCheckpointIO())
        if isinstance(self.model, FlashoverModule) and self.subcommand == "fit":
            dumped = yaml.safe_load(self._parser("fit").dump(self.config["fit"], skip_unset=False))
            self.model.run_settings = resumed_settings(dumped)
        checkpointing = self.subcommand == "fit" and settings.enable_checkpointing is not False
        return super().instantiate_trainer(callbacks=callbacks, plugins=plugins, enable_checkpointing=checkpointing)

    def _attack_callbacks(self) -> list[Callback]:
        shared = {name: self._get(self.config, name) for name in _SHARED_ATTACK_OPTIONS}
        shared = {name: value for name, value in shared.items() if value is not None}
        callbacks, uses = [], Counter[str]()
        for attack in self._get(self.config_init, "attacks"):
            wrapper: Any = SpeechAttackCallback if isinstance(attack, SpeechAttack) else AttackCallback
            callback = attack if isinstance(attack, RecordingCallback) else wrapper(attack)
            uses[callback.name] += 1
            if uses[callback.name] > 1 and callback is not attack:
                callback.name += f"_{uses[callback.name]}"
            for name, value in shared.items():
                require(hasattr(callback, name), f"--{name} does not apply to {type(callback).__name__}.")
                setattr(callback, name, value)
            callback.prints = False
            callbacks.append(callback)
        require(shared.get("max_samples", 1) > 0, "max_samples must be above zero.")
        return callbacks

    def _run_subcommand(self, subcommand: str) -> None:
        arguments = self._prepare_subcommand_kwargs(subcommand)
        require(
            self.datamodule is not None or not isinstance(self.model, FlashoverModule),
            _NO_DATA,
        )
        require(
            subcommand == "fit" or arguments["ckpt_path"] or not getattr(self.model, "untrained", False),
            "The network has no trained weights. Give --ckpt_path, or --model.weights.",
        )
        if subcommand != "fit":
            arguments["verbose"] = False
        getattr(self.trainer, subcommand)(**arguments, weights_only=True)
        self._print_results()
        part_ways()

    def test_after_fit(self) -> None:
        with trusting(self._get(self.config, "trust") or ()):
            self.trainer.test(self.model, self.datamodule, verbose=False)

    def _print_results(self) -> None:
        folder = log_folder(self.trainer)
        if not self.trainer.is_global_zero:
            return
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        attacks = [found for c in callbacks if isinstance(c, RecordingCallback) for found in c.results]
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

    def _run_subcommand(self, subcommand: str) -> None:
        require(self.datamodule is not None, _NO_DATA)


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
    arguments, trust = expanded(command, arguments)
    try:
        with trusting(trust):
            return kind(
                args=arguments,
                parser_class=parsing.Parser,
                parser_kwargs={"prog": "flashover"},
                trainer_defaults={"num_sanity_val_steps": 0, "enable_model_summary": False, "max_epochs": 10},
                save_config_kwargs={"overwrite": True},
                seed_everything_default=0,
                auto_configure_optimizers=False,
                load_from_checkpoint_support=False,
            )
    except SIGTERMException:
        raise SystemExit(143) from None
