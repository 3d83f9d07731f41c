"""Reads each split's rows of a source, chunk by chunk. Imports no torch: Ray's readers load it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from analysis.io.errors import InputError
from analysis.io.source import Columns, Source
from analysis.io.table import Table

_READER_ROWS = 2**20


class Mapper(Protocol):
    """Applies a function to all that some readers yield, in this process or on a cluster."""

    def __call__(
        self,
        function: Callable[[Any], Any],
        readers: Sequence[Callable[[], Iterable[Any]]],
        are_local: bool,
        is_network: bool = False,
    ) -> Iterator[Any]:
        """The results in any order.

        Args:
            are_local: The readers open files of this machine.
            is_network: The function is slow beside its results' size, and can use a GPU.
        """


def map_here(
    function: Callable[[Any], Any],
    readers: Sequence[Callable[[], Iterable[Any]]],
    are_local: bool,
    is_network: bool = False,
) -> Iterator[Any]:
    for reader in readers:
        yield from map(function, reader())


class Piece(NamedTuple):
    """Rows of one split that follow each other in the source."""

    split: str
    first: int
    """How many rows of that split come before them."""
    table: Table


@dataclass(frozen=True)
class PieceReader:
    part: Source
    columns: Columns
    size: int
    firsts: dict[str, int]
    """For each split, its rows in earlier parts."""
    splits: np.ndarray
    """[rows of the part] each row's place in `firsts`, or -1."""

    def __call__(self) -> Iterator[Piece]:
        done, firsts = 0, dict(self.firsts)
        for chunk in self.part.chunks(self.columns, self.size):
            own = self.splits[done : done + len(chunk)]
            done += len(chunk)
            for place, name in enumerate(firsts):
                rows = np.flatnonzero(own == place)
                if len(rows):
                    yield Piece(name, firsts[name], chunk.take(rows))
                    firsts[name] += len(rows)
        if done != len(self.splits):
            raise InputError(f"{self.part.name} changed while it was read. Start again.")


def piece_readers(
    source: Source, count: int, chosen: Mapping[str, np.ndarray], columns: Columns, size: int
) -> list[PieceReader]:
    """Readers that can work side by side, of the `chosen` rows among the source's `count`."""
    splits = np.full(count, -1, np.int8)
    for place, rows in enumerate(chosen.values()):
        splits[rows] = place
    readers: list[PieceReader] = []
    start = 0
    for part in source.parts(_READER_ROWS):
        stop = start + (part.rows or count)
        firsts = {name: int(np.searchsorted(rows, start)) for name, rows in chosen.items()}
        readers.append(PieceReader(part, columns, size, firsts, splits[start:stop]))
        start = stop
    return readers
