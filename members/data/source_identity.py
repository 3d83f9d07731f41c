"""What tells whether a store in the cache was made from the same data, in the same way."""

import functools
import hashlib
import inspect
import os
from pathlib import Path
from typing import Any

import pyarrow as pa

from analysis.io.file import File
from analysis.io.source import Source

_END_BYTES = 1 << 16


class TemporaryCopy:
    """Marks a Source whose files say nothing of where its rows came from."""


def source_identity(source: Source) -> Any:
    """JSON. Files are not read whole, and other rows are."""
    if source.files and not isinstance(source, TemporaryCopy):
        return [source.names, [_file_identity(file) for file in source.files]]
    digest, described = hashlib.sha256(), None
    for chunk in source.chunks():
        # Serialised, since the buffers of a slice also hold its neighbours.
        batch = pa.record_batch(dict(chunk.columns))
        digest.update(batch.serialize())
        described = [str(batch.schema), sorted(chunk.categorical), chunk.classes]
    return [digest.hexdigest(), described]


@functools.cache
def code_identity() -> str:
    """Changes with the code that reads and encodes, so that no store outlives a correction."""
    digest = hashlib.sha256()
    for package in (Path(__file__).parent, Path(inspect.getfile(Source)).parent):
        for file in sorted(package.rglob("*.py")):
            digest.update(file.read_bytes())
    return digest.hexdigest()


def _file_identity(file: File) -> list[Any]:
    size, modified = file.stat()
    # An object store's times are whole seconds. Parquet's end describes all of its content.
    with file.open() as content:
        ends = content.read(_END_BYTES)
        content.seek(max(0, size - _END_BYTES))
        ends += content.read(_END_BYTES)
    found = [size, modified, hashlib.sha256(ends).hexdigest()]
    if file.filesystem is not None:
        return [file.path.as_posix(), *found]
    # Unlike the time of modification, no copy or archive can set this one back.
    return [os.path.abspath(file.path), os.stat(file.path).st_ctime_ns, *found]
