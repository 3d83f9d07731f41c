"""The rows that trees train on: all of them, or the largest sample that fits."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from members.data.base import Split
from members.data.loading import Data
from members.task import Task
from members.trees.columns import TreeColumns

# More rows than this would choose the same round.
_MOST_VALIDATION_ROWS = 200_000


@dataclass(frozen=True)
class Examples:
    matrix: np.ndarray
    """[N, columns] float32, as TreeColumns gives it."""
    targets: np.ndarray
    """[N] class indices, [N, D] standardised values, or [N, L] labels."""
    weights: np.ndarray | None

    def __len__(self) -> int:
        return len(self.targets)

    def take(self, rows: np.ndarray) -> "Examples":
        weights = None if self.weights is None else self.weights[rows]
        return Examples(self.matrix[rows], self.targets[rows], weights)

    def of_target(self, target: int) -> "Examples":
        return Examples(self.matrix, self.targets[:, target].copy(), self.weights)


@dataclass(frozen=True)
class TreeData:
    """All that fitting a tree member needs. It travels to Ray tasks."""

    task: Task
    columns: TreeColumns
    train: Examples
    validation: Examples | None
    folds: np.ndarray | None
    """[N] the fold of each of `train`, whose examples then validate too."""
    trend: int | None
    """The column with the trend of data.time, unless there is none or no other."""

    @classmethod
    def of(
        cls, data: Data, task: Task, most_rows: int, class_weights: np.ndarray | None = None
    ) -> Self:
        columns = TreeColumns.of(data.preprocessor.encoder)
        trend = columns.trend_of(data.preprocessor.encoder) if columns.width > 1 else None

        def read(split: Split, rows: np.ndarray) -> Examples:
            targets, weights = np.asarray(split.targets[rows]), None
            if split.weights is not None or class_weights is not None:
                weights = np.ones(len(rows)) if split.weights is None else split.weights[rows]
                weights = weights if class_weights is None else weights * class_weights[targets]
                # The trees' penalties are meant for weights around 1.
                weights = weights / (weights.mean() or 1)
            return Examples(columns.read(split, rows), task.targets(targets), weights)

        train, validation = data.splits["train"], data.splits["validation"]
        rows = sample_rows(len(train), most_rows)
        if data.folds is not None:
            return cls(task, columns, read(train, rows), None, np.asarray(data.folds[rows]), trend)
        held_out = sample_rows(len(validation), min(most_rows, _MOST_VALIDATION_ROWS))
        checked = read(validation, held_out) if len(held_out) else None
        return cls(task, columns, read(train, rows), checked, None, trend)

    def for_fold(self, fold: int | None) -> tuple[Examples, Examples | None]:
        """The examples to train on, and those to stop early on. No fold means every row."""
        if self.folds is None or fold is None:
            return self.train, self.validation
        held_out = self.folds == fold
        return self.train.take(~held_out), self.train.take(held_out) if held_out.any() else None


def sample_rows(count: int, most: int) -> np.ndarray:
    """Sorted positions, which reads a split on disk in order."""
    if count <= most:
        return np.arange(count)
    return np.sort(np.random.default_rng(0).choice(count, most, replace=False))


def rows_that_fit(data: Data, memory: float) -> int:
    """How many rows trees can train on in so many bytes."""
    columns = TreeColumns.of(data.preprocessor.encoder).width
    # The matrix, a fold's copy of it and its bins; then scores and their two derivatives.
    return int(memory // (9 * columns + 24 * data.info.outputs + 32))
