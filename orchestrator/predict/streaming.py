"""Takes an input through a ChunkPredictor to an output, here or on Ray Data's workers."""

import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from analysis.io.diagnostics import Diagnostics
from analysis.io.errors import InputError
from analysis.io.memory import require_memory
from analysis.io.progress import progress
from analysis.io.uris import is_uri
from members.data.chunked import ChunkedInput
from orchestrator.errors import RunError
from orchestrator.machine import in_temporary_copy, persistent_path
from orchestrator.predict.chunks import ChunkPredictor, ChunkResult, ChunkTask
from orchestrator.predict.identity import job_identity
from orchestrator.storage.prediction_output import FrameOutput, Output, open_output
from orchestrator.storage.prediction_table import check_destination

# Chunks, and then the table that joins them.
_BYTES_PER_CELL = 2 * 8


@dataclass(frozen=True)
class Execution:
    """Where the predictions are made, and where they go. The fields are `predict`'s arguments.

    Attributes:
        device: That of the workers.
    """

    out: str | os.PathLike[str] | None = None
    resume: bool = False
    workers: int | None = None
    address: str | None = None
    device: str = "cpu"

    def check(self, inputs: Any) -> None:
        if self.workers is not None and (type(self.workers) is not int or self.workers < 0):
            raise InputError(f"--workers {self.workers!r} must be a whole number from 0.")
        if self.address is not None and not self.workers:
            raise InputError("--address needs --workers: how many to start on that cluster.")
        place = os.fspath(inputs) if isinstance(inputs, str | os.PathLike) else None
        if self.resume and (place is None or self.out is None):
            raise InputError("resume=True needs the input as a path or URI, and out= a folder.")
        if self.place is not None:
            check_destination(self.place, place, self.resume)

    @property
    def place(self) -> str | None:
        """`out` as it is written to. In a Ray job, a relative path lies under ~/ensemblage."""
        if self.out is None:
            return None
        out = os.fspath(self.out)
        if is_uri(out) or not in_temporary_copy(Path.cwd()):
            return os.path.expanduser(out)
        return str(persistent_path(out)) + ("/" if out.endswith("/") else "")


@dataclass(frozen=True)
class Written:
    """What `predict` returns with `out`.

    Attributes:
        resumed: How many of the `rows` an earlier attempt had written.
        abstained: On how many of the others it abstained.
    """

    out: str
    rows: int
    resumed: int
    abstained: int


def predict_all(
    predictor: ChunkPredictor, inputs: Any, execution: Execution
) -> pd.DataFrame | Written:
    model, said, out = predictor.model, Diagnostics(), execution.place
    if execution.workers and isinstance(inputs, str | os.PathLike) and os.path.exists(inputs):
        inputs = os.path.abspath(inputs)  # Ray's processes start in another folder.
    chunked = ChunkedInput.open(
        model.trained.preprocessor, inputs, predictor.request.keep, model.chunk_rows, said
    )
    frame = FrameOutput()
    identity = partial(job_identity, predictor, inputs, chunked)
    with (
        nullcontext(frame) if out is None else open_output(out, identity, execution.resume)
    ) as output:
        if out is None and chunked.rows is not None:
            _require_room(chunked.rows, predictor)
        task = ChunkTask(chunked.examples, output.pack, output.stored)
        if execution.workers:
            from orchestrator.predict.workers import on_workers

            results = on_workers(
                predictor, task, chunked, execution.workers, execution.device, execution.address
            )
        else:
            results = (task.run(predictor, chunk, said) for chunk in chunked)
        with closing(results):
            checked = results if out else _while_they_fit(results, predictor)
            written = write_results(checked, output, out or "", chunked.rows, said)
    return frame.frame() if out is None else written


def write_results(
    results: Iterable[ChunkResult], output: Output, out: str, total: int | None, said: Diagnostics
) -> Written:
    """Also shows the progress, and each warning once."""
    rows = resumed = abstained = warned = 0
    with progress("Predicting", total) as advance:
        for result in results:
            if result.rows.start != rows:
                raise RunError(f"Row {result.rows.start + 1:,} came where {rows + 1:,} was due.")
            output.write(result.rows, result.packed)
            rows += len(result.rows)
            abstained += result.abstained
            if result.rows in output.stored:
                resumed += len(result.rows)
            said.merge(result.said)
            for warning in said.warnings[warned:]:
                warnings.warn(warning, stacklevel=4)
            warned = len(said.warnings)
            advance(len(result.rows))
    if rows == 0:
        raise InputError("The input has no rows.")
    return Written(out, rows, resumed, abstained)


def _while_they_fit(
    results: Iterable[ChunkResult], predictor: ChunkPredictor
) -> Iterator[ChunkResult]:
    """For a text file, whose length is not known in advance."""
    for result in results:
        if result.rows.start:
            _require_room(result.rows.stop // 2, predictor)
        yield result


def _require_room(rows: int, predictor: ChunkPredictor) -> None:
    if rows > predictor.model.chunk_rows:
        columns = len(predictor.model.names) + len(predictor.request.keep) + 2
        remedy = "Pass out= to write them to a file as they are made"
        require_memory(rows * columns * _BYTES_PER_CELL, "Holding the predictions", remedy)
