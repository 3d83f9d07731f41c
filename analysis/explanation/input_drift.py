"""Compares new inputs, and the predictions for them, with a model's summary. It needs no labels."""

from dataclasses import dataclass

import numpy as np

from analysis.explanation.histogram import Comparison
from analysis.explanation.summary import DataSummary
from analysis.io.columns import Column, Columns

LARGE_DISTANCE, LARGE_GAP = 0.1, 0.05
"""From which a distance matters, and a change in the fraction of missing or unseen values."""
FALSE_ALARMS = 0.05
"""The chance that independent rows from training's source have any column flagged."""


@dataclass(frozen=True)
class ColumnDrift:
    """How one column of the new rows differs.

    Attributes:
        distance: From 0 to 1, about the fraction of the rows that would have to change.
        drifted: The change is both large and beyond noise.
        missing, unseen: Fractions of the new rows.
        change: The values whose fraction of the rows changed most, in words.
    """

    column: str
    distance: float
    drifted: bool
    missing: float
    training_missing: float
    unseen: float
    change: str


class DriftMeter:
    """Takes the new rows a chunk at a time, and keeps only counts."""

    def __init__(self, summary: DataSummary) -> None:
        self._histograms = {each.name: each for each in (*summary.inputs, *summary.outputs)}
        self._time = summary.time
        self._counts: dict[str, np.ndarray] = {}
        self._columns: dict[str, Column] = {}

    def add(self, found: Columns) -> None:
        for position, column in enumerate(found.columns):
            histogram = self._histograms.get(column.name)
            if histogram is not None:
                counts = histogram.count(column, found.values_of(position))
                self._counts[column.name] = self._counts.get(column.name, 0) + counts
                self._columns[column.name] = column

    def results(self) -> list[ColumnDrift]:
        """Drifted columns first, and then by distance."""
        found = [
            self._judge(Comparison(self._columns[name], self._histograms[name], counts))
            for name, counts in self._counts.items()
        ]
        return sorted(found, key=lambda each: (not each.drifted, -each.distance))

    def _judge(self, found: Comparison) -> ColumnDrift:
        # Bonferroni, over each column's distance, missing values and unseen values.
        level = FALSE_ALARMS / (3 * len(self._counts))
        distance, missing, unseen = found.distance(), found.missing, found.unseen
        gap = max(abs(missing[1] - missing[0]), unseen[1] - unseen[0] - found.histogram.singletons)
        drifted = gap > max(LARGE_GAP, found.fraction_noise(level))
        change = found.largest_change()
        if found.column.name != self._time:
            drifted = drifted or distance > max(LARGE_DISTANCE, found.distance_noise(level))
        elif not drifted:
            change += ", as expected of data.time"
        return ColumnDrift(
            column=found.column.name,
            distance=distance,
            drifted=drifted,
            missing=missing[1],
            training_missing=missing[0],
            unseen=unseen[1],
            change=change,
        )
