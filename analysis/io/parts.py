"""Cuts a source into readers that other processes can call. They load no torch for it."""

from collections.abc import Callable, Iterator
from functools import partial

from analysis.io.diagnostics import Diagnostics
from analysis.io.source import Columns, Source
from analysis.io.table import Table

_CHUNKS_PER_PART = 16


def part_readers(
    source: Source, columns: Columns, size: int, said: Diagnostics
) -> list[Callable[[], Iterator[tuple[Table, Diagnostics]]]]:
    """Each yields its chunks, and with them its own copy of `said`, which the source reports to."""
    parts = source.parts(_CHUNKS_PER_PART * size)
    return [partial(_read, part, columns, size, part is parts[-1], said) for part in parts]


def _read(
    part: Source, columns: Columns, size: int, is_last: bool, said: Diagnostics
) -> Iterator[tuple[Table, Diagnostics]]:
    for chunk in part.chunks(columns, size):
        chunk.is_last = chunk.is_last and is_last
        yield chunk, said
