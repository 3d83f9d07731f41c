"""The sentences and tables on single columns: their importance, and their drift."""

from analysis.explanation.input_drift import LARGE_DISTANCE, LARGE_GAP, ColumnDrift
from analysis.explanation.result import Explanation
from analysis.io.text import counted, listed, printable
from analysis.report import units
from analysis.report.tables import Table
from analysis.wording import number


def drivers(explanation: Explanation) -> str:
    clear = [each.column for each in explanation.importance if each.low > 0]
    if not clear:
        return f"On {_basis(explanation)}, no single column matters by more than noise."
    sentence = f"It relies most on {listed(clear[:3])}."
    unclear = len(explanation.importance) - len(clear)
    if unclear:
        total = counted(len(explanation.importance), "column")
        sentence += (
            f" On {_basis(explanation)}, {unclear:,} of {total} show no effect beyond noise."
        )
    return sentence


def importance_table(explanation: Explanation, most: int | None = None) -> Table:
    rows = [
        [
            printable(each.column, 40),
            *(number(value, signed=True) for value in (each.importance, each.low, each.high)),
            f"{each.disagreement:.1%}",
        ]
        for each in explanation.importance[:most]
    ]
    note = (
        f"Importance: the rise in {units.name(explanation.loss)} when the column is shuffled, with "
        "its 95% interval. Disagreement: the fraction of the variance between members that depends "
        "on the column."
    )
    columns = ["column", "importance", "low", "high", "disagreement"]
    return Table(f"Importance on {_basis(explanation)}", columns, rows, note)


def drifted_columns(columns: list[ColumnDrift]) -> str:
    drifted = [each.column for each in columns if each.drifted]
    if not drifted:
        return "No column has drifted from training."
    return f"Drifted from training: {listed(drifted, 6)}."


def column_drift_table(columns: list[ColumnDrift], most: int | None = None) -> Table:
    rows = [
        [
            printable(each.column, 40),
            "yes" if each.drifted else "",
            printable(each.change, 80),
            f"{each.distance:.3f}",
            f"{each.missing:.1%}",
            f"{each.unseen:.1%}",
        ]
        for each in columns[:most]
    ]
    note = (
        "Distance: about the fraction of the rows that would have to change. A column has drifted "
        f"if it exceeds both noise and {LARGE_DISTANCE:g}, or {LARGE_GAP:g} for missing and unseen "
        "values. The prediction and the disagreement are compared with held-out rows."
    )
    headings = ["column", "drifted", "largest change", "distance", "missing", "unseen"]
    return Table("Drift from training, by column", headings, rows, note, text_columns=3)


def _basis(explanation: Explanation) -> str:
    return counted(explanation.examples, f"{explanation.split} example")
