"""The table and the sentences on how new examples differ from the run's test split."""

from analysis.drift import NOVEL, Drift
from analysis.io.text import counted, printable
from analysis.report import units
from analysis.report.column_tables import column_drift_table, drifted_columns
from analysis.report.tables import Table
from analysis.schema import Results

_LISTED_COLUMNS = 12


def periods(results: Results) -> Table | None:
    if not results.periods:
        return None
    rows = [[printable(cell) for cell in (name, *span)] for name, span in results.periods.items()]
    return Table("The run's splits by time", ["", "first", "last"], rows, text_columns=3)


def drift(results: Results) -> Table | None:
    if (found := results.drift) is None or not found.changes:
        return None
    rows = []
    for key, change in found.changes.items():
        loss, name = _figure(results, found, key)
        outcome = {-1: "lower", 0: "within noise", 1: "higher"}[change.sign]
        values = (units.text(loss, change.reference + each) for each in (change.mean, 0))
        rows.append([name, *values, units.difference_text(loss, change), outcome])
    note = (
        f"{found.examples:,} new against {counted(found.stored_examples, 'stored test example')}"
        f"{', all with unseen inputs' * found.unseen_only}. Each change has its 95% interval."
    )
    return Table(
        "Drift from the stored test result", ["", "new", "stored", "change", ""], rows, note
    )


def column_drift(results: Results) -> Table | None:
    if results.drift is None or not results.drift.columns:
        return None
    return column_drift_table(results.drift.columns, _LISTED_COLUMNS)


def drift_verdict(results: Results) -> str | None:
    found = results.drift
    if found is None:
        return None
    sentence = _against_test(results, found)
    return f"{sentence} {drifted_columns(found.columns)}" if found.columns else sentence


def _against_test(results: Results, found: Drift) -> str:
    if not found.changes:
        why = "no example has unseen inputs" if found.unseen_only else "the run has no test split"
        return f"The drift is unknown: {why}."

    def in_words(key: str) -> str:
        loss, name = _figure(results, found, key)
        return units.versus(loss, found.changes[key], name)

    worse = [k for k, c in found.changes.items() if c.sign == (-1 if k == "coverage" else 1)]
    opening = "Worse than" if worse else "Within noise of"
    opening = "Better than" if not worse and found.changes["loss"].sign else opening
    sentence = (
        f"{opening} the stored test result{', on unseen inputs' * found.unseen_only}: "
        f"{'; '.join(map(in_words, worse or ['loss']))}."
    )
    if "loss" not in worse and worse:
        sentence += f" The loss is no worse: {in_words('loss')}."
    if found.unknown_labels:
        unknown = counted(found.unknown_labels, "example")
        sentence += f" Only the drift's error rate counts the {unknown} of unknown classes."
    return sentence


def _figure(results: Results, found: Drift, key: str) -> tuple[str, str]:
    """The loss that it is written like, and its name."""
    what = results.task.regions
    return {
        "loss": (results.loss, units.name(results.loss)),
        "squared": ("squared", "RMSE"),
        "error": (results.task.error_loss, units.name(results.task.error_loss)),
        "coverage": ("zero_one", f"coverage of the run's {100 * found.level:g}% {what}"),
        "novel": ("zero_one", f"inputs with novelty_p up to {NOVEL}"),
    }[key]
