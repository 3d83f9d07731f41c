"""A table of a few rows that keeps its cells as Python objects.

Making an Arrow array costs some 50 microseconds, which for one row of many columns is most of a
prediction. So a column becomes one only when it is asked for.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import pyarrow as pa

from analysis.io.arrow_types import as_arrow, simplified
from analysis.io.table import Table, column_names

FEW_ROWS = 64


def from_cells(
    source: str,
    given: Iterable[object],
    cells: Sequence[Sequence[Any]],
    typed: Callable[[int], Any] | None = None,
) -> Table:
    """From names and each column's cells. `typed` gives a column with its own type, by place."""
    places, named = _places(tuple(map(str, given)), source)
    return Table(source, _LazyColumns(places, typed or cells.__getitem__), named, cells=cells)


@lru_cache(maxsize=16)
def _places(given: tuple[str, ...], source: str) -> tuple[dict[str, int], bool]:
    places = {name: place for place, name in enumerate(column_names(given, source))}
    return places, any(name != str(place) for name, place in places.items())


class _LazyColumns(Mapping[str, pa.Array]):
    def __init__(self, places: dict[str, int], column_at: Callable[[int], Any]) -> None:
        self._places, self._column_at = places, column_at
        self._made: dict[str, pa.Array] = {}

    def __getitem__(self, name: str) -> pa.Array:
        if name not in self._made:
            self._made[name] = simplified(as_arrow(self._column_at(self._places[name])))
        return self._made[name]

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)
