"""The versions and the hardware, as a bug report needs them."""

import platform
from importlib.metadata import version

import torch

from flashover import __version__
from flashover.errors import InputError
from flashover.models.precision import native_bfloat16


def versions() -> list[str]:
    libraries = ", ".join(f"{name} {version(name)}" for name in ("lightning", "torchvision", "timm", "numpy"))
    lines = [
        f"flashover {__version__}, Python {platform.python_version()}, {platform.platform()}",
        f"torch {torch.__version__}, {libraries}",
    ]
    if torch.cuda.is_available():
        runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
        has_nccl = torch.distributed.is_available() and torch.distributed.is_nccl_available()
        nccl = ".".join(map(str, torch.cuda.nccl.version())) if has_nccl else "absent"
        return [*lines, f"{runtime}, cuDNN {torch.backends.cudnn.version()}, NCCL {nccl}"]
    return [
        *lines,
        f"Built for CUDA {torch.version.cuda}, but sees no GPU" if torch.version.cuda else "Built without CUDA",
    ]


def chosen_devices(names: list[str]) -> list[torch.device]:
    """Those named; or else those on which a Trainer would run."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    found = []
    for name in names or gpus or ["mps" if torch.backends.mps.is_available() else "cpu"]:
        try:
            found.append(torch.zeros(1, device=name).device)
        except (RuntimeError, AssertionError, ImportError) as error:
            raise InputError(f"The device {name} cannot be used: {str(error).splitlines()[0]}") from error
    return list(dict.fromkeys(found))


def described(device: torch.device) -> str:
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        return f"{device}: {torch.cuda.get_device_name(device)}, compute capability {major}.{minor}"
    if device.type != "cpu":
        return str(device)
    half = "with" if native_bfloat16(device) else "without"
    return f"cpu: {torch.backends.cpu.get_cpu_capability()} {half} bfloat16, threads: {torch.get_num_threads()}"
