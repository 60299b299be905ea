"""Setting a student's last layer from its features, without gradient steps."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flashover.networks.heads import last_linear

# As strong a pull toward zero as this many samples.
_RIDGE = 300.0


@contextmanager
def recording_features(network: nn.Module) -> Iterator[list[Tensor]]:
    """Collects what goes into the last layer."""
    features: list[Tensor] = []
    with last_linear(network)[1].register_forward_pre_hook(lambda _, given: features.append(given[0].detach().float())):
        yield features


def ridge(features: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The weight and bias of the ridge regression of `targets` on `features`."""
    centre, level = features.mean(0), targets.mean(0)
    centred = (features - centre).double()
    gram = centred.T @ centred
    pull = _RIDGE * gram.diagonal().mean() / len(features) + 1e-9
    weight = torch.linalg.solve(gram + pull * torch.eye(len(gram)).to(gram), centred.T @ (targets - level).double())
    return weight.T.float(), level - centre @ weight.float()


def aligned_logits(head: nn.Linear, features: Tensor, blend: float = 0.1, support: int = 100) -> Tensor:
    """E3's test-time alignment: each class's weights move toward the mean of its surest test features."""
    weight, bias = head.weight.detach().float().cpu().clone(), None if head.bias is None else head.bias.detach().cpu()
    logits = F.linear(features, weight, bias)
    entropy, predicted = torch.special.entr(logits.softmax(1)).sum(1), logits.argmax(1)
    for label in predicted.unique():
        surest = features[predicted == label][entropy[predicted == label].argsort()[:support]]
        weight[label] = weight[label].lerp(F.normalize(surest.mean(0), dim=0), blend)
    return F.linear(features, weight, bias)
