"""What `flashover.audit` returns."""

from pathlib import Path

from flashover.errors import require
from flashover.evaluation.grouping import Evaluation
from flashover.evaluation.records import AttackRecords
from flashover.evaluation.worst_case import clean_accuracy, curves, worst_cases
from flashover.files import local_path
from flashover.metrics import Proportion
from flashover.reports.page import Report
from flashover.reports.tables import summary_table


class Findings:
    """The outcome of an audit. Print it, or leave it as a notebook cell's value.

    Attributes:
        folder: Where the records are. Unless `out` was given, it is removed with this object.
        records: Each attack's records.
    """

    def __init__(self, folder: Path, records: list[AttackRecords]) -> None:
        self.folder, self.records = folder, records
        self._report = Report([folder])
        self._found = Evaluation("", records)

    @property
    def clean_accuracy(self) -> Proportion:
        """The share of samples that are right with no attack."""
        return clean_accuracy(self._found)

    @property
    def robust_accuracy(self) -> Proportion:
        """The share of samples that withstood every attack within the budget."""
        cases = worst_cases(self._found)
        require(len(cases) == 1, "The audit did not have one budget. Ask for `accuracy_at(eps)`, or give it `eps`.")
        return cases[0].robust_accuracy

    def accuracy_at(self, eps: float) -> Proportion:
        """The robust accuracy at another budget, in the first attack's norm, from the curve."""
        cases = worst_cases(self._found, {self.records[0].evidence.norm: eps}) if eps >= 0 else []
        require(cases, f"No attack searched a budget of {eps}. Audit with the curve, or at that budget.")
        return cases[0].robust_accuracy

    @property
    def distances(self) -> list[float]:
        """The smallest change found that fools the model on each sample; 0 where it was wrong already."""
        found = curves(self._found)
        require(found, "The audit did not look for the smallest changes. Run it with the curve.")
        return found[0].distances

    def report(self, page: str | Path) -> Path:
        """Writes the page, and its summary as JSON beside it."""
        self._report.write(path := local_path(page))
        return path

    def __repr__(self) -> str:
        return f"{self._report.text()}\n\n{summary_table(self.records)}"

    def _repr_html_(self) -> str:
        return self._report.notebook()
