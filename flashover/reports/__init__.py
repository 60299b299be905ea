"""Per-sample records, and the tables, plots and pages made from them."""

from flashover.reports.records import AttackRecords, Record, find_records
from flashover.reports.summary import Summary, summarise

__all__ = ["AttackRecords", "Record", "Summary", "find_records", "summarise"]
