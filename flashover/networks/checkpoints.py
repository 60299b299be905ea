"""Reading Flashover's checkpoints without running anything that they carry."""

import pickle
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from flashover.errors import InputError, require
from flashover.networks.descriptions import build

FORMAT = 1


def read_tensors(path: str | Path) -> Any:
    """What `torch.save` wrote, if it is tensors and plain data alone."""
    require(Path(path).is_file(), f"There is no file at {path}.")
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file fails in many ways
        if isinstance(error, pickle.UnpicklingError) and (zipfile.is_zipfile(path) or "GLOBAL" in str(error)):
            raise InputError(
                f"{path} holds pickled Python objects, such as a whole model, and opening them could run code. If you "
                "trust it, convert it: torch.save(torch.load(PATH, weights_only=False).state_dict(), 'weights.pt')"
            ) from error
        raise InputError(f"{path} is cut off, damaged or not a PyTorch file.") from error


def stored_part(checkpoint: Any, path: str | Path) -> dict[str, Any]:
    """What Flashover adds to a Lightning checkpoint."""
    require(
        isinstance(checkpoint, dict) and "flashover" in checkpoint,
        f"{path} is not a Flashover checkpoint. Give a file of weights to a Victim as `weights`, beside its network.",
    )
    version = checkpoint["flashover"]["format"]
    require(version <= FORMAT, f"{path} has checkpoint format {version}; upgrade Flashover to read it.")
    return checkpoint["flashover"]


def load_weights(network: nn.Module, weights: Mapping[str, Tensor], source: str | Path) -> None:
    with explaining_misfit(network, source):
        network.load_state_dict(weights)


def load_weights_file(network: nn.Module, path: str | Path) -> None:
    """From safetensors or a state dict, which may be inside a training checkpoint and carry a wrapper's prefix."""
    if Path(path).suffix.lower() == ".safetensors" and Path(path).is_file():
        try:
            weights: Any = load_file(path)
        except SafetensorError as error:
            raise InputError(f"{path} is cut off or damaged: {error}") from error
    else:
        weights = read_tensors(path)
    for key in ("state_dict", "model_state_dict", "model", "net"):
        weights = weights[key] if isinstance(weights, dict) and isinstance(weights.get(key), dict) else weights
    require(isinstance(weights, dict) and weights, f"{path} holds no state dict.")
    wanted = set(network.state_dict())
    while (
        not wanted & set(weights)
        and len({str(k).partition(".")[0] for k in weights}) == 1
        and all("." in k for k in weights)
    ):
        weights = {name.partition(".")[2]: value for name, value in weights.items()}
    load_weights(network, weights, path)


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
        trust: Class paths of your own that may be imported.
        part: Which of the checkpoint's networks to load.
    """
    checkpoint = read_tensors(path)
    stored = stored_part(checkpoint, path)["networks"]
    require(part in stored, f"{path} holds no {part}.")
    with torch.random.fork_rng([]):
        network = build(stored[part], trust) if network is None else network
    require(isinstance(network, nn.Module), f"The {part} in {path} is not a network.")
    weights = {k.removeprefix(f"{part}."): v for k, v in checkpoint["state_dict"].items() if k.startswith(f"{part}.")}
    load_weights(network, weights, path)
    return network.eval()
