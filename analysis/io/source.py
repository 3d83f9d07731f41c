"""Rows of a table that are read chunk by chunk, from a file, a folder or memory."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa

from analysis.io.file import File
from analysis.io.memory import require_memory
from analysis.io.progress import progress
from analysis.io.table import Table, concatenated

CHUNK_ROWS = 65_536
Columns = Sequence[str] | None
"""Some of a source's `names`, or None for all."""


class Source(ABC):
    """Opening one reads only its start. It can then be read any number of times."""

    name: str
    """What messages call it."""
    names: list[str]
    rows: int | None = None
    """None where only reading all of it would tell."""
    nbytes: int
    """Roughly what it would take in memory."""
    files: Sequence[File] = ()
    folder: Path | None = None
    """As in Table."""

    @abstractmethod
    def _tables(self, columns: Columns, size: int) -> Iterator[Table]:
        """All rows in order, in tables of any length but preferably of `size`."""

    def header(self) -> Table:
        """Its columns without any row, to look names up in."""
        is_numbered = self.names == [str(place) for place in range(len(self.names))]
        return Table(self.name, dict.fromkeys(self.names, pa.nulls(0)), named=not is_numbered)

    def chunks(self, columns: Columns = None, size: int = CHUNK_ROWS) -> Iterator[Table]:
        """At most `size` rows at a time, which know their place in the source."""
        held: Table | None = None
        for table in self._tables(columns, size):
            table.folder = table.folder or self.folder
            for start in range(0, len(table), size):
                if held is not None:
                    held.is_last = False
                    yield held
                held = table.slice(start, size)
        if held is not None:
            yield held

    def batches(self, columns: Columns = None, size: int = CHUNK_ROWS) -> Iterator[pa.RecordBatch]:
        for chunk in self.chunks(columns, size):
            yield pa.record_batch(dict(chunk.columns))

    def read(self, columns: Columns = None) -> Table:
        """All rows at once, if they fit in memory."""
        tables, held = [], 0
        with progress(f"Reading {self.name}", self.rows) as advance:
            for table in self._tables(columns, 16 * CHUNK_ROWS):
                tables.append(table)
                held += sum(column.nbytes for column in table.columns.values())
                require_memory(2 * held, f"Reading {self.name}")
                advance(len(table))
        whole = concatenated(tables)
        whole.folder = whole.folder or self.folder
        return whole

    def parts(self, rows: int = 1) -> Sequence[Source]:
        """Sources that hold its rows in order, and that other processes can read side by side.

        All but the last have at least so many `rows`.
        """
        return [self]


class TableSource(Source):
    """A table that is in memory already."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.name, self.names, self.rows = table.source, list(table.columns), len(table)
        self.nbytes = sum(column.nbytes for column in table.columns.values())

    def _tables(self, columns: Columns, size: int) -> Iterator[Table]:
        yield self.table if columns is None else self.table.select(columns)
