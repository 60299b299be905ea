"""Figures with their uncertainty."""

from flashover.metrics.proportion import Proportion

__all__ = ["Proportion"]
