"""From a model and data to figures and a page in one call, with no Trainer."""

import itertools
import shutil
import tempfile
import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch import nn

from flashover.attacks import Attack, Audit, MinimumNorm
from flashover.datamodules import Table
from flashover.datamodules.in_memory import InMemoryData
from flashover.datamodules.own_data import OwnData
from flashover.datamodules.sources import batches_of, open_data
from flashover.datamodules.tensors import Images
from flashover.errors import require
from flashover.evaluation.batches import BatchKeys, Key
from flashover.evaluation.evaluator import Evaluator, feed
from flashover.evaluation.names import snake_case
from flashover.evaluation.tensors import TensorAttacker
from flashover.files import local_path, new_folder
from flashover.networks.descriptions import describe
from flashover.networks.normalised import Normalised
from flashover.networks.outputs import Model
from flashover.networks.sources import open_model
from flashover.reports.findings import Findings
from flashover.reports.gallery import show
from flashover.reports.progress import Progress

_LARGE_MODEL = 5_000_000  # weights


def audit(
    model: Model | str | Path,
    data: Any,
    eps: Any = None,
    norm: Any = "linf",
    *,
    effort: float = 1.0,
    curve_samples: int | None = None,
    attacks: Sequence[Attack] = (),
    max_samples: int | None = 1000,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    input_key: Key | None = None,
    label_key: Key | None = None,
    fixed_keys: Sequence[Key] | None = None,
    mask_key: Key | None = None,
    name: str | None = None,
    data_name: str | None = None,
    out: str | Path | None = None,
    save_examples: bool = False,
    device: str | torch.device | None = None,
    allow_chance_accuracy: bool = False,
    progress: bool = True,
    **settings: Any,
) -> Findings:
    """Runs `Audit` at a budget, and `MinimumNorm` for the accuracy at every other.

    Args:
        model: A module or function from inputs to logits; or a hub name, a checkpoint, or `file.py:Name@weights`.
        data: A dataloader, Dataset, DataModule or `(inputs, labels)`; or a data set's name, a folder or a file.
        eps: The largest perturbation allowed, in the inputs' units. Without it there is only the curve.
        norm: How a perturbation is measured: linf, l2, l1 or l0.
        effort: That of both attacks. Below 0.5 is a quick check, and more never leaves more standing at `eps`.
        curve_samples: How many samples give the curve, at hundreds of passes each; 0 for none. By default all if
            there is no `eps`, and otherwise the first 200, 8 for a large model on a CPU, or none under `max_queries`.
        attacks: Further attacks to run, such as `AutoAttack`.
        max_samples: Attacks only the first samples; None for all.
        mean: For a model that takes normalised images, what is subtracted from each channel. Your own batches are
            taken to be normalised already; Flashover's data sets, which give pixels, are normalised for it.
        std: What each channel is divided by.
        input_key: The key or position of the inputs in a batch, if that is ambiguous.
        label_key: The key or position of the labels.
        fixed_keys: The keys of the model's further arguments, in order. The attacks do not change them.
        mask_key: The entry that is true where each sample may change; by default one called `attack_mask`.
        name: What the report calls the model.
        data_name: What the report calls the data.
        out: A new folder for the records. With one, the same call resumes a run that was interrupted.
        save_examples: Saves each attack's examples as `examples.safetensors`, beside its records.
        device: Moves the model there. By default a module stays where it is, and a named model goes to a GPU.
        allow_chance_accuracy: Attacks a model even if it does no better than guessing, which is otherwise an error.
        progress: Shows a progress bar.
        **settings: For both attacks, such as `bounds`, `goal`, `levels`, `seed`. A `Table`'s
            columns keep by default to their range in the file, and to whole numbers if they hold no others.

    Returns:
        The figures, with a `report` method that writes the page.
    """
    data = open_data(data, settings.get("goal")) if isinstance(data, str | Path) else data
    if _has_row_for_each(settings.get("mask"), data):
        data, mask_key = (*data, settings.pop("mask")), len(data)
    if settings.get("max_queries") and eps is not None and curve_samples is None:
        curve_samples = 0  # it would spend as many again
    if isinstance(data, Table):
        settings = {"bounds": data.bounds, "whole_columns": data.whole_columns} | settings
    chosen: list[Attack] = [*([] if eps is None else [Audit(eps, norm, effort=effort, **settings)]), *attacks]
    curve = None if curve_samples == 0 else MinimumNorm(norm, effort, **settings)
    chosen += [] if curve is None else [curve]
    require(chosen, "With no curve, give `eps`.")
    require(max_samples is None or max_samples > 0, "max_samples must be above zero.")
    require(curve_samples is None or curve_samples >= 0, "curve_samples must be zero or more.")
    require((mean is None) == (std is None), "Give both mean and std, or neither.")
    require(out is not None or not save_examples, "Give `out`, the folder in which to save the examples.")
    if isinstance(model, str | Path):
        name, model = name or str(model), open_model(model, normalisation_given=mean is not None)
        device = device or best_device()
    about = _about(model, data, name, data_name)
    network: Any = model
    if mean is not None and std is not None and isinstance(data, InMemoryData | OwnData | Images):
        network, mean, std = Normalised(network, mean, std), None, None
    device = _placed(network, device)
    batches, wanted = batches_of(data, network), None if out is None else local_path(out)

    options: dict[str, Any] = {"mean": mean, "std": std, "keys": BatchKeys(input_key, label_key, fixed_keys, mask_key)}
    shared: dict[str, Any] = {"root": wanted and wanted.parent, "stop_at_chance": not allow_chance_accuracy}
    if curve_samples is None and eps is not None:
        curve_samples = _affordable_curve(network, device)
    bar, evaluators, uses = Progress(progress), [], Counter[str]()
    with closing(bar):
        for attack in chosen:
            uses[own := snake_case(type(attack).__name__)] += 1
            own += f"_{uses[own]}" * (uses[own] > 1)
            track = bar.track(own, attack)
            attacker = TensorAttacker(
                attack, network, device, save_examples=save_examples, on_passes=track.count, **options
            )
            most = min(filter(None, (max_samples, attack is curve and curve_samples)), default=None)
            track.evaluators = [Evaluator(attacker, batches, own, max_samples=most, **shared)]
            evaluators += track.evaluators
        feed(evaluators, _through_hooks(batches, data, model))
    return _concluded(evaluators, about, _class_names(data, model), wanted)


def best_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def _has_row_for_each(mask: Any, data: Any) -> bool:
    inputs = data[0] if isinstance(data, tuple | list) and data else None
    arrays = isinstance(mask, torch.Tensor | np.ndarray) and isinstance(inputs, torch.Tensor | np.ndarray)
    return arrays and inputs is not None and mask.ndim == inputs.ndim and len(mask) == len(inputs)


def _affordable_curve(model: Model, device: torch.device) -> int:
    weights = sum(p.numel() for p in model.parameters()) if isinstance(model, nn.Module) else 0
    return 8 if device.type == "cpu" and weights > _LARGE_MODEL else 200


def _placed(model: Model, device: str | torch.device | None) -> torch.device:
    if device is not None:
        device = torch.empty(0, device=device).device
    if not isinstance(model, nn.Module):
        return device or torch.device("cpu")
    device = device or next((t.device for t in (*model.parameters(), *model.buffers())), torch.device("cpu"))
    if any(tensor.device != device for tensor in (*model.parameters(), *model.buffers())):
        model.to(device)
    return device


def _through_hooks(batches: Iterable[Any], *owners: Any) -> Iterable[Any]:
    """A Trainer would let the DataModule, or else the module, change each batch on its way to the model."""
    for hook in ("on_before_batch_transfer", "on_after_batch_transfer"):
        inherited = getattr(LightningDataModule, hook)
        own = [getattr(owner, hook) for owner in owners if getattr(type(owner), hook, inherited) is not inherited]
        batches = map(own[0], batches, itertools.repeat(0)) if own else batches
    return batches


def _about(model: Model, data: Any, name: str | None, data_name: str | None) -> dict[str, Any]:
    return {
        "model_name": name or getattr(model, "__name__", None),
        "data_name": data_name,
        "model": describe(model) if isinstance(model, nn.Module) else None,
        "data": describe(data) if isinstance(data, LightningDataModule) else None,
    }


def _class_names(data: Any, model: Model) -> list[str]:
    dataset = getattr(data, "dataset", data)
    found = getattr(data, "class_names", None) or getattr(model, "class_names", None) or getattr(dataset, "classes", ())
    return list(map(str, found)) if isinstance(found, list | tuple) else []


def _concluded(evaluators: list[Evaluator], about: dict[str, Any], classes: list[str], out: Path | None) -> Findings:
    found = [evaluator.conclude() for evaluator in evaluators]
    require(found[0].records, "The data hold no samples.")
    folder = Path(tempfile.mkdtemp(prefix="flashover-")) if out is None else new_folder(out)
    for evaluator, records in zip(evaluators, found, strict=True):
        records.settings, records.class_names = about, classes
        evaluator.save(records, folder / records.stage / records.name)
        show(records, evaluator)
    for evaluator in evaluators:
        evaluator.close()
    findings = Findings(folder, found)
    if out is None:
        weakref.finalize(findings, shutil.rmtree, folder, ignore_errors=True)
    return findings
