"""What a model keeps of its training data: histograms, and made-up rows to explain against.

It holds none of the user's rows, so it can travel with a served model.
"""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from analysis.explanation.histogram import Histogram
from analysis.explanation.model import OutputReader
from analysis.io.atomic import atomic_write
from analysis.io.columns import Column, Columns
from analysis.io.errors import InputError

FILE, FORMAT = "data_summary.json", 1
PREDICTION, DISAGREEMENT = "(prediction)", "(disagreement)"

_ROWS_FOR_REASONS = 400
"""About how many rows the members predict to explain one."""
_FEWEST_BACKGROUND, _MOST_BACKGROUND = 8, 64
_MOST_TARGETS = 8


@dataclass(frozen=True)
class DataSummary:
    """The file `data_summary.json` of a model.

    Attributes:
        inputs: Of each input column, on training rows. Empty for images and text.
        outputs: Of `output_columns`, on held-out rows. Empty if the run had none.
        background: [B, C] decoded rows in which each column is spread as in training.
        time: The column that ordered the splits, whose new values are later by design.
    """

    inputs: list[Histogram]
    outputs: list[Histogram]
    background: np.ndarray
    time: str | None

    @classmethod
    def fit(cls, inputs: Columns, outputs: Columns, time: str | None) -> Self:
        pairs = _ROWS_FOR_REASONS // (2 * (len(inputs.columns) + 1))
        size = min(max(2 * pairs, _FEWEST_BACKGROUND), _MOST_BACKGROUND)
        background = np.empty((size, len(inputs.columns)))
        rng = np.random.default_rng(0)
        for position, column in enumerate(inputs.columns):
            typical = _typical_values(column, inputs.values_of(position), size)
            background[:, position] = rng.permutation(typical)
        return cls(_histograms(inputs), _histograms(outputs), background, time)

    def save(self, folder: Path) -> None:
        background = np.where(np.isnan(self.background), None, self.background)  # type: ignore[call-overload]
        stored = {"format": FORMAT} | asdict(self) | {"background": background.tolist()}
        atomic_write(folder / FILE, json.dumps(stored, allow_nan=False).encode())

    @classmethod
    def load(cls, folder: Path) -> Self:
        file = folder / FILE
        if not file.is_file():
            raise InputError(
                "Reasons and drift need a summary of the training data, which this model lacks: "
                "it is a sweep's trial, or an earlier version trained it. Use the sweep's winner, "
                "train again, or continue the run with --from."
            )
        try:
            stored = json.loads(file.read_bytes())
            if stored["format"] <= FORMAT:
                return cls(
                    [Histogram(**each) for each in stored["inputs"]],
                    [Histogram(**each) for each in stored["outputs"]],
                    np.array(stored["background"], dtype=np.float64),
                    stored["time"],
                )
        except (OSError, ValueError, KeyError, TypeError):
            raise InputError(f"{file} is damaged.") from None
        raise InputError(f"{file} has format {stored['format']}, from a newer Ensemblage. Upgrade.")


def output_columns(reader: OutputReader, names: list[Any], outputs: np.ndarray) -> Columns:
    """The prediction and the members' standard deviation, from their [M, n, width] outputs."""
    values = reader.values(outputs)
    if not reader.predictor.task_class.has_classes:
        shown = [PREDICTION] if len(names) == 1 else [f"(prediction of {name})" for name in names]
        columns, values = list(map(Column, shown[:_MOST_TARGETS])), values[:, :_MOST_TARGETS]
    elif len(names) == 2:
        columns, values = [Column(PREDICTION)], values[:, 1:]
    else:
        columns = [Column(PREDICTION, "category", [str(name) for name in names])]
        values = values.argmax(axis=1)[:, None]
    spread = np.sqrt(reader.variance(reader.deviations(outputs)).sum(axis=1))
    return Columns.of([*columns, Column(DISAGREEMENT)], np.column_stack([values, spread]))


def _histograms(found: Columns) -> list[Histogram]:
    return [Histogram.fit(each, found.values_of(place)) for place, each in enumerate(found.columns)]


def _typical_values(column: Column, values: np.ndarray, size: int) -> np.ndarray:
    """[size] one value for each equal part of the sorted values.

    For a number it is the part's mean, which keeps the column's mean, and so makes the
    contributions of a linear model exact.
    """
    ordered = np.sort(values)  # NaN comes last.
    typical = ordered[((np.arange(size) + 0.5) * len(values) / size).astype(int)]
    known, parts = ordered[~np.isnan(ordered)], int((~np.isnan(typical)).sum())
    if not column.is_category and 0 < parts <= len(known):
        sums = np.append(0, known.cumsum())
        ends = np.interp(np.linspace(0, len(known), parts + 1), np.arange(len(sums)), sums)
        typical[:parts] = np.diff(ends) * parts / len(known)
    return typical
