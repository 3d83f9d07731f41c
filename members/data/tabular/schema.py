"""What training decided about a table's columns: fitted once, stored, and compiled into lookups.

    chunk --decode--> values [N, columns] --features--> [N, features]

Both steps are functions of each row alone.
"""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, model_validator

from analysis.io.diagnostics import Diagnostics
from analysis.io.errors import InputError
from analysis.io.onnx_graph import Graph, Value
from analysis.io.source import Source
from analysis.io.table import MISSING, Table, from_frame
from analysis.io.text import counted, listed, quoted
from analysis.io.values import numbers_among
from members.data.tabular.categories import CategoryColumn, EmbeddedColumn
from members.data.tabular.column import Cells, Compiled, Writer
from members.data.tabular.dates import DateColumn, TimeColumn
from members.data.tabular.numbers import NumberColumn

AnyColumn = NumberColumn | DateColumn | TimeColumn | CategoryColumn | EmbeddedColumn
_BLOCK_VALUES = 1 << 17
_MANY_ROWS = 100
"""So many rows without a value are odd even in a column that had blanks."""
_UNUSED_KEYS = {"number": ["day_first"], "date": ["unit"], "time": ["day_first", "unit"]}


class Schema(Compiled):
    columns: list[Annotated[AnyColumn, Field(discriminator="kind")]]
    layout: list[str]
    """Every column of the training table, to match inputs that have no names by position."""
    targets: list[str]
    named: bool
    reading: dict[str, Any]
    """The training file's separator, decimal mark, encoding, and declared missing values."""

    @model_validator(mode="before")
    @classmethod
    def _from_earlier_formats(cls, stored: Any) -> Any:
        """In formats 1 and 2, numbers, dates and times shared their keys."""
        if not isinstance(stored, dict) or not isinstance(stored.get("columns"), list):
            return stored
        columns = [_in_format_3(column, stored["reading"]) for column in stored["columns"]]
        return stored | {"columns": columns}

    def transform(self, chunk: Any, said: Diagnostics | None = None) -> np.ndarray:
        """[N, features] float32 for a Table, an Arrow batch or a DataFrame."""
        return self.features(self.decode(chunk, said))

    def decode(
        self, chunk: Any, said: Diagnostics | None = None, rows: np.ndarray | None = None
    ) -> np.ndarray:
        """[N, columns] float64 values of all or some rows, NaN where missing.

        A number is in its own unit, a date in days since 1970, a time in hours, and a category is
        its place in the column's `categories`, or -1. The chunks of one source share `said`.
        """
        table = self._as_in_training(chunk)
        said = Diagnostics() if said is None else said
        if rows is not None and len(rows) == len(table) and np.all(rows[1:] > rows[:-1]):
            rows = None
        places, names = self._match(table), list(table.columns)
        if table.cells is not None and rows is None:
            values, left = self._read_cells(table, places)
        else:
            count = len(table) if rows is None else len(rows)
            values, left = np.empty((count, len(places)), order="F"), range(len(places))
        for number in left:
            column, place = self.columns[number], places[number]
            if place is not None:
                values[:, number] = column.read(Cells(table, names[place], rows), said)
                continue
            values[:, number] = np.nan
            if column.absent_warning:
                said.warn(column.absent_warning)
                said.filled.add(column.name)
        self._warn_of_empty_columns(table, values, said)
        return values

    def features(self, values: np.ndarray) -> np.ndarray:
        """[N, features] float32 from [N, columns] values."""
        out = np.zeros((len(values), self.width), np.float32)
        step = max(1, _BLOCK_VALUES // len(self.columns))  # Small blocks stay in the CPU's cache.
        for start in range(0, len(values), step):
            block = slice(start, start + step)
            for numbers, write in self._writers:
                write(values[block][:, numbers], out[block])
        return out

    def export(self, graph: Graph) -> Value:
        """Adds an ONNX input for each column, and returns their [N, features] floats."""
        missing = MISSING if self.reading["missing"] is None else self.reading["missing"]
        parts = [part for column in self.columns for part in column.export(graph, missing)]
        return graph.concatenate(parts)

    @property
    def width(self) -> int:
        """How many features a row becomes."""
        return self._starts[-1]

    def slices(self) -> list[slice]:
        """Where each column's features lie."""
        return list(map(slice, self._starts[:-1], self._starts[1:]))

    def needed(self, source: Source) -> list[str] | None:
        """The columns to read of a source. None for all, as they match by position."""
        found = self._by_name(source.header()) if self.named else None
        names = [source.names[place] for place in found or () if place is not None]
        return names or None

    def refitted(self, chunks: Iterable[Any]) -> Self:
        """After a fit to a sample: with the categories, blanks and dates of all training rows."""
        tallies: list[Any] = [None] * len(self.columns)
        for table in map(self._as_in_training, chunks):
            names = list(table.columns)
            for number, place in enumerate(self._match(table) if len(table) else ()):
                if place is not None:
                    cells = Cells(table, names[place])
                    tallies[number] = self.columns[number].tally(cells, tallies[number])
        pairs = zip(self.columns, tallies, strict=True)
        columns = [column if tally is None else column.refitted(tally) for column, tally in pairs]
        return self.changed(columns=columns)

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *np.cumsum([column.width for column in self.columns]).tolist()]

    @cached_property
    def _writers(self) -> list[tuple[np.ndarray, Writer]]:
        by_kind: dict[Any, list[int]] = defaultdict(list)
        for number, column in enumerate(self.columns):
            by_kind[type(column)].append(number)
        starts = np.array(self._starts)
        return [
            (np.array(numbers), kind.writer([self.columns[n] for n in numbers], starts[numbers]))
            for kind, numbers in by_kind.items()
        ]

    @cached_property
    def _cell_readers(self) -> list[Any]:
        return [column.read_cell for column in self.columns]

    @cached_property
    def _missing_numbers(self) -> np.ndarray:
        return numbers_among(self.reading["missing"])

    @cached_property
    def _matches(self) -> dict[Any, list[int | None]]:
        return {}

    def _as_in_training(self, chunk: Any) -> Table:
        table = chunk if isinstance(chunk, Table) else from_frame(chunk, "the input")
        if table.missing is None:
            table.missing = self.reading["missing"]
        if table.separator == self.reading["separator"]:
            table.usual_decimal = self.reading["decimal"]
        return table

    def _read_cells(self, table: Table, places: list[int | None]) -> tuple[np.ndarray, Any]:
        """The values of ordinary cells, and the columns that have any other."""
        assert table.cells is not None
        cells, absent = table.cells, [None] * len(table)
        found = [
            None if place is None else read(cell)
            for read, place in zip(self._cell_readers, places, strict=True)
            for cell in (absent if place is None else cells[place])
        ]
        values = np.array(found, float).reshape(len(places), len(absent)).T
        blank = np.flatnonzero(np.isnan(values.T)).tolist()
        left = {at // len(absent) for at in blank if found[at] is None}
        if len(self._missing_numbers):
            left.update(np.flatnonzero(np.isin(values, self._missing_numbers).any(axis=0)).tolist())
        return values, sorted(left)

    def _warn_of_empty_columns(self, table: Table, values: np.ndarray, said: Diagnostics) -> None:
        if len(values) == 0:
            return
        empty = np.isnan(values).all(axis=0)
        if not table.is_last:
            said.filled.update(self.columns[number].name for number in np.flatnonzero(~empty))
            return
        many = table.first_row + len(values) >= _MANY_ROWS
        columns = (self.columns[number] for number in np.flatnonzero(empty))
        odd = [column.name for column in columns if many or not column.had_blanks]
        names = [name for name in odd if name not in said.filled]
        if names:
            which = f"Column {quoted(names[0])} is" if len(names) == 1 else f"{listed(names)} are"
            said.warn(f"{which} wholly empty, unlike in training.")

    def _match(self, table: Table) -> list[int | None]:
        """Each column's place in the table. None where it is absent and may be."""
        key = tuple(table.columns), table.lines is None, table.empty_last_columns
        places = self._matches.get(key)
        if places is None:
            places = (self._by_name(table) if table.named else None) or self._by_position(table)
            if len(self._matches) > 16:
                self._matches.clear()
            self._matches[key] = places
        return places

    def _by_name(self, table: Table) -> list[int | None] | None:
        places = {name: place for place, name in enumerate(table.columns)}
        found = [places.get(table.match(column.name) or "") for column in self.columns]
        pairs = zip(self.columns, found, strict=True)
        return None if any(at is None and not c.absent_warning for c, at in pairs) else found

    def _by_position(self, table: Table) -> list[int | None]:
        """Positions count only where one side has no names. A named model's file must have them."""
        needed = [column.name for column in self.columns]
        required = [column.name for column in self.columns if not column.absent_warning]
        if self.named and (table.named or table.lines is not None):
            absent = [name for name in required if not table.named or table.match(name) is None]
            raise InputError(
                f"{table.source} lacks the column{'s' if len(absent) > 1 else ''} "
                f"{listed(absent, 20)}{'.' if table.named else ': it has no header.'}"
            )
        without_targets = [name for name in self.layout if name not in self.targets]
        width = len(table.columns)
        for padded in range(width + table.empty_last_columns, width - 1, -1):
            for layout in (self.layout, without_targets, needed, required):
                if len(layout) == padded:
                    places = dict(zip(layout, range(width), strict=False))
                    return [places.get(name) for name in needed]
        raise InputError(
            f"{table.source} has {counted(width, 'column')}. Without names they match by "
            f"position, so it needs the {len(without_targets)} of training, in order."
        )


def _in_format_3(column: Any, reading: dict[str, Any]) -> Any:
    if not isinstance(column, dict):
        return column
    kind = column["kind"]
    unused = _UNUSED_KEYS.get(kind, [])
    upgraded = {key: value for key, value in column.items() if key not in unused}
    if kind == "number" and "decimal" not in column:
        upgraded["decimal"] = reading["decimal"]
        upgraded["grouped"] = reading["separator"] is None and reading["decimal"] is not None
    return upgraded
