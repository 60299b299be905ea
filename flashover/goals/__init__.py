"""What counts as fooled."""

from flashover.goals.classification import Classification
from flashover.goals.embedding import Embedding
from flashover.goals.goal import Goal
from flashover.goals.multi_label import MultiLabel
from flashover.goals.segmentation import Segmentation
from flashover.goals.top_k import TopK

__all__ = ["Classification", "Embedding", "Goal", "MultiLabel", "Segmentation", "TopK"]
