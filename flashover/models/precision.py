"""Which half type the hardware is quick in, and computing in it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


def native_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and _cpu_has("_is_avx512_bf16_supported")


def has_amx() -> bool:
    return _cpu_has("_is_amx_tile_supported")


def _cpu_has(private_check: str) -> bool:
    """False if PyTorch has been held to AVX2, or has dropped the check."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and bool(getattr(torch.cpu, private_check, bool)())


@contextmanager
def mixed(device_type: str, half: torch.dtype, *, cache: bool = True) -> Iterator[None]:
    """Autocast. On a CPU without AMX also plain attention, since the fused kernel is slower there than in float32."""
    with ExitStack() as undo:
        undo.enter_context(torch.autocast(device_type, half, cache_enabled=cache))
        if device_type == "cpu" and not has_amx():
            flags = torch.backends.cuda  # they govern the CPU's attention too
            undo.callback(flags.allow_fp16_bf16_reduction_math_sdp, flags.fp16_bf16_reduction_math_sdp_allowed())
            flags.allow_fp16_bf16_reduction_math_sdp(True)
            undo.callback(flags.enable_flash_sdp, flags.flash_sdp_enabled())
            flags.enable_flash_sdp(False)
        yield
