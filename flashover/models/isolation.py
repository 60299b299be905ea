"""Running a user's model for an attack without leaving a trace on it or on the process."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from flashover.models.generators import Generators, as_source, global_sources
from flashover.networks.outputs import Model

_RECURRENT = ("RNN", "LSTM", "GRU")
_PLAIN_ATTRIBUTES = frozenset(vars(nn.Module()))


@contextmanager
def isolated(model: Model, device: torch.device, seed: int, also: Model | None = None) -> Iterator[Generators]:
    """Eval mode, true float32, autograd on and a private random state; all put back on the way out.

    `also` is a second model that will run meanwhile.
    """
    with ExitStack() as undo:
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())
        undo.enter_context(torch.autocast(device.type, enabled=False))
        if device.type == "cuda":
            undo.enter_context(torch.cuda.device(device))
        if torch.are_deterministic_algorithms_enabled():
            # A model that has only ever run forward may have no deterministic backward pass.
            lenient = torch.is_deterministic_algorithms_warn_only_enabled()
            undo.callback(torch.use_deterministic_algorithms, True, warn_only=lenient)
            torch.use_deterministic_algorithms(True, warn_only=True)
        generators = Generators(seed, undo)
        for source in global_sources(device):
            generators.take(source)
        _switch_off_tf32(undo)
        _hold(model, device, generators, undo)
        if also is not None:
            _hold(also, device, generators, undo)
        yield generators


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


def _hold(model: Model, device: torch.device, generators: Generators, undo: ExitStack) -> None:
    """Puts the model's modules in eval mode, and takes over the generators that they keep."""
    held: set[nn.Module] = set()

    def hold(root: nn.Module, _: object = None) -> None:
        if root in held:
            return
        fresh = [module for module in root.modules() if module not in held]
        held.update(fresh)
        buffers = [(m, name, buffer, buffer.clone()) for m in fresh for name, buffer in m.named_buffers(recurse=False)]
        undo.callback(_restore, {m: m.training for m in fresh if hasattr(m, "training")}, buffers)
        _set_mode(root, False)
        for module in fresh:
            for name, value in vars(module).items():
                if name not in _PLAIN_ATTRIBUTES:
                    generators.take(as_source(value))
        if device.type == "cuda" and any(map(_is_recurrent, fresh)):
            # cuDNN's recurrent layers refuse a backward pass in eval mode.
            undo.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
            torch.backends.cudnn.enabled = False

    if isinstance(model, nn.Module):
        hold(model)
        return
    for cell in getattr(model, "__closure__", None) or ():
        with suppress(ValueError):  # an empty cell
            generators.take(as_source(cell.cell_contents))
    # A plain function shows which modules it uses only by calling them.
    undo.enter_context(nn.modules.module.register_module_forward_pre_hook(hold))


def _is_recurrent(module: nn.Module) -> bool:
    return isinstance(module, nn.RNNBase) or getattr(module, "original_name", None) in _RECURRENT


def _set_mode(module: nn.Module, training: bool) -> None:
    """Through the module's own methods, which may do more than set a flag. An exported one has no modes."""
    with suppress(NotImplementedError):
        module.train() if training else module.eval()


def _restore(modes: dict[nn.Module, bool], buffers: list[tuple[nn.Module, str, Tensor, Tensor]]) -> None:
    for module, training in modes.items():  # parents come first
        if module.training != training:
            _set_mode(module, training)
    for module, name, buffer, values in buffers:
        buffer.data.copy_(values)
        module._buffers[name] = buffer
