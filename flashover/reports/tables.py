"""Tables of results, as rows of text."""

from collections.abc import Sequence

from flashover.reports.records import AttackRecords
from flashover.reports.speech import speech_rows
from flashover.reports.summary import summarise


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """Rows as a plain-text table, the first being the header."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]
    return "\n".join([lines[0], "  ".join("-" * width for width in widths), *lines[1:]])


def budget_text(attack: AttackRecords) -> str:
    eps = attack.eps if attack.threshold is None else attack.threshold
    return f"{attack.norm}, any size" if eps is None else f"{attack.norm} {eps:.4g}"


def summary_rows(attacks: Sequence[AttackRecords]) -> list[list[str]]:
    rows = [["attack", "budget", "clean", "robust accuracy (95% interval)", "success", "median distance", "queries"]]
    for attack in attacks:
        found = summarise(attack)
        # Under a budget a search stops at its first success, so its distances say little.
        distance = f"{found.median_distance:.4g}" if attack.eps is None else "-"
        shares = f"{found.clean_accuracy.value:.1%}", str(found.robust_accuracy), f"{found.success_rate.value:.1%}"
        rows.append([attack.name, budget_text(attack), *shares, distance, f"{found.mean_queries:.0f}"])
    return rows


def tables(attacks: Sequence[AttackRecords]) -> list[list[list[str]]]:
    """One table for each kind of model among the attacks."""
    kinds = ((summary_rows, "classes"), (speech_rows, "speech"))
    return [rows(alike) for rows, kind in kinds if (alike := [attack for attack in attacks if attack.kind == kind])]


def summary_table(attacks: Sequence[AttackRecords]) -> str:
    notes = [f"{attack.name}: {note}" for attack in attacks for note in attack.notes]
    return "\n".join([*map(aligned, tables(attacks)), *notes])
