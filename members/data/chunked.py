"""Any input to a trained model, as chunks that are encoded one at a time."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from analysis.io.diagnostics import Diagnostics
from analysis.io.file import File
from analysis.io.parts import part_readers
from analysis.io.source import Source
from analysis.io.table import Table
from members.data.preprocessing import Examples, Prepared, Preprocessor
from members.data.settings import MEMORY, DataSettings

Chunk = Table | range
"""Rows that were read from files, or the places of some among the examples at hand."""
Reader = Callable[[], Iterable[tuple[Chunk, Diagnostics]]]


@dataclass(frozen=True)
class ChunkedInput:
    """A table in files is read as it is needed. Anything else is at hand, or reads lazily itself.

    Attributes:
        readers: Yield the chunks in order, each with what reading has had to say. They pickle.
        rows: How many there are, if that is known before they are read.
        files: Those of a table.
    """

    readers: Sequence[Reader]
    rows: int | None
    examples: Examples | None = None
    files: Sequence[File] = ()

    @classmethod
    def open(
        cls, preprocessor: Preprocessor, raw: Any, keep: Sequence[str], size: int, said: Diagnostics
    ) -> Self:
        """`raw` is what `prepare` takes. Only the columns in use, and those to `keep`, are read."""
        if isinstance(raw, str | os.PathLike):
            raw = preprocessor.open(os.fspath(raw), DataSettings(source=MEMORY), said, stream=True)
        if isinstance(raw, Source):
            readers = part_readers(raw, preprocessor.needed(raw, keep), size, said)
            return cls(readers, raw.rows, files=raw.files)
        examples = preprocessor.examples(raw, said)
        count = len(examples.rows)
        return cls([partial(_ranges, count, size, said)], count, examples)

    def __iter__(self) -> Iterator[Chunk]:
        for reader in self.readers:
            for chunk, _ in reader():
                yield chunk


def rows_of(chunk: Chunk) -> range:
    """Its places in the whole input."""
    if isinstance(chunk, range):
        return chunk
    return range(chunk.first_row, chunk.first_row + len(chunk))


def prepare_chunk(
    preprocessor: Preprocessor, examples: Examples | None, chunk: Chunk, said: Diagnostics
) -> Prepared:
    if isinstance(chunk, range):
        assert examples is not None
        return preprocessor.prepare(examples.part(chunk), diagnostics=said)
    return preprocessor.prepare(chunk, diagnostics=said)


def _ranges(count: int, size: int, said: Diagnostics) -> Iterator[tuple[range, Diagnostics]]:
    for start in range(0, count, size):
        yield range(start, min(start + size, count)), said
