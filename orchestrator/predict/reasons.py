"""The columns that moved each prediction most, with their Shapley values."""

from typing import Any

import numpy as np

from analysis.explanation.shapley import contributions
from analysis.io.errors import InputError
from analysis.predictor import Predictor
from members.data.base import Split
from orchestrator.predict.model import LoadedModel
from orchestrator.predict.pools import over_values
from orchestrator.storage.prediction_output import Columns
from orchestrator.storage.prediction_table import for_each_target

_VALUES_PER_BLOCK = 1 << 21


class Reasons:
    """Explains each target, the probability of the `positive` of two classes, or the likeliest."""

    def __init__(self, model: LoadedModel, predictor: Predictor, count: int, positive: int) -> None:
        if isinstance(count, bool) or not isinstance(count, int | np.integer) or count < 1:
            raise InputError(f"--reasons {count!r} must be a whole number from 1.")
        if model.input_columns is None or model.trained.needs_table:
            raise InputError(
                "--reasons needs a model of a table or of rows of numbers, with no backbone and no "
                "trees from a file. For others with columns, use ensemblage explain."
            )
        self._model, self._predictor, self._positive = model, predictor, positive
        self._columns, self._background = model.input_columns, model.data_summary.background
        self._names = np.array([column.name for column in self._columns.columns], dtype=object)
        self._count = min(count, len(self._names))

    def __call__(self, split: Split) -> Columns:
        paths, width = self._background.shape
        step = max(_VALUES_PER_BLOCK // (paths * (width + 1) * (width + len(self._model.names))), 1)
        blocks = [
            self._of_block(self._columns.values(split, slice(start, start + step)))
            for start in range(0, len(split), step)
        ]
        places, amounts, base = (np.concatenate(parts) for parts in zip(*blocks, strict=True))
        columns = self._named("base_value", base)
        for rank in range(self._count):
            columns |= self._named(f"reason_{rank + 1}", self._names[places[:, rank]])
            columns |= self._named(f"contribution_{rank + 1}", amounts[:, rank])
        return columns

    def _of_block(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The [n, count, K] leading columns and their contributions, and the [n, K] base value."""
        pool = np.concatenate([values, self._background])
        model = over_values(self._model, self._predictor, self._columns, pool)
        rows, background = np.split(np.arange(len(pool)), [len(values)])
        amounts, base = contributions(model, rows, background)
        if self._model.has_classes:
            shown = np.full(len(values), self._positive)
            if len(self._model.names) > 2:
                shown = (base + amounts.sum(axis=1)).argmax(axis=1)
            amounts, base = amounts[rows, :, shown][:, :, None], base[rows, shown][:, None]
        places = np.argsort(-np.abs(amounts), axis=1, kind="stable")[:, : self._count]
        return places, np.take_along_axis(amounts, places, axis=1), base

    def _named(self, name: str, values: np.ndarray) -> dict[str, Any]:
        names = [name] if values.shape[1] == 1 else for_each_target(name, self._model.names)
        return dict(zip(names, values.T, strict=True))
