"""One chunk of inputs in, its output columns out. Every way of predicting runs this."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa

from analysis.io.diagnostics import Diagnostics
from analysis.io.errors import InputError
from analysis.predictor import Combined, Predictor
from members.data.chunked import Chunk, prepare_chunk, rows_of
from members.data.preprocessing import Examples, Prepared
from orchestrator.predict.model import LoadedModel
from orchestrator.predict.reasons import Reasons
from orchestrator.predict.run_analysis import RunAnalysis
from orchestrator.storage.prediction_output import Columns, Pack
from orchestrator.storage.prediction_table import for_each_target, prediction_columns


@dataclass(frozen=True)
class Request:
    """What `Ensemble.predict` was asked for. It travels to the workers."""

    predictor: str | Predictor | None = None
    keep: Sequence[str] = ()
    coverage: float | None = None
    uncertainty: bool = False
    abstain: float | None = None
    per: str | None = None
    reasons: int | None = None

    def __post_init__(self) -> None:
        names = [self.keep] if isinstance(self.keep, str) else self.keep
        object.__setattr__(self, "keep", tuple(names))

    @property
    def needs_calibration(self) -> bool:
        given = (self.coverage, self.abstain, self.per)
        return self.uncertainty or any(each is not None for each in given)


class ChunkPredictor:
    """Refuses a bad request when it is made. A row's columns then depend on that row alone."""

    def __init__(self, model: LoadedModel, analysis: RunAnalysis, request: Request) -> None:
        self.model, self.analysis, self.request = model, analysis, request
        chosen = analysis.predictor(request.predictor)
        self.calibration = analysis.calibration if request.needs_calibration else None
        if self.calibration is None:
            # Members without weight are not run at all, which is what a subset is for.
            self._used = [index for index, weight in enumerate(chosen.weights) if weight > 0]
        else:
            self.calibration.check(request.coverage, request.abstain)
            self._used = list(range(len(chosen.weights)))
        self._reasons = None
        if request.reasons is not None:
            self._reasons = Reasons(model, chosen, request.reasons, analysis.positive(model.names))
        self._groups = None
        if self.calibration is not None and request.per is not None:
            self._groups = self.calibration.per(str(request.per), request.coverage)
            if self._groups.column is None and self._groups.warning:
                warnings.warn(self._groups.warning, stacklevel=4)
        self.predictor = replace(
            chosen,
            weights=tuple(chosen.weights[index] for index in self._used),
            gaussian=model.trained.task.has_std,
        )

    def __call__(self, chunk: Prepared, first_row: int = 0) -> Columns:
        """`first_row` is the chunk's place in the whole input, for errors."""
        request, calibration = self.request, self.calibration
        kept = chunk.kept(request.keep)
        distances = None
        if calibration is not None and calibration.uses_inputs:
            distances = self.model.input_distances(chunk.split)
        quantiles = self._group_quantiles(chunk)
        combined, assessed = [], []
        batches = self.model.batches(chunk.split, None, self._used, first_row, chunk.columns)
        for rows, outputs in batches:
            combined.append(self.predictor.combine(outputs))
            if calibration is not None:
                own = None if distances is None else distances[rows]
                asked = request.coverage, request.uncertainty, request.abstain
                of_rows = None if quantiles is None else quantiles[rows]
                assessed.append(calibration.assess(outputs, own, *asked, of_rows))
        columns = self._prediction_columns(combined) | self._uncertainty_columns(assessed)
        if self._reasons is not None:
            columns |= self._reasons(chunk.split)
        for name in kept:
            if name in columns:
                raise InputError(f"Cannot keep {name!r}: the output has a column of that name.")
        return kept | columns

    def _group_quantiles(self, chunk: Prepared) -> np.ndarray | None:
        """For --per: [N, C] those of the classes, or [N, D] those of each row's segment."""
        groups = self._groups
        if groups is None:
            return None
        if groups.column is None:
            return np.broadcast_to(groups.for_rows(None), (len(chunk.split), len(self.model.names)))
        inputs = self.model.input_columns
        assert inputs is not None
        position = [column.name for column in inputs.columns].index(groups.column)
        quantiles = groups.for_rows(inputs.values(chunk.split)[:, position])
        unbounded = np.flatnonzero(np.isinf(quantiles[:, 0]))
        if len(unbounded) and groups.warning:
            chunk.warned_rows[groups.warning] = unbounded
            if groups.warning not in chunk.warnings:
                chunk.warnings.append(groups.warning)
        return quantiles

    def _prediction_columns(self, parts: list[Combined]) -> Columns:
        def joined(field: str) -> np.ndarray:
            return np.concatenate([getattr(part, field) for part in parts])

        task = self.model.trained.task
        prediction = joined("prediction")
        values = [self.model.labels.take(prediction)] if task.has_classes else list(prediction.T)
        if task.has_probabilities:
            values += [*joined("probabilities").T, joined("disagreement")]
        else:
            values += list(joined("disagreement").T)
        names = prediction_columns(self.model.task, self.model.names)
        return dict(zip(names, values, strict=True))

    def _uncertainty_columns(self, parts: list[dict[str, np.ndarray]]) -> Columns:
        names, columns = self.model.names, Columns()
        for name in parts[0] if parts else ():
            values = np.concatenate([part[name] for part in parts])
            if name == "set":
                columns[name] = _label_sets(values, names)
            elif values.ndim == 1:
                columns[name] = values
            else:
                columns |= zip(for_each_target(name, names), values.T, strict=True)
        return columns


@dataclass(frozen=True)
class ChunkResult:
    """A chunk's columns as its output takes them; None if that has them already."""

    rows: range
    packed: Any
    abstained: int
    said: Diagnostics

    @classmethod
    def of(cls, rows: range, columns: Columns, pack: Pack, said: Diagnostics) -> Self:
        flags = np.asarray(columns.get("abstained", ()))
        abstained = int(flags.sum()) if flags.dtype == bool else 0
        return cls(rows, pack(rows, columns), abstained, said)


@dataclass(frozen=True)
class ChunkTask:
    """What is done with each chunk of one input, for one output. It travels to the workers."""

    examples: Examples | None
    pack: Pack
    stored: frozenset[range]

    def run(self, predictor: ChunkPredictor, chunk: Chunk, said: Diagnostics) -> ChunkResult:
        rows = rows_of(chunk)
        if rows in self.stored:
            return ChunkResult(rows, None, 0, said)
        prepared = prepare_chunk(predictor.model.trained.preprocessor, self.examples, chunk, said)
        return ChunkResult.of(rows, predictor(prepared, rows.start), self.pack, said)


def _label_sets(chosen: np.ndarray, labels: list[Any]) -> pa.Array:
    """For each row of [N, C] booleans, the list of its labels."""
    offsets = np.append(0, chosen.sum(axis=1).cumsum()).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, pa.array(labels).take(np.nonzero(chosen)[1]))
