"""Where `predict` puts its chunks: a DataFrame, one file, or a folder of Parquet parts."""

import io
import json
import re
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, BinaryIO

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from analysis.io.atomic import replacing
from analysis.io.errors import InputError
from analysis.io.redaction import redact
from analysis.io.remote_folder import RemoteFolder
from analysis.io.text import listed, quoted
from analysis.io.uris import is_uri
from orchestrator.storage.csv_text import csv_header, csv_rows
from orchestrator.storage.prediction_table import SEPARATORS, file_suffix

Columns = dict[str, Any]
"""By name, in the output's order. Each is an array or a list with one value for each row."""
Pack = Callable[[range, Columns], Any]

# Readers of Parquet folders skip names that start with an underscore.
JOB_FILE, SUCCESS_FILE = "_predict.json", "_SUCCESS"
_PART = re.compile(r"part-(\d{12})-(\d{12})\.parquet")
_UNFINISHED = re.compile(r"\.(part-.*|_predict\.json|_SUCCESS)\.part")
# pandas warns of a DataFrame that has a hundred columns in arrays of their own.
_MOST_LOOSE_COLUMNS = 32


class Output(ABC):
    """Takes the chunks in order, each with the rows of the input that it stands for.

    Attributes:
        pack: Turns a chunk into what `write` takes. It pickles, and may run on a worker.
        stored: The chunks that an earlier attempt has left, which need no predicting.
    """

    pack: Pack
    stored: frozenset[range] = frozenset()

    @abstractmethod
    def write(self, rows: range, packed: Any) -> None:
        """`packed` is None for a chunk that is stored already."""


class FrameOutput(Output):
    def __init__(self) -> None:
        self.pack = _as_frame
        self._frames: list[pd.DataFrame] = []

    def write(self, rows: range, packed: pd.DataFrame) -> None:
        self._frames.append(packed)

    def frame(self) -> pd.DataFrame:
        frames = self._frames
        return frames[0] if len(frames) == 1 else pd.concat(frames, ignore_index=True)


def open_output(
    out: str, job: Callable[[], dict[str, Any]], resume: bool
) -> AbstractContextManager[Output]:
    """A file appears whole or not at all. A folder keeps the parts that were finished.

    Args:
        job: Describes what the parts depend on, so that a resume cannot mix two jobs.
    """
    suffix = file_suffix(out)
    return _writing_parts(out, job(), resume) if suffix is None else _writing_file(out, suffix)


def to_arrow(columns: Columns) -> pa.Table:
    arrays = {}
    for name, values in columns.items():
        array = values if isinstance(values, pa.Array) else pa.array(values)
        # Other chunks may have text there.
        arrays[name] = array.cast(pa.string()) if array.type == pa.null() else array
    return pa.table(arrays)


def to_frame(columns: Columns) -> pd.DataFrame:
    """For one row, naming and joining the columns would take longer than all else here."""
    by_place = dict(enumerate(map(_for_pandas, columns.values())))
    frame = pd.DataFrame(by_place, copy=len(columns) > _MOST_LOOSE_COLUMNS)
    frame.columns = _header(tuple(columns)).copy()
    return frame


def _for_pandas(values: Any) -> Any:
    if not isinstance(values, pa.Array):
        return values
    if pa.types.is_list(values.type):
        return values.to_pylist()
    # Without the copy it would be read-only, and may share the input's memory.
    return values.to_pandas(integer_object_nulls=True).copy()


@lru_cache(maxsize=16)
def _header(names: tuple[str, ...]) -> pd.Index:
    return pd.Index(names)


def _as_frame(rows: range, columns: Columns) -> pd.DataFrame:
    return to_frame(columns)


@contextmanager
def _writing_file(out: str, suffix: str) -> Iterator[Output]:
    with ExitStack() as stack:
        with _explained(out):
            file = stack.enter_context(_uploading(out) if is_uri(out) else _replacing(Path(out)))
        separator = SEPARATORS[suffix]
        if separator is None:
            output = _ParquetFile(out, file)
            stack.callback(output.close)
            yield output
        else:
            yield _TextFile(out, file, separator)
        with _explained(out):
            stack.close()


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    with replacing(path) as partial_file, partial_file.open("wb") as file:
        yield file


@contextmanager
def _uploading(uri: str) -> Iterator[BinaryIO]:
    folder = RemoteFolder(uri)
    folder.files()  # Fails now if the store cannot be reached.
    with tempfile.TemporaryFile() as file:
        yield file
        file.seek(0)
        folder.upload("", file)


class _TextFile(Output):
    def __init__(self, out: str, file: BinaryIO, separator: str) -> None:
        self._out, self._file = out, file
        self.pack = partial(_as_text, separator)

    def write(self, rows: range, packed: bytes) -> None:
        with _explained(self._out):
            self._file.write(packed)


def _as_text(separator: str, rows: range, columns: Columns) -> bytes:
    header = csv_header(list(columns), separator) if rows.start == 0 else b""
    return header + csv_rows([each.combine_chunks() for each in to_arrow(columns)], separator)


class _ParquetFile(Output):
    def __init__(self, out: str, file: BinaryIO) -> None:
        self._out, self._file = out, file
        self._writer: pq.ParquetWriter | None = None
        self.pack = _as_table

    def write(self, rows: range, packed: pa.Table) -> None:
        with _explained(self._out):
            if self._writer is None:
                self._writer = _parquet_writer(self._file, packed.schema)
            self._writer.write_table(_with_schema(packed, self._writer.schema))

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()


def _as_table(rows: range, columns: Columns) -> pa.Table:
    return to_arrow(columns)


def _with_schema(table: pa.Table, schema: pa.Schema) -> pa.Table:
    for field, first in zip(table.schema, schema, strict=True):
        if field.type != first.type and table[field.name].null_count < len(table):
            raise InputError(
                f"Cannot keep {quoted(field.name)}: it is {first.type} at first, and {field.type} "
                "further on. Give it one type, or write a .csv file."
            )
    return table if table.schema == schema else table.cast(schema)


def _parquet_writer(file: BinaryIO, schema: pa.Schema) -> pq.ParquetWriter:
    # Probabilities do not repeat. Their statistics would be held in memory until the file ends.
    others = [field.name for field in schema if not pa.types.is_floating(field.type)]
    return pq.ParquetWriter(file, schema, use_dictionary=others, write_statistics=others)


@contextmanager
def _writing_parts(out: str, job: dict[str, Any], resume: bool) -> Iterator[Output]:
    parts = _Parts(out, job, resume)
    yield parts
    parts.finish()


class _Parts(Output):
    """A part's name gives its rows, and it appears only whole. So the names tell what is done."""

    def __init__(self, out: str, job: dict[str, Any], resume: bool) -> None:
        self._shown = redact(out)
        self._folder = RemoteFolder(out if is_uri(out) else Path(out).resolve().as_uri())
        present = [name for name in self._folder.files() if not _UNFINISHED.fullmatch(name)]
        if present == [JOB_FILE]:  # An attempt that failed before its first part.
            present = []
        if JOB_FILE in present and resume:
            self._check_same(job)
        elif JOB_FILE in present:
            raise InputError(
                f"{self._shown} holds earlier predictions. Pass --resume (resume=True) to finish "
                "them, or choose another folder."
            )
        elif present:
            raise InputError(f"{self._shown} holds {listed(present, 3)}. Choose an empty folder.")
        else:
            self._folder.upload(JOB_FILE, io.BytesIO(json.dumps(job, indent=1).encode()))
        matches = filter(None, map(_PART.fullmatch, present))
        self.stored = frozenset(range(int(each[1]), int(each[2]) + 1) for each in matches)
        self._written: set[str] = set()
        # Workers reach an object store themselves, but not this machine's disk.
        is_shared = is_uri(out) and not out.startswith("file:")
        self.pack = partial(_upload_part, self._folder) if is_shared else _as_parquet

    def write(self, rows: range, packed: bytes | None) -> None:
        if packed is not None:
            self._folder.upload(_part_name(rows), io.BytesIO(packed))
        self._written.add(_part_name(rows))

    def finish(self) -> None:
        # An attempt that cut the input elsewhere has left parts that would repeat rows.
        ours = [n for n in self._folder.files() if _PART.fullmatch(n) or _UNFINISHED.fullmatch(n)]
        self._folder.delete([name for name in ours if name not in self._written])
        self._folder.upload(SUCCESS_FILE, io.BytesIO())

    def _check_same(self, job: dict[str, Any]) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            self._folder.download([JOB_FILE], Path(scratch))
            try:
                earlier = dict(json.loads(Path(scratch, JOB_FILE).read_bytes()))
            except (ValueError, TypeError):
                raise InputError(f"{JOB_FILE} in {self._shown} is damaged.") from None
        changed = [key for key in job if earlier.get(key) != job[key]]
        if changed:
            raise InputError(
                f"Cannot resume {self._shown}: it was begun with another {' and '.join(changed)}. "
                "Give the same again, or choose another folder."
            )


def _part_name(rows: range) -> str:
    return f"part-{rows.start:012d}-{rows.stop - 1:012d}.parquet"


def _as_parquet(rows: range, columns: Columns) -> bytes:
    table, file = to_arrow(columns), io.BytesIO()
    with _parquet_writer(file, table.schema) as writer:
        writer.write_table(table)
    return file.getvalue()


def _upload_part(folder: RemoteFolder, rows: range, columns: Columns) -> None:
    folder.upload(_part_name(rows), io.BytesIO(_as_parquet(rows, columns)))


@contextmanager
def _explained(out: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write {redact(out)}: {error.strerror or error}.") from None
