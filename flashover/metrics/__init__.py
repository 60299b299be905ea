"""Figures with their uncertainty."""

from flashover.metrics.evidence import Evidence
from flashover.metrics.proportion import Proportion

__all__ = ["Evidence", "Proportion"]
