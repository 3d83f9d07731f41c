"""A loaded model as a function of a pool of rows, whose columns explanations exchange."""

from dataclasses import replace

import numpy as np

from analysis.explanation.model import ColumnModel
from analysis.io.table import Table
from analysis.predictor import Predictor
from members.data.arrays import ArraySplit
from members.data.base import Split
from members.data.input_columns import InputColumns
from orchestrator.predict.model import LoadedModel


def over_values(
    model: LoadedModel, predictor: Predictor, columns: InputColumns, values: np.ndarray
) -> ColumnModel:
    """The pool is [N, C] decoded values."""
    used, predictor = _without_unused(model, predictor)

    def outputs(sources: np.ndarray) -> np.ndarray:
        parts = []
        for start in range(0, len(sources), model.chunk_rows):
            mixed = np.take_along_axis(values, sources[start : start + model.chunk_rows], axis=0)
            # A step of a Shapley path often exchanges a value for an equal one.
            bits = mixed.view(f"i{mixed.itemsize}")  # So that NaN equals NaN.
            is_new = np.append(True, (bits[1:] != bits[:-1]).any(axis=1))
            found = _run(model, used, ArraySplit(columns.features(mixed[is_new])))
            parts.append(found[:, np.cumsum(is_new) - 1])
        return np.concatenate(parts, axis=1)

    return ColumnModel(predictor, outputs, values.shape[1])


def over_table(
    model: LoadedModel, predictor: Predictor, table: Table, names: list[str]
) -> ColumnModel:
    """The pool is the table's columns of these `names` as they were read, such as texts."""
    used, predictor = _without_unused(model, predictor)

    def outputs(sources: np.ndarray) -> np.ndarray:
        mixed = table.take(sources[:, 0])
        moved = {name: table.columns[name].take(sources[:, j]) for j, name in enumerate(names)}
        mixed = replace(mixed, columns={**mixed.columns, **moved})
        return _run(model, used, model.trained.preprocessor.prepare(mixed).split, mixed)

    return ColumnModel(predictor, outputs, len(names))


def _without_unused(model: LoadedModel, predictor: Predictor) -> tuple[list[int], Predictor]:
    used = [index for index, weight in enumerate(predictor.weights) if weight > 0]
    weights = tuple(predictor.weights[index] for index in used)
    return used, replace(predictor, weights=weights, gaussian=model.trained.task.has_std)


def _run(
    model: LoadedModel, used: list[int], split: Split, table: Table | None = None
) -> np.ndarray:
    batches = model.batches(split, used=used, table=table)
    return np.concatenate([outputs for _, outputs in batches], axis=1)
