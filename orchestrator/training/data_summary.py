"""Stores what segments, explanations and drift need of a finished run's data."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from analysis.explanation.model import OutputReader
from analysis.explanation.summary import DataSummary, output_columns
from analysis.io.columns import Columns, columns_file, write_columns
from analysis.io.run_folder import MODEL_DIR, predictions_file
from analysis.storage import read_predictions
from members.data.base import Split
from members.data.input_columns import InputColumns, input_columns
from members.data.loading import Data

_MOST_ROWS, _LEAST_ROWS, _MOST_VALUES = 50_000, 2_000, 2_000_000
_BLOCK_VALUES = 1 << 21
_NO_COLUMNS = Columns.of([], np.empty((0, 0)))


def write_data_summary(data: Data, folder: Path, held_out: tuple[Data, Path] | None = None) -> None:
    """The held-out rows' columns go into the run's folder, and the summary into the model.

    `held_out` is the first fit of a model that was trained again on all rows.
    """
    columns, inputs = input_columns(data.preprocessor), _NO_COLUMNS
    if columns is not None:
        # With folds, validation is every training row, and those must not reach MLflow.
        for name in ("validation", "test") if data.folds is None else ("test",):
            split = data.splits[name]
            if 0 < len(split) == columns.available(split):
                write_columns(columns_file(folder, name), columns.columns, _blocks(columns, split))
        train = data.splits["train"]
        if columns.available(train):
            rows = _sample(columns.available(train), len(columns.columns))
            inputs = Columns.of(columns.columns, columns.values(train, rows))
    if data.other_columns:
        others, values = zip(*data.other_columns, strict=True)
        write_columns(columns_file(folder, "test_other"), list(others), [np.stack(values, axis=1)])
    time = None if columns is None else columns.time
    outputs = _held_out_outputs(*(held_out or (data, folder)))
    DataSummary.fit(inputs, outputs, time).save(folder / MODEL_DIR)


def _blocks(columns: InputColumns, split: Split) -> Iterator[np.ndarray]:
    step = max(_BLOCK_VALUES // len(columns.columns), 1)
    for start in range(0, len(split), step):
        yield columns.values(split, slice(start, start + step))


def _sample(count: int, width: int) -> np.ndarray:
    size = min(count, _MOST_ROWS, max(_MOST_VALUES // width, _LEAST_ROWS))
    return np.sort(np.random.default_rng(0).choice(count, size, replace=False))


def _held_out_outputs(data: Data, folder: Path) -> Columns:
    """With folds, validation has the outputs of one fold's members, which are unlike new ones."""
    names = ["test", "validation"] if data.folds is None else ["test"]
    files = [predictions_file(folder, name) for name in names if len(data.splits[name])]
    if not files:
        return _NO_COLUMNS
    stored = read_predictions(files[0])
    reader = OutputReader(replace(stored.default, gaussian=stored.kind == "gaussian"))
    chosen = np.zeros(stored.examples, bool)
    chosen[_sample(stored.examples, 1)] = True
    parts = [
        output_columns(reader, stored.names, outputs[:, chosen[part]])
        for part, outputs in stored.chunks()
    ]
    return Columns.of(parts[0].columns, np.concatenate([part.take() for part in parts]))
