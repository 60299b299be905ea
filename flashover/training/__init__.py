"""The parts of adversarial training, in plain PyTorch."""

from flashover.training.adversary import Adversary
from flashover.training.trades import TRADES
from flashover.training.weight_perturbation import WeightPerturbation

__all__ = ["TRADES", "Adversary", "WeightPerturbation"]
