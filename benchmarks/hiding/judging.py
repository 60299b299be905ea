"""The attack of someone who knows a defence's trick, and a judge that owes nothing to Flashover."""

import torch
from torch import Tensor, nn

from benchmarks.hiding.defences import Defence, Forward


class Defended(nn.Module):
    def __init__(self, model: nn.Module, forward: Forward) -> None:
        super().__init__()
        self.model, self.around = model, forward

    def forward(self, x: Tensor) -> Tensor:
        return self.around(self.model, x)


@torch.no_grad()
def lead(defence: Defence, model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
    """How far the label is ahead, in the mean output if that is random."""
    scores = sum(defence.forward(model, inputs) for _ in range(64 if defence.is_random else 1))
    return scores.gather(1, labels[:, None])[:, 0] - scores.scatter(1, labels[:, None], -torch.inf).amax(1)


def informed_standing(defence: Defence, model: nn.Module, inputs: Tensor, labels: Tensor, eps: float) -> int:
    """After 40 steps of PGD with momentum on the stand-in, toward each of the three likeliest wrong classes."""
    standing = torch.ones_like(labels, dtype=torch.bool)
    with torch.no_grad():
        rivals = defence.stand_in(model, inputs).scatter(1, labels[:, None], -torch.inf).topk(3).indices
    for rival in rivals.T:
        x, momentum = inputs, torch.zeros_like(inputs)
        for size in torch.linspace(eps / 3, eps / 120, 40):
            logits = defence.stand_in(model, x := x.clone().requires_grad_())
            gain = logits.gather(1, torch.stack([labels, rival], 1)).diff().sum()
            momentum = momentum / 2 + torch.autograd.grad(gain, x)[0]
            x = (inputs + (x.detach() + size * momentum.sign() - inputs).clamp(-eps, eps)).clamp(0, 1)
        standing &= lead(defence, model, x, labels) >= 0
    return int(standing.sum())
