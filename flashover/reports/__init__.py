"""Tables, plots and the page, made from records."""

from flashover.evaluation.records import AttackRecords

__all__ = ["AttackRecords"]
