"""An optimizer that gets much more from a short run than Adam does."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from flashover.errors import require
from flashover.models.precision import native_bfloat16

# The odd polynomial that Jordan et al. iterate on the singular values, which brings them all near one.
_QUINTIC, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5
# The usual size of an entry of Adam's step. Matching it lets both kinds of parameter share one rate.
_ADAM_SIZE, _SECOND_MOMENT = 0.2, 0.95


class ConvMuon(Optimizer):
    """Orthogonalised momentum for weight matrices and kernels (Jordan et al. 2024), and Adam for other parameters.

    Unlike `torch.optim.Muon`, it takes a whole convolutional network, and uses bfloat16 only where that is fast.

    Args:
        params: The parameters.
        lr: The learning rate, on Adam's scale.
        weight_decay: As in AdamW, for matrices and kernels only.
        momentum: Nesterov's, and Adam's first beta.
    """

    def __init__(
        self, params: Iterable[Any], lr: float = 0.01, weight_decay: float = 0.0, momentum: float = 0.9
    ) -> None:
        require(
            min(lr, weight_decay, momentum) >= 0 and momentum < 1,
            "ConvMuon's rates must be zero or more, and momentum below 1.",
        )
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update(parameter, parameter.grad, group["lr"], group["weight_decay"], group["momentum"])
        return loss

    def _update(self, parameter: Tensor, gradient: Tensor, rate: float, decay: float, momentum: float) -> None:
        state, is_matrix = self.state[parameter], parameter.ndim > 1
        if not state:
            state["mean"] = torch.zeros_like(parameter)
            state |= {} if is_matrix else {"square": torch.zeros_like(parameter), "steps": 0}
        mean = state["mean"].lerp_(gradient, 1 - momentum)
        if is_matrix:
            heading = orthogonalised(gradient.lerp(mean, momentum).flatten(1))
            size = _ADAM_SIZE * max(heading.shape) ** 0.5
            parameter.mul_(1 - rate * decay).add_(heading.reshape(parameter.shape), alpha=-rate * size)
            return
        state["steps"] += 1
        square = state["square"].lerp_(gradient.square(), 1 - _SECOND_MOMENT) / (1 - _SECOND_MOMENT ** state["steps"])
        parameter.addcdiv_(mean, square.sqrt_().add_(1e-8), value=-rate / (1 - momentum ** state["steps"]))


def orthogonalised(matrix: Tensor) -> Tensor:
    """With the same singular vectors, and singular values near one."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    x = (matrix / matrix.norm().clamp_min(1e-20)).to(torch.bfloat16 if native_bfloat16(matrix.device) else matrix.dtype)
    first, third, fifth = _QUINTIC
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=third, alpha=fifth), x, beta=first)
    return x.to(matrix.dtype)
