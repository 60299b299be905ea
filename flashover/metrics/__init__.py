"""Figures with their uncertainty, and the same as torchmetrics classes."""

import importlib
from typing import TYPE_CHECKING, Any

from flashover.metrics.evidence import Evidence
from flashover.metrics.proportion import Proportion

if TYPE_CHECKING:
    from flashover.metrics.running import CleanAccuracy, MedianDistance, RobustAccuracy, SuccessRate

__all__ = ["CleanAccuracy", "Evidence", "MedianDistance", "Proportion", "RobustAccuracy", "SuccessRate"]


def __getattr__(name: str) -> Any:
    """The torchmetrics classes need torch, which reports do without."""
    if name in __all__:
        return getattr(importlib.import_module("flashover.metrics.running"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
