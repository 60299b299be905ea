"""Running a user's model for an attack without leaving a trace on it or on the process."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

Model = Callable[..., Any]


@contextmanager
def isolated(model: Model, device: torch.device, seed: int) -> Iterator[None]:
    """Eval mode, true float32, autograd on and a private random state; all put back on the way out."""
    accelerators = [] if device.type == "cpu" else [device]
    with ExitStack() as undo:
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())
        undo.enter_context(torch.autocast(device.type, enabled=False))
        undo.enter_context(torch.random.fork_rng(accelerators, device_type=device.type if accelerators else "cuda"))
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
            undo.enter_context(torch.cuda.device(device))
        _switch_off_tf32(undo)
        _hold_in_eval_mode(model, undo)
        modules = model.modules() if device.type == "cuda" and isinstance(model, nn.Module) else ()
        if any(isinstance(module, nn.RNNBase) for module in modules):
            # cuDNN's recurrent layers refuse a backward pass in eval mode.
            undo.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
            torch.backends.cudnn.enabled = False
        yield


def _switch_off_tf32(undo: ExitStack) -> None:
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    operators = (backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn)
    for operator in operators:
        undo.callback(setattr, operator, "fp32_precision", operator.fp32_precision)
    # PyTorch's two older switches must agree with the newer ones, and cannot be read once they do not.
    with suppress(RuntimeError):
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
    with suppress(RuntimeError):
        undo.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
        cudnn.allow_tf32 = False
    for operator in operators:
        operator.fp32_precision = "ieee"


def _hold_in_eval_mode(model: Model, undo: ExitStack) -> None:
    held: set[nn.Module] = set()

    def hold(root: nn.Module, _: object = None) -> None:
        if root in held:
            return
        fresh = [module for module in root.modules() if module not in held]
        held.update(fresh)
        for module in fresh:
            saved = [(name, buffer, buffer.clone()) for name, buffer in module.named_buffers(recurse=False)]
            undo.callback(partial(_restore, module, module.training, saved))
        for module in fresh:
            module.training = False

    if isinstance(model, nn.Module):
        hold(model)
    else:
        # A plain function shows which modules it uses only by calling them.
        undo.enter_context(nn.modules.module.register_module_forward_pre_hook(hold))


def _restore(module: nn.Module, training: bool, saved: list[tuple[str, Tensor, Tensor]]) -> None:
    module.training = training
    for name, buffer, values in saved:
        buffer.data.copy_(values)
        module._buffers[name] = buffer
