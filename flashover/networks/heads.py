"""A classifier's last layer."""

from torch import nn

from flashover.errors import require


def last_linear(network: nn.Module) -> tuple[str, nn.Linear]:
    layers = [(name, module) for name, module in network.named_modules() if isinstance(module, nn.Linear)]
    require(layers, f"{type(network).__name__} has no linear last layer.")
    return layers[-1]
