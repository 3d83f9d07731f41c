"""Compares new inputs with those that a model was trained on, without labels."""

import os
import warnings
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pandas as pd

from analysis.explanation import summary
from analysis.explanation.input_drift import ColumnDrift, DriftMeter
from analysis.explanation.model import OutputReader
from analysis.io.columns import Columns
from analysis.io.diagnostics import Diagnostics
from analysis.io.errors import InputError
from analysis.io.progress import progress
from members.data.chunked import ChunkedInput, prepare_chunk
from members.data.preprocessing import Prepared
from orchestrator.predict import Ensemble, Models, load


def drift(
    source: str | os.PathLike[str],
    data: Any,
    *,
    models: Models = (),
    device: str = "cpu",
    tracking_uri: str | None = None,
    trust_code: bool = True,
) -> pd.DataFrame:
    """One row for each input column, the prediction and the members' disagreement.

    Args:
        source: A run, as for `load`. The keyword arguments are those of `load` too.
        data: What `predict` takes. A table in files is read a chunk at a time.

    Returns:
        `column`; `distance`, from 0 to 1; `drifted`, if the change is large and beyond noise; the
        fractions `missing`, `training_missing` and `unseen`; and the largest `change`, in words.

    Raises:
        ValueError: The run or the data are wrong; the message names the cause.
    """
    ensemble = load(
        source, models=models, device=device, tracking_uri=tracking_uri, trust_code=trust_code
    )
    return pd.DataFrame(map(asdict, column_drift(ensemble, data)))


def column_drift(ensemble: Ensemble, data: Any) -> list[ColumnDrift]:
    watcher, said = DriftWatcher(ensemble), Diagnostics()
    if not ensemble.data_summary.inputs and not ensemble.data_summary.outputs:
        raise InputError("This model has neither columns nor held-out predictions to compare with.")
    preprocessor = ensemble.trained.preprocessor
    inputs = ChunkedInput.open(preprocessor, data, (), ensemble.chunk_rows, said)
    with progress("Comparing", inputs.rows) as advance:
        for chunk in inputs:
            prepared = prepare_chunk(preprocessor, inputs.examples, chunk, said)
            watcher.add_inputs(prepared)
            for rows, outputs in ensemble.batches(prepared.split, table=prepared.columns):
                watcher.add_outputs(outputs)
                advance(len(rows))
    for warning in said.warnings:
        warnings.warn(warning, stacklevel=3)
    return watcher.results()


class DriftWatcher(DriftMeter):
    """Takes a model's inputs and outputs as they pass. Finds nothing if it has no summary."""

    def __init__(self, ensemble: Ensemble) -> None:
        has_summary = (ensemble.model_folder / summary.FILE).exists()
        nothing = summary.DataSummary([], [], np.empty((0, 0)), None)
        super().__init__(ensemble.data_summary if has_summary else nothing)
        default = ensemble.run_analysis.predictor(None)
        self._reader = OutputReader(replace(default, gaussian=ensemble.trained.task.has_std))
        self._input_columns, self._names = ensemble.input_columns, ensemble.names

    def add_inputs(self, prepared: Prepared) -> None:
        columns = self._input_columns
        if columns is not None:
            self.add(Columns.of(columns.columns, columns.values(prepared.split)))

    def add_outputs(self, outputs: np.ndarray) -> None:
        self.add(summary.output_columns(self._reader, self._names, outputs))
