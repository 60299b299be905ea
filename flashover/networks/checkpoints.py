"""Reading Flashover's checkpoints without running anything that they carry."""

import pickle
import zipfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from flashover.errors import InputError, require
from flashover.networks.admission import Admission
from flashover.networks.building import Allowance, build
from flashover.networks.migrations import migrated
from flashover.networks.training_sets import note_training_sets, stored_training_sets

FORMAT = 2


class PickledObjectsError(InputError):
    """A file holds more than tensors and plain data."""


def read_tensors(path: str | Path, device: str = "cpu") -> Any:
    """What `torch.save` wrote, if it is tensors and plain data alone."""
    require(Path(path).is_file(), f"There is no file at {path}.")
    try:
        return torch.load(path, map_location=device, weights_only=True)
    except Exception as error:  # a damaged file fails in many ways
        if isinstance(error, pickle.UnpicklingError) and (zipfile.is_zipfile(path) or "GLOBAL" in str(error)):
            raise PickledObjectsError(
                f"{path} holds pickled Python objects, such as a whole model, and opening them could run code. If you "
                "trust it, convert it: torch.save(torch.load(PATH, weights_only=False).state_dict(), 'weights.pt')"
            ) from error
        raise InputError(f"{path} is cut off, damaged or not a PyTorch file.") from error


def outline(path: str | Path) -> Any:
    """A checkpoint without its tensors' values, which are not read. It is shared, so must not be changed."""
    require(Path(path).is_file(), f"There is no file at {path}.")
    status = Path(path).stat()
    return _outline(path, (status.st_ino, status.st_size, status.st_mtime_ns))


@lru_cache(maxsize=1)
def _outline(path: str | Path, edition: object) -> Any:
    return read_tensors(path, "meta")


def stored_part(checkpoint: Any, path: str | Path) -> dict[str, Any]:
    """What Flashover adds to a Lightning checkpoint, in today's format."""
    require(
        isinstance(checkpoint, dict) and isinstance(checkpoint.get("flashover"), dict),
        f"{path} is not a Flashover checkpoint. Give a file of weights to a Victim as `weights`, beside its network.",
    )
    stored, damaged = checkpoint["flashover"], f"The description of the run in {path} is damaged."
    require(isinstance(stored.get("format"), int), damaged)
    require(
        stored["format"] <= FORMAT, f"{path} has checkpoint format {stored['format']}; upgrade Flashover to read it."
    )
    require(
        all(isinstance(stored.get(key), dict) for key in ("model", "networks", "run")) and "data" in stored, damaged
    )
    require(isinstance(stored["model"].get("init_args") or {}, dict), damaged)
    return migrated(stored)


def rebuild(
    description: Any, kind: type[nn.Module], checkpoint: Any, path: str | Path, trust: Collection[str], **overrides: Any
) -> Any:
    """The module of this kind that a part of a checkpoint describes, before its weights are loaded."""
    if overrides and description["init_args"]:
        kept = {name: value for name, value in description["init_args"].items() if name not in overrides}
        description = {**description, "init_args": kept}
    vetted = Admission(trust).vetted(description, kind)
    with torch.random.fork_rng([]):
        module = build(vetted, Allowance(path), **overrides)
    require(isinstance(module, kind), f"The {vetted['class_path']} in {path} is not a network.")
    note_training_sets(module, stored_training_sets(checkpoint))
    return module


def load_weights(network: nn.Module, weights: Mapping[str, Tensor], source: str | Path) -> None:
    with explaining_misfit(network, source):
        network.load_state_dict(weights)


@contextmanager
def explaining_misfit(network: nn.Module, source: str | Path) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        reasons = "; ".join(line.strip()[:130] for line in str(error).splitlines()[1:4])
        raise InputError(f"The weights in {source} do not fit {type(network).__name__}: {reasons}") from error


def load_network(
    path: str | Path, network: nn.Module | None = None, *, trust: Sequence[str] = (), part: str = "network"
) -> nn.Module:
    """The classifier in a checkpoint (the victim, the student, or the GAN's), on the CPU and in eval mode.

    Args:
        path: The checkpoint.
        network: An instance to load the weights into, in place of the one that the checkpoint describes.
        trust: Class paths of your own that may be imported, and names of hub models that may be looked up.
        part: Which of the checkpoint's networks to load.
    """
    checkpoint = read_tensors(path)
    description = _description(checkpoint, path, part)
    network = rebuild(description, nn.Module, checkpoint, path, trust) if network is None else network
    stored = checkpoint.get("state_dict", {})
    load_weights(network, {k.removeprefix(f"{part}."): v for k, v in stored.items() if k.startswith(f"{part}.")}, path)
    note_training_sets(network, stored_training_sets(checkpoint))
    return network.eval()


def described_network(path: str, part: str = "network") -> nn.Module:
    """A checkpoint's network without its weights, for a Trainer that is about to load them.

    Args:
        path: The checkpoint.
        part: Which of the checkpoint's networks to build.
    """
    return rebuild(_description(outline(path), path, part), nn.Module, outline(path), path, ())


def _description(checkpoint: Any, path: str | Path, part: str) -> Any:
    networks = stored_part(checkpoint, path)["networks"]
    require(part in networks, f"{path} holds no {part}.")
    return networks[part]
