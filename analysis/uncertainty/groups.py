"""Coverage within each class or segment: every group has its own quantile (Mondrian conformal)."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np

from analysis.bounds.held_out import HeldOut
from analysis.grouping import Grouping, members_of
from analysis.io.columns import Columns
from analysis.io.errors import InputError
from analysis.io.text import listed, quoted
from analysis.predictions import Predictions
from analysis.tasks.base import Task
from analysis.uncertainty.ranks import conformal_quantiles, examples_needed

CLASS = "class"
LEVELS = (0.5, 0.6, 0.7, 0.75, 0.8, 0.85, 0.9, 0.925, 0.95, 0.975, 0.99, 0.995)
# The quantiles travel in analysis.json, so a wide table has them for only so many columns.
_MOST_COLUMNS = 100


@dataclass(frozen=True)
class Groups:
    """The classes or labels, or the segments of one column.

    Attributes:
        quantiles: [group][target][level], ending before the first level that has too few examples.
    """

    grouping: Grouping
    quantiles: list[list[list[float]]]

    @classmethod
    def of(
        cls,
        grouping: Grouping,
        scores_of: Callable[[np.ndarray], Iterable[np.ndarray]],
        held_out: HeldOut,
        levels: list[float],
    ) -> Self:
        """`scores_of` takes positions of examples, and gives each group's [n, D] scores."""
        # The larger quantile holds whether equal rows are copies or independent draws.
        by_sample = [
            [conformal_quantiles(scores, levels).T for scores in scores_of(rows)]
            for rows in held_out.samples
        ]
        found = np.max(by_sample, axis=0)
        return cls(grouping, [[q[np.isfinite(q)].tolist() for q in group] for group in found])

    def at(self, place: int) -> np.ndarray:
        """[groups, D] at the level in that place; infinite for a group with too few examples."""
        return np.array(
            [[q[place] if place < len(q) else np.inf for q in group] for group in self.quantiles]
        )


@dataclass(frozen=True)
class GroupCalibration:
    """The quantiles of the `classes`, and of the segments of each of the model's `columns`."""

    levels: list[float]
    classes: Groups | None
    columns: dict[str, Groups]

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        def groups(each: dict[str, Any]) -> Groups:
            return Groups(Grouping(**each["grouping"]), each["quantiles"])

        columns = {name: groups(each) for name, each in stored["columns"].items()}
        return cls(stored["levels"], stored["classes"] and groups(stored["classes"]), columns)

    def per(self, name: str, coverage: float) -> "PerGroup":
        """A level between two stored ones takes the higher."""
        if name == CLASS and self.classes is not None:
            groups = self.classes
        elif name in self.columns:
            groups = self.columns[name]
        else:
            known = ([] if self.classes is None else [CLASS]) + list(self.columns)
            options = f"It takes {listed(known, 12)}." if known else "This run has no such groups."
            raise InputError(
                f"--per {quoted(name)} is none of the input columns that the run is calibrated on. "
                f"{options} For a wide table, add a column with analyze --by COLUMN --save."
            )
        place = bisect_left(self.levels, coverage - 1e-9)
        if place == len(self.levels):
            raise InputError(
                f"--per is calibrated up to --coverage {self.levels[-1]:g}. For more, run "
                f"analyze --coverage {coverage:g} --save."
            )
        column = None if groups is self.classes else name
        return PerGroup(column, groups.grouping, self.levels[place], groups.at(place))


@dataclass(frozen=True, eq=False)
class PerGroup:
    """The [groups, D] `quantiles` at one level, for a `column`'s segments or else the classes."""

    column: str | None
    grouping: Grouping
    level: float
    quantiles: np.ndarray

    def for_rows(self, values: np.ndarray | None) -> np.ndarray:
        """[N, D] from the column's [N] values, or [C] for the classes."""
        if values is None:
            return self.quantiles[:, 0]
        return self.quantiles[self.grouping.assign(values)]

    @property
    def warning(self) -> str | None:
        """Names the groups that have too few examples."""
        small = np.flatnonzero(np.isinf(self.quantiles[:, 0]))
        if not len(small):
            return None
        names = listed([self.grouping.labels[group] for group in small])
        needed = f"the {examples_needed(self.level):,} test examples that {self.level:g} needs"
        if self.column is None:
            return f"A class with too few of {needed} is in every set: {names}."
        return (
            f"Rows get a set of every class, or an unbounded interval, where their segment of "
            f"{quoted(self.column)} has too few of {needed}: {names}."
        )


def calibrate_groups(
    scores: np.ndarray,
    held_out: HeldOut,
    predictions: Predictions,
    columns: Columns | None,
    coverage: float,
    wanted: Sequence[str],
) -> GroupCalibration:
    """From [N, D] conformal scores.

    Args:
        coverage: A level to store beside the usual ones.
        wanted: Columns to calibrate on however many there are.
    """
    levels = sorted({*LEVELS, coverage})
    of_classes, of_columns = None, {}
    task, labels, names = predictions.task_class, predictions.labels, predictions.names
    if not task.has_intervals:
        of_classes = Groups.of(
            Grouping([str(name) for name in names]),
            lambda rows: task.scores_by_name(scores[rows], labels[rows], len(names)),
            held_out,
            levels,
        )
    for position, column in enumerate(() if columns is None else columns.columns):
        if position < _MOST_COLUMNS or column.name in wanted:
            assert columns is not None
            values = columns.values_of(position)
            grouping = Grouping.of(column, values[held_out.rows])
            segments, count = grouping.assign(values), len(grouping.labels)
            scores_of = partial(_by_segment, task, scores, segments, count)
            of_columns[column.name] = Groups.of(grouping, scores_of, held_out, levels)
    return GroupCalibration(levels, of_classes, of_columns)


def _by_segment(
    task: Task, scores: np.ndarray, segments: np.ndarray, count: int, rows: np.ndarray
) -> Iterable[np.ndarray]:
    return (task.calibration_scores(scores[rows[own]]) for own in members_of(segments[rows], count))
