"""Predicts on a `ray.data.Dataset`, as one more lazy step of it."""

import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import ray.data

from analysis.io.diagnostics import Diagnostics
from analysis.io.errors import InputError
from analysis.io.table import from_frame
from analysis.io.text import listed
from members.data.preprocessing import Examples
from orchestrator.predict.chunks import ChunkPredictor, ChunkResult
from orchestrator.predict.streaming import Execution, Written, write_results
from orchestrator.predict.workers import ShippedPredictor, Worker, map_on_pool, pool_options
from orchestrator.storage.prediction_output import Output, open_output, to_arrow

# What Ray's `read_images`, `read_numpy` and `from_numpy` call their column.
_ARRAY_COLUMNS = ("image", "data")


class _BatchWorker(Worker):
    def __call__(self, batch: pa.Table | dict[str, np.ndarray]) -> pa.Table:
        predictor, warned = self._predictor, len(self._said.warnings)
        prepared = predictor.model.trained.preprocessor.prepare(
            self._examples(batch), diagnostics=self._said
        )
        for warning in self._said.warnings[warned:]:
            warnings.warn(warning, stacklevel=1)
        return to_arrow(predictor(prepared))

    def _examples(self, batch: pa.Table | dict[str, np.ndarray]) -> Examples:
        preprocessor = self._predictor.model.trained.preprocessor
        if isinstance(batch, pa.Table):
            table = from_frame(batch, "a batch of the Dataset")
            table.is_last = False  # A column that is empty here may have values elsewhere.
            return preprocessor.examples(table, self._said)
        by_name = getattr(preprocessor.encoder, "structure", "tensor") != "tensor"
        examples = preprocessor.examples(batch if by_name else _input_array(batch), self._said)
        plain = {name: pa.array(values) for name, values in batch.items() if _is_plain(values)}
        examples.columns = from_frame(pa.table(plain), "the Dataset") if plain else None
        return examples


def predict_dataset(
    predictor: ChunkPredictor, dataset: ray.data.Dataset, execution: Execution
) -> ray.data.Dataset | Written:
    model, out = predictor.model, execution.place
    takes_columns = bool(model.trained.preprocessor.input_columns())
    predicted = map_on_pool(
        dataset,
        _BatchWorker,
        fn_constructor_args=(ShippedPredictor.of(predictor, execution.device),),
        batch_size=model.chunk_rows,
        batch_format="pyarrow" if takes_columns else "numpy",
        **pool_options(execution.workers or None, execution.device, spare_cpus=1),
    )
    predicted.context.execution_options.preserve_order = True
    if out is None:
        return predicted
    with open_output(out, lambda: {"input": "a Ray Dataset"}, resume=False) as output:
        results = _results(predicted, output, model.chunk_rows)
        return write_results(results, output, out, None, Diagnostics())


def _results(predicted: ray.data.Dataset, output: Output, size: int) -> Iterator[ChunkResult]:
    rows = range(0)
    batches: Iterable[pa.Table] = predicted.iter_batches(batch_size=size, batch_format="pyarrow")
    for batch in batches:
        rows = range(rows.stop, rows.stop + len(batch))
        columns = {name: batch[name].combine_chunks() for name in batch.column_names}
        yield ChunkResult.of(rows, columns, output.pack, Diagnostics())


def _is_plain(values: np.ndarray) -> bool:
    return values.ndim == 1 and not isinstance(values[0], np.ndarray)


def _input_array(batch: dict[str, np.ndarray]) -> Any:
    names = [name for name in _ARRAY_COLUMNS if name in batch]
    names = names or [name for name, values in batch.items() if not _is_plain(values)]
    if len(names) != 1:
        raise InputError(f"Call the column of the inputs 'data'. The Dataset has {listed(batch)}.")
    values = batch[names[0]]
    return list(values) if values.dtype == object else values
