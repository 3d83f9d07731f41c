"""A table in memory, and its cells as text or numbers, whatever it was read from."""

from __future__ import annotations

import difflib
import itertools
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from analysis.io.arrow_types import as_arrow, simplified
from analysis.io.dates import is_date_type
from analysis.io.errors import InputError, TableError
from analysis.io.spelling import folded, spelled, tidy_name
from analysis.io.text import listed, quoted
from analysis.io.values import Numbers, numbers_among, parse_numbers, parse_plain

MAX_COLUMNS = 100_000
_MANY_ROWS = 50_000
MISSING_LABELS = ("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "?", "\\N")
MISSING = (
    *MISSING_LABELS,
    *("None", "na", "n.a.", "N.A.", "NAN", "NaT", "Null", "-", "--", "\u2013", "\u2014", "."),
    *("#DIV/0!", "#VALUE!", "#NUM!", "#REF!", "#NV"),
)
"""More spellings are missing in an input than in a label, where 'None' or '-' may be a class."""


class _Parsed(NamedTuple):
    values: np.ndarray
    units: set[str]
    invalid_rows: np.ndarray
    mark: str = "."


@dataclass
class Table:
    source: str
    """What messages call it."""
    columns: Mapping[str, pa.Array]
    named: bool = True
    """False if the columns are only numbered, "0", "1" and so on."""
    categorical: set[str] = field(default_factory=set)
    """The columns that are declared to hold categories."""
    lines: np.ndarray | None = None
    """Each row's line. This and the next five describe a text file."""
    header_line: int | None = None
    separator: str | None = None
    encoding: str | None = None
    empty_rows: int = 0
    empty_last_columns: int = 0
    """Without a header, these may be missing values or nothing at all."""
    missing: Sequence[str] | None = None
    """The declared spellings of a missing value."""
    decimal: str | None = None
    """The declared decimal mark."""
    usual_decimal: str | None = None
    """The mark to assume where no cell tells."""
    _parsed: dict[Any, Any] = field(default_factory=dict, repr=False)
    _marks: set[str] = field(default_factory=set, repr=False)
    folder: Path | None = None
    """Where its file lies, which relative paths in its cells start from."""
    whole: Table | None = field(default=None, repr=False)
    """The table that these columns were selected from."""
    classes: dict[str, list[str]] = field(default_factory=dict)
    """For a column of class numbers in the Hugging Face layout, their names."""
    first_row: int = 0
    """How many rows its source has before it, where it is a chunk of one."""
    is_last: bool = True
    """Whether its source has no rows after it."""
    row_numbers: np.ndarray | None = None
    """Each row's position in its source, where they are a selection."""
    cells: Sequence[Sequence[Any]] | None = field(default=None, repr=False)
    """Each column as Python objects, for a table of few rows."""

    def __len__(self) -> int:
        if self.cells:
            return len(self.cells[0])
        return len(next(iter(self.columns.values()), ()))

    def find(self, key: str | int, setting: str) -> str:
        """The name of the column that a setting gives by name or position."""
        names = list(self.columns)
        if (name := self.match(tidy_name(key))) is not None:
            return name
        if str(key).removeprefix("-").isdecimal() and -len(names) <= int(key) < len(names):
            return names[int(key)]
        if not self.named or isinstance(key, int):
            lacks = f"{len(names)} columns" if self.named else "no header"
            raise InputError(
                f"{setting}: {self.source} has {lacks}, and so no column {quoted(key)}. Give a "
                f"position from 0 to {len(names) - 1}, or -1 for the last."
            )
        close = difflib.get_close_matches(key, names, n=1)
        hint = f"Did you mean {quoted(close[0])}?" if close else f"It has {listed(names, 20)}."
        raise InputError(f"{setting}: {self.source} has no column {quoted(key)}. {hint}")

    def match(self, name: str) -> str | None:
        """The column of that name, or the only one that differs from it in case or spacing."""
        if name in self.columns:
            return name
        alike = [other for other in self.columns if folded(other) == folded(name)]
        return alike[0] if len(alike) == 1 else None

    def select(self, names: Sequence[str]) -> Table:
        """Some columns, whose numbers are still read in the light of all the others."""
        whole = self if self.whole is None else self.whole
        columns = {name: self.columns[name] for name in names}
        return replace(self, columns=columns, whole=whole, cells=None)

    def slice(self, start: int, count: int) -> Table:
        return replace(
            self,
            columns={name: column.slice(start, count) for name, column in self.columns.items()},
            lines=None if self.lines is None else self.lines[start : start + count],
            first_row=self.first_row + start,
            row_numbers=None if self.row_numbers is None else self.row_numbers[start:][:count],
            whole=None if self.whole is None else self.whole.slice(start, count),
            _parsed={},
            cells=None,
        )

    def take(self, rows: np.ndarray) -> Table:
        """Some rows, which still know their place in the source."""
        places = pa.array(rows)
        return replace(
            self,
            columns={name: column.take(places) for name, column in self.columns.items()},
            lines=None if self.lines is None else self.lines[rows],
            row_numbers=self.positions()[rows],
            whole=None,
            _parsed={},
            cells=None,
        )

    def positions(self) -> np.ndarray:
        """[N] each row's position in its source."""
        if self.row_numbers is not None:
            return self.row_numbers
        return np.arange(self.first_row, self.first_row + len(self))

    def is_text(self, name: str) -> bool:
        return self.columns[name].type in (pa.string(), pa.large_string())

    def is_number(self, name: str) -> bool:
        kind = self.columns[name].type
        return any(
            f(kind) for f in (pa.types.is_floating, pa.types.is_integer, pa.types.is_decimal)
        )

    def is_opaque(self, name: str) -> bool:
        """Whether its cells are neither numbers nor text."""
        kind = self.columns[name].type
        return pa.types.is_nested(kind) or "binary" in str(kind)

    def cell(self, name: str, row: int) -> str:
        """Where a cell is and what it holds, for a message."""
        place = (
            f"row {self.positions()[row] + 1}" if self.lines is None else f"line {self.lines[row]}"
        )
        value = self.columns[name][int(row)].as_py()
        return f"{self.source}, {place}: column {quoted(name)} holds {quoted(value)}"

    def text(self, name: str, missing: Sequence[str] = MISSING) -> pa.Array:
        """The cells as trimmed text, null where missing."""
        column = self.columns[name]
        if self.is_opaque(name):
            raise InputError(f"{self.source}: column {quoted(name)} holds {column.type}, not text.")
        if pa.types.is_floating(column.type) or pa.types.is_decimal(column.type):
            coded = column.dictionary_encode()
            words = [spelled(v) if v == v else None for v in coded.dictionary.to_pylist()]
            column = pa.array(words, pa.large_string()).take(coded.indices)
        text = pc.utf8_trim_whitespace(
            column if self.is_text(name) else column.cast(pa.large_string())
        )
        missing = missing if self.missing is None else ["", *self.missing]
        absent = pc.is_in(text, pa.array(missing, text.type))
        return pc.if_else(absent, None, text) if absent.true_count else text

    def coded(self, name: str) -> tuple[pa.Array, np.ndarray]:
        """The `text` of the distinct cells, and each row's place among them."""
        if ("coded", name) not in self._parsed:
            coded = self.columns[name].dictionary_encode(null_encoding="encode")
            distinct = Table(self.source, {name: coded.dictionary}, missing=self.missing)
            self._parsed["coded", name] = distinct.text(name), coded.indices.to_numpy()
        return self._parsed["coded", name]

    def numbers(self, name: str) -> np.ndarray:
        """The cells as float64, NaN where they are missing or not a number."""
        return self._parse(name).values.astype(np.float64, copy=False)

    def units(self, name: str) -> set[str]:
        """The currencies, % and units such as kg that the numbers carry; "" for none."""
        return self._parse(name).units

    def invalid_rows(self, name: str) -> np.ndarray:
        """The rows whose cell is neither missing nor a finite number."""
        return self._parse(name).invalid_rows

    def mark_of(self, name: str) -> str:
        """The decimal mark that a column's numbers are read by."""
        return self._parse(name).mark

    def decimal_mark(self) -> str | None:
        """The mark that the columns read so far were found to use."""
        return self.decimal or (next(iter(self._marks)) if len(self._marks) == 1 else None)

    def read_ahead(self, names: Sequence[str]) -> Iterator[str]:
        """Yields the names, while a thread reads the numbers of the next one."""
        if len(self) < _MANY_ROWS:
            yield from names
            return
        with ThreadPoolExecutor(1) as thread:
            for name, following in itertools.zip_longest(names, names[1:]):
                if following and self.is_text(following) and following not in self._parsed:
                    self._parsed["ahead", following] = thread.submit(self._readings, following)
                yield name
                self._parsed.pop(("ahead", name), None)

    def _parse(self, name: str) -> _Parsed:
        column = self.columns[name]
        if self.is_number(name):
            if pa.types.is_decimal(column.type):  # Arrow's own cast does not round to the nearest.
                column = column.cast(pa.string())
            values = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
            if self.missing:
                values = np.where(np.isin(values, numbers_among(self.missing)), np.nan, values)
            return _Parsed(values, {""}, np.flatnonzero(np.isinf(values)))
        if is_date_type(column.type):
            return _Parsed(np.full(len(column), np.nan), set(), np.flatnonzero(column.is_valid()))
        if name not in self._parsed:
            self._parsed[name] = self._parse_text(name)
        return self._parsed[name]

    def _parse_text(self, name: str) -> _Parsed:
        ahead = self._parsed.pop(("ahead", name), None)
        (by_mark, units), present = ahead.result() if ahead else self._readings(name)
        mark = self.decimal or self._mark(name, by_mark)
        mark = mark if mark in by_mark else "."
        values = by_mark[mark]
        with np.errstate(over="ignore"):  # Short cells would take many times their size.
            small = values.astype(np.float32)
        exact = np.all((small == values) | np.isnan(values))
        invalid = np.flatnonzero(~np.isfinite(values) & present).astype(np.int32)
        return _Parsed(small if exact else values, units, invalid, mark)

    def _readings(self, name: str) -> tuple[Numbers, np.ndarray]:
        """The numbers under each mark, and which cells are not missing."""
        column = self.columns[name]
        if self.is_text(name) and self.missing is None:
            empty = pc.equal(pc.binary_length(column), 0)
            column = pc.if_else(empty, None, column) if empty.true_count else column
            values = parse_plain(column)
            if values is not None and np.isnan(values).sum() == column.null_count:
                return Numbers({".": values}, {""}), ~np.isnan(values)
        words, codes = self.coded(name)
        by_mark, units = parse_numbers(words)
        by_row = {mark: values[codes] for mark, values in by_mark.items()}
        return Numbers(by_row, units), np.asarray(words.is_valid())[codes]

    def _mark(self, name: str, by_mark: dict[str, np.ndarray]) -> str:
        """A column's decimal mark. If it reads both ways, as 1,234 does, the others tell."""
        if mark := _telling_mark(by_mark):
            self._marks.add(mark)
            return mark
        point, comma = by_mark["."], by_mark.get(",", np.nan)
        differs = np.flatnonzero((point < comma) | (point > comma))
        if len(differs) == 0:
            return "."
        if not self._marks:
            whole = self if self.whole is None else self.whole
            others = (whole._readings(n)[0].by_mark for n in whole.columns if whole.is_text(n))
            self._marks.update(filter(None, map(_telling_mark, others)))
        if mark := self.decimal_mark() or self.usual_decimal:
            return mark
        row = differs[0]
        if self.separator != ";" and "," not in self.columns[name][int(row)].as_py():
            return "."
        raise TableError(
            f"{self.cell(name, row)}, which may be {by_mark['.'][row]:g} or {by_mark[','][row]:g}. "
            "Save it with commas between cells, decimal points and no thousands separators.",
            "Or set data.decimal to '.' or ','.",
        )


def _telling_mark(by_mark: dict[str, np.ndarray]) -> str | None:
    """The decimal mark, if these readings of a column of numbers reveal it."""
    if "," not in by_mark:
        return "." if np.any(by_mark["."] > np.floor(by_mark["."])) else None
    point, comma = (int(np.sum(~np.isnan(by_mark[mark]))) for mark in ".,")
    if point == comma or max(point, comma) < len(by_mark["."]) / 20:
        return None
    return "." if point > comma else ","


def require_columns(count: int, source: str) -> None:
    if count > MAX_COLUMNS:
        raise InputError(f"{source} has {count:,} columns; the limit is {MAX_COLUMNS:,}.")


def column_names(given: Iterable[object], source: str) -> list[str]:
    names = [tidy_name(name) or f"Unnamed: {place}" for place, name in enumerate(given)]
    require_columns(len(names), source)
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{source} has several columns called {listed(repeated)}. Rename them.")
    return names


def concatenated(tables: Sequence[Table]) -> Table:
    """The chunks of one source as one table."""
    first, last = tables[0], tables[-1]
    if len(tables) == 1:
        return first
    columns = {}
    for name in first.columns:
        pieces = [table.columns[name] for table in tables]
        if len({piece.type for piece in pieces}) > 1:  # Bytes that only some chunks could decode.
            pieces = [piece.cast(pa.large_binary()) for piece in pieces]
        columns[name] = as_arrow(pa.chunked_array(pieces))
    is_selection = first.row_numbers is not None
    lines = [table.lines for table in tables if table.lines is not None]
    return replace(
        last,
        columns=columns,
        lines=np.concatenate(lines) if lines else None,
        first_row=first.first_row,
        row_numbers=np.concatenate([t.positions() for t in tables]) if is_selection else None,
        whole=None,
        _parsed={},
    )


def from_columns(source: str, given: Iterable[object], columns: Iterable[Any]) -> Table:
    """From names, and an Arrow array, NumPy array, Series or list for each."""
    names = column_names(given, source)
    named = names != [str(place) for place in range(len(names))]
    arrays = dict(zip(names, map(as_arrow, columns), strict=True))
    declared = {name for name, values in arrays.items() if pa.types.is_dictionary(values.type)}
    return Table(source, {n: simplified(values) for n, values in arrays.items()}, named, declared)


def is_frame(value: object) -> bool:
    """Whether it is a pandas or Polars DataFrame, or an Arrow table."""
    return hasattr(value, "__arrow_c_stream__") and hasattr(value, "columns")


def from_frame(frame: Any, source: str = "the DataFrame") -> Table:
    """From what is_frame accepts, without the index of pandas."""
    if hasattr(frame, "iloc"):
        return from_columns(source, frame.columns, (column for _, column in frame.items()))
    frame = frame if isinstance(frame, pa.Table) else pa.table(frame)
    table = from_columns(source, frame.column_names, frame.columns)
    table.classes = _class_names(frame.schema)
    return table


def _class_names(schema: pa.Schema) -> dict[str, list[str]]:
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        names = {key: about["names"] for key, about in features.items() if "names" in about}
        return {tidy_name(key): own for key, own in names.items() if len(set(own)) == len(own)}
    except (TypeError, KeyError, ValueError, AttributeError):
        return {}


def from_records(source: str, rows: Sequence[Mapping[str, Any]]) -> Table:
    names = list(dict.fromkeys(name for row in rows for name in row))
    return from_columns(source, names, ([row.get(name) for row in rows] for name in names))


def from_array(array: np.ndarray, source: str) -> Table:
    if array.dtype.names:
        return from_columns(source, array.dtype.names, (array[n] for n in array.dtype.names))
    return from_columns(source, range(array.shape[1]), array.T)
