"""The segment figures of one analysis."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import bdtr

from analysis.bounds.held_out import HeldOut
from analysis.io.columns import Column, Columns
from analysis.io.errors import InputError
from analysis.io.text import listed, quoted
from analysis.predictions import Predictions
from analysis.segments.figures import ByExample, Estimate
from analysis.segments.search import Search, search

# The search reads a sample of at most so many examples, and so many values in all.
_MOST_EXAMPLES, _MOST_VALUES = 500_000, 20_000_000


@dataclass(frozen=True)
class ClassCoverage:
    """How often sets held a class or label, among the `examples` that have it."""

    name: str
    examples: int
    coverage: Estimate

    def chance_at(self, level: float) -> float:
        """That of covering so few, if the level held in this class."""
        return float(bdtr(round(self.coverage.mean * self.examples), self.examples, level))


def asked_columns(
    names: Sequence[str], predictions: Predictions, *sets: Columns | None
) -> list[tuple[Column, np.ndarray]]:
    """The columns of --by, with their values. The target is one too."""
    found, stored = [], [each for each in sets if each is not None]
    for name in names:
        holder = next((each for each in stored if name in each.names), None)
        if holder is not None:
            position = holder.names.index(name)
            found.append((holder.columns[position], holder.values_of(position)))
        elif predictions.task_class.has_classes and name in ("class", predictions.target):
            labels: list[str | None] = [str(each) for each in predictions.names]
            found.append((Column(name, "category", labels), predictions.labels.astype(float)))
        elif not predictions.task_class.has_classes and name in predictions.names:
            values = predictions.labels[:, predictions.names.index(name)]
            found.append((Column(name), values.astype(float)))
        else:
            raise _unknown_column(name, stored, predictions.split)
    return found


def worse_segments(
    columns: Columns | None, examples: ByExample, held_out: HeldOut
) -> Search | None:
    """Searches the model's input `columns` only, as a dropped column may give the label away."""
    predictions = examples.predictions
    if columns is None or predictions.split == "train":
        return None
    # The ensemble was fitted on none of them, but copies count once.
    rows = np.arange(predictions.examples) if held_out.distinct is None else held_out.distinct
    most = min(_MOST_EXAMPLES, _MOST_VALUES // len(columns.columns))
    if len(rows) > most:
        rows = np.sort(np.random.default_rng(0).choice(rows, most, replace=False))
    provenance = predictions.provenance
    return search(columns, examples, rows, not (provenance.grouped or provenance.ordered))


def class_coverage(predictions: Predictions, examples: ByExample) -> list[ClassCoverage]:
    task, covered = predictions.task_class, examples.covered
    if task.has_intervals or covered is None:
        return []
    measured = ~np.isnan(covered).all(axis=1)
    labels, count = predictions.labels[measured], len(predictions.names)
    by_name = task.scores_by_name(covered[measured], labels, count)
    return [
        ClassCoverage(str(name), len(own), Estimate.of(own[:, 0] == 1))
        for name, own in zip(predictions.names, by_name, strict=True)
        if len(own)
    ]


def _unknown_column(name: str, stored: list[Columns], split: str) -> InputError:
    known = [each for columns in stored for each in columns.names]
    has = f"They have {listed(known, 12)}" if known else "They have no columns"
    return InputError(
        f"--by {quoted(name)} is not stored with these {split} predictions. {has}. "
        "`evaluate RUN FILE --by` takes any column of a file."
    )
