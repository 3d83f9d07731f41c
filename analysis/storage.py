"""The stored-prediction format: Parquet, one row per example.

`predictions/{train,validation,test}.parquet` hold every member's output; an empty split has no
file. A run's `baselines.parquet` has the same format, with a member for each baseline. With
`ensemble.folds`, validation holds out-of-fold predictions: in each row, every fold's columns repeat
those of the members that held it out. Readers ignore columns that they do not know.

Columns:
    row: The example's position in your data.
    label: The class index, from 0; or the target, as a list if there are several; for
        `multilabel`, a list of 0 or 1 for each label.
    member_0, member_1, ...: A list of one number per class; for `votes`, one class index; for
        `values`, the prediction, as a list if there are several targets; for `gaussian`, a list of
        the means and then the standard deviations; for `multilabel`, one logit per label.
    input_id: Optional. -1 if a training or validation example has the same inputs; else a number
        shared by equal inputs. Repeats in predictions from elsewhere are found only by this.
    input_distance: Optional. 0, or how far the input lies outside the training range.
    weight, own_loss: Optional. Its `data.weight`; the ensemble's loss by your `objective.loss`.

The schema's metadata key `ensemblage` holds one JSON object.

Metadata:
    format: 1.
    kind: `probs`, `log_probs`, `votes`, `values`, `gaussian` or `multilabel`. Training writes
        float32 `log_probs` or `multilabel`, or float64 `values` or `gaussian` in the target's own
        units.
    members: The members' names, in column order.
    names: The class labels in index order, or the names of the targets or labels.
    target: The name of the predicted column, or null.
    split: `train`, `validation` or `test`; only `test` is certified.
    origins: Null, or for each member its `kind`, its relative `weight` in the default predictor,
        and the `rows` of `available` that it had if they were a sample.
    weight_norms, l2: Each member's squared L2 norm and the L2 coefficient, or null.
    class_weights: One number per class, or null.
    grouped, ordered: True if rows are not independent draws; if the splits are in time order.
        Either withholds the certificates.
    not_held_out: Null, or why the test rows may have trained the members, which does the same.
    assumes: A list of what the certificates take on trust.
    new_classes: The indices of the classes that only test rows have.
    periods: For splits in time order, each one's first and last date or time, as text.
"""

import inspect
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from analysis.io.atomic import partial_path
from analysis.io.errors import InputError
from analysis.origins import Origin
from analysis.predictions import (
    SPLITS,
    Kind,
    Predictions,
    Split,
)
from analysis.provenance import Provenance
from analysis.scratch import ExampleArrays
from analysis.tasks import KINDS, task_of

FORMAT = 1
METADATA_KEY = b"ensemblage"
# A reader holds one row group at a time, so this bounds its memory.
ROW_GROUP_BYTES = 32 << 20


class PredictionWriter:
    """Streams predictions to `path`, which appears only when the `with` block succeeds.

    Args:
        kind: "probs", "log_probs", "votes", "values", "gaussian" or "multilabel".
        members: One name per member.
        names: The class labels in index order, or the names of the targets or labels.
        split: "train", "validation" or "test". Only "test" is ever certified.
        weight_norms: Squared L2 norm of each member's weights.
        l2: The L2 coefficient of training.
        grouped: True if the examples are not independent draws.
        ordered: True if the splits are in time order.
        not_held_out: A sentence on why the test rows may have trained the members, if they may.
        input_ids: [N] for all the rows to come: equal for equal inputs, and -1 for the inputs
            of a training or validation example.
        input_distances: [N] likewise: 0 for an input like those of training, and more for one
            that lies farther outside.
        target: The name of the column that holds the classes.
        sample_weights: [N] likewise: what each example counts for in the weighted figures.
        class_weights: [C] the same by class.
        own_losses: [N] likewise: the ensemble's loss by the function that it was trained on.
        origins: Each member's kind and fitted weight, unless all are equal networks.
        provenance: In place of `grouped`, `ordered`, `not_held_out` and `input_ids`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        kind: Kind,
        members: Sequence[str],
        names: Sequence[Any],
        split: Split,
        weight_norms: Sequence[float] | None = None,
        l2: float | None = None,
        grouped: bool = False,
        ordered: bool = False,
        not_held_out: str | None = None,
        input_ids: np.ndarray | None = None,
        input_distances: np.ndarray | None = None,
        target: str | None = None,
        sample_weights: np.ndarray | None = None,
        class_weights: np.ndarray | None = None,
        own_losses: np.ndarray | None = None,
        provenance: Provenance | None = None,
        origins: Sequence[Origin] | None = None,
    ) -> None:
        if provenance is None:
            provenance = Provenance(grouped, ordered, not_held_out, input_ids=input_ids)
        self._path = Path(path)
        self._header: dict[str, Any] = {
            "format": FORMAT,
            "kind": kind,
            "members": [str(member) for member in members],
            "names": [name.item() if isinstance(name, np.generic) else name for name in names],
            "split": split,
            "weight_norms": None if weight_norms is None else [float(x) for x in weight_norms],
            "l2": None if l2 is None else float(l2),
            **provenance.to_header(),
            "target": target,
            "class_weights": None if class_weights is None else list(map(float, class_weights)),
            "origins": None if origins is None else [each.to_dict() for each in origins],
        }
        _check_header(self._header, self._path)
        self._pending: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        self._pending_bytes = 0
        given = {
            "input_id": (provenance.input_ids, np.int64),
            "input_distance": (input_distances, float),
            "weight": (sample_weights, float),
            "own_loss": (own_losses, float),
        }
        self._unwritten = {
            n: np.array(v, dtype) for n, (v, dtype) in given.items() if v is not None
        }
        self._dtype: type | None = None
        self._file: pq.ParquetWriter | None = None

    def __enter__(self) -> Self:
        self._partial = partial_path(self._path)
        return self

    def write(self, rows: np.ndarray, labels: np.ndarray, outputs: np.ndarray) -> None:
        """Appends n examples.

        Args:
            rows: [n] positions in the user's data.
            labels: [n] class indices, [n, D] targets, or [n, L] labels of 0 or 1.
            outputs: [M, n, C] or [M, n, D]; [M, n] for votes or a single target; [M, n, 2D] means
                and then standard deviations for Gaussian members; [M, n, L] logits for labels.
        """
        rows, labels, outputs = np.asarray(rows), np.asarray(labels), np.asarray(outputs)
        task, names = task_of(self._header["kind"]), self._header["names"]
        size = len(self._header["members"])
        width, label_width = task.width(names), task.label_width(names)
        count = len(rows)
        if outputs.ndim == 2:
            outputs = outputs[:, :, None]
        if labels.ndim == 1:
            labels = labels[:, None]
        if outputs.shape != (size, count, width) or labels.shape != (count, label_width):
            raise InputError(
                f"For {count} rows, expected outputs {(size, count, width)} and labels "
                f"{(count, label_width)}, but got {outputs.shape} and {labels.shape}."
            )
        if self._dtype is None:
            floats = np.float32 if outputs.dtype in (np.float16, np.float32) else np.float64
            self._dtype = task.output_dtype or floats
        labels = task.stored_labels(labels, names)
        step = max(1, ROW_GROUP_BYTES // (size * width * np.dtype(self._dtype).itemsize))
        for start in range(0, count, step):
            part = slice(start, start + step)
            # Copied, because the caller may reuse its buffers before the next flush.
            block: np.ndarray = np.array(outputs[:, part], dtype=self._dtype, order="C")
            if self._pending_bytes + block.nbytes > ROW_GROUP_BYTES:
                self._flush()
            self._pending.append((rows[part].astype(np.int64), labels[part], block))
            self._pending_bytes += block.nbytes

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            try:
                if error_type is None:
                    self._flush()
                    for name, values in self._unwritten.items():
                        if len(values):
                            raise InputError(f"{self._path}: there are more {name}s than rows.")
            finally:
                if self._file is not None:
                    self._file.close()
            if error_type is None and self._file is not None:
                self._partial.replace(self._path)
        finally:
            self._partial.unlink(missing_ok=True)

    def _flush(self) -> None:
        if not self._pending:
            return
        rows, labels, outputs = zip(*self._pending, strict=True)
        block = outputs[0] if len(outputs) == 1 else np.concatenate(outputs, axis=1)
        columns = [pa.array(np.concatenate(rows)), _column(np.concatenate(labels))]
        columns += [_column(member) for member in block]
        names = ["row", "label", *_member_columns(len(block))]
        for name, values in self._unwritten.items():
            own, self._unwritten[name] = np.split(values, [block.shape[1]])
            if len(own) < block.shape[1]:
                raise InputError(f"{self._path}: there are more rows than {name}s.")
            columns.append(pa.array(own))
            names.append(name)
        if self._file is None:
            fields = [pa.field(n, c.type, False) for n, c in zip(names, columns, strict=True)]
            header = json.dumps(self._header, default=str)
            # Network outputs neither repeat nor compress, so trying only costs time.
            self._file = pq.ParquetWriter(
                self._partial,
                pa.schema(fields, metadata={METADATA_KEY: header}),
                compression="none",
                use_dictionary=False,
                write_statistics=False,
                write_page_checksum=True,
            )
        self._file.write_table(pa.Table.from_arrays(columns, schema=self._file.schema))
        self._pending, self._pending_bytes = [], 0


def write_predictions(path: Path, predictions: Predictions) -> None:
    keys = list(inspect.signature(PredictionWriter).parameters)[1:]
    with PredictionWriter(path, **{key: getattr(predictions, key) for key in keys}) as writer:
        for part, chunk in predictions.chunks():
            writer.write(predictions.rows[part], predictions.labels[part], chunk)


def read_predictions(path: str | os.PathLike[str]) -> Predictions:
    """Opens a stored-prediction file; outputs are read when asked for."""
    path = Path(path)
    with _opened(path) as file:
        header = _read_header(file, path)
        kind, names = header["kind"], header["names"]
        task = task_of(kind)
        columns = _member_columns(len(header["members"]))
        for column in ("row", "label", *columns):
            if column not in file.schema_arrow.names:
                raise InputError(f"{path} has no column {column!r}.")
        widths = {"row": 1, "label": task.label_width(names)}
        for name in ("input_id", "input_distance", "weight", "own_loss"):
            if name in file.schema_arrow.names:
                widths[name] = 1
        beside = _read_columns(file, widths)
        labels = beside.pop("label")
        optional = {name: values[:, 0] for name, values in beside.items()}
        rows = optional.pop("row")
        if not np.all(np.abs(optional.get("input_distance", 0)) < 1e100):
            raise InputError(f"{path}: an input_distance is NaN, infinite or huge.")
        class_weights = header.get("class_weights") and np.array(header["class_weights"], float)
        _check_weights(optional.get("weight"), class_weights, len(names), path)
    width = task.width(names)

    def blocks() -> Iterator[np.ndarray]:
        step = max(1, ROW_GROUP_BYTES // (4 * len(columns) * width))
        with _opened(path) as file:
            for group in range(file.num_row_groups):
                for batch in file.iter_batches(step, [group], columns, use_threads=False):
                    block = np.stack([_matrix(batch[column], width) for column in columns])
                    yield block[:, :, 0] if kind == "votes" else block

    return Predictions(
        kind=kind,
        members=header["members"],
        names=names,
        labels=labels[:, 0] if task.has_classes else labels,
        rows=rows,
        blocks=blocks,
        split=header["split"],
        weight_norms=header.get("weight_norms"),
        l2=header.get("l2"),
        provenance=Provenance.from_header(header, optional.get("input_id")),
        input_distances=optional.get("input_distance"),
        target=header.get("target"),
        sample_weights=optional.get("weight"),
        class_weights=class_weights,
        own_losses=optional.get("own_loss"),
        origins=_read_origins(header, path),
    )


def _read_columns(file: pq.ParquetFile, widths: dict[str, int]) -> ExampleArrays:
    """[N, width] for each name."""
    found, start = ExampleArrays(file.metadata.num_rows), 0
    batches = file.iter_batches(columns=list(widths), use_threads=False)
    for batch in batches if file.metadata.num_rows else [file.read(list(widths))]:
        pieces = {name: _matrix(batch[name], width) for name, width in widths.items()}
        found.fill(slice(start, start + len(batch)), pieces)
        start += len(batch)
    return found


def _read_origins(header: dict[str, Any], path: Path) -> list[Origin] | None:
    if header.get("origins") is None:
        return None
    try:
        return [Origin(**each) for each in header["origins"]]
    except (TypeError, ValueError) as error:
        raise InputError(f"{path}: its origins are damaged: {error}.") from None


def _check_weights(
    by_example: np.ndarray | None, by_class: np.ndarray | None, classes: int, path: Path
) -> None:
    if by_class is not None and np.shape(by_class) != (classes,):
        raise InputError(f"{path}: class_weights must hold one number per class.")
    for weights in (by_example, by_class):
        if weights is not None and not (weights.min() >= 0 and 0 < weights.sum() < np.inf):
            raise InputError(f"{path}: weights must be finite, not negative and not all 0.")


def _member_columns(size: int) -> list[str]:
    return [f"member_{index}" for index in range(size)]


def _column(matrix: np.ndarray) -> pa.Array:
    """[n, width] as plain numbers if width is 1, else as a list per row."""
    flat = pa.array(matrix.reshape(-1))
    if matrix.shape[1] == 1:
        return flat
    list_type = pa.list_(pa.field("element", flat.type, nullable=False), matrix.shape[1])
    return pa.FixedSizeListArray.from_arrays(flat, type=list_type)


def _matrix(column: pa.Array | pa.ChunkedArray, width: int) -> np.ndarray:
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    flat = column.flatten() if pa.types.is_nested(column.type) else column
    if not (pa.types.is_floating(flat.type) or pa.types.is_integer(flat.type)):
        raise ValueError(f"a column holds {flat.type}, not numbers")
    if len(flat) != len(column) * width:
        raise ValueError(f"a column does not hold {width} numbers in every row")
    return flat.to_numpy(zero_copy_only=False).reshape(len(column), width)


@contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    try:
        with pq.ParquetFile(path, pre_buffer=False, page_checksum_verification=True) as file:
            yield file
    except InputError:
        raise
    except (pa.ArrowException, OSError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{path} is truncated, damaged or not Parquet: {cause}") from error


def _read_header(file: pq.ParquetFile, path: Path) -> dict[str, Any]:
    text = (file.schema_arrow.metadata or {}).get(METADATA_KEY)
    header = None if text is None else json.loads(text)
    if not isinstance(header, dict) or not isinstance(header.get("format"), int):
        raise InputError(
            f"{path} is Parquet, but not a file of stored predictions: it has no 'ensemblage' "
            "metadata. Write it with analysis.storage.PredictionWriter, or use .npz."
        )
    if header["format"] > FORMAT:
        raise InputError(
            f"{path} has prediction format {header['format']}, and this version reads up to "
            f"{FORMAT}. Upgrade ensemblage."
        )
    _check_header(header, path)
    return header


def _check_header(header: dict[str, Any], path: Path) -> None:
    for key, allowed in (("kind", KINDS), ("split", SPLITS)):
        if header.get(key) not in allowed:
            raise InputError(
                f"{path}: {key} is {header.get(key)!r}, but must be one of {', '.join(allowed)}."
            )
    for key in ("members", "names"):
        if not isinstance(header.get(key), list) or not header[key]:
            raise InputError(f"{path}: {key} must be a list with at least one entry.")
    if header.get("class_weights") and not task_of(header["kind"]).has_classes:
        raise InputError(f"{path}: class_weights need classes, which {header['kind']} has not.")
    for key, entries in (("assumes", str), ("new_classes", int)):
        listed = header.get(key) or []
        if not isinstance(listed, list) or any(type(each) is not entries for each in listed):
            raise InputError(f"{path}: {key} must be a list of {entries.__name__}.")
    for key, entry in (("weight_norms", "number"), ("origins", "entry")):
        each = header.get(key)
        if each is not None and (not isinstance(each, list) or len(each) != len(header["members"])):
            raise InputError(f"{path}: {key} must hold one {entry} per member.")
