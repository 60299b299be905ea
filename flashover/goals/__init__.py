"""What counts as fooled."""

from flashover.goals.classification import Classification
from flashover.goals.goal import Goal

__all__ = ["Classification", "Goal"]
