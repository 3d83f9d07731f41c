"""A table in memory, and its cells as text or numbers, whatever it was read from."""

from __future__ import annotations

import contextlib
import difflib
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from analysis.io.errors import InputError
from analysis.io.text import listed, quoted
from members.data.limits import require_columns
from members.data.tabular import numbers
from members.data.tabular.spelling import plain

MISSING_LABELS = ("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "?", "\\N")
MISSING = (
    *MISSING_LABELS,
    *("None", "na", "n.a.", "N.A.", "NAN", "NaT", "Null", "-", "--", "\u2013", "\u2014", "."),
    *("#DIV/0!", "#VALUE!", "#NUM!", "#REF!", "#NV"),
)
"""More spellings are missing in an input than in a label, where 'None' or '-' may be a class."""


@dataclass
class Table:
    source: str
    """What messages call it."""
    columns: dict[str, pa.Array]
    named: bool = True
    """False if the columns are only numbered, "0", "1" and so on."""
    lines: np.ndarray | None = None
    """Each row's line, if it came from a text file."""
    separator: str | None = None
    empty_rows: int = 0
    """Those that a text file had among or below its rows."""
    empty_last_columns: int = 0
    """Those on the right of a file without a header, which may be missing values or nothing."""
    missing: Sequence[str] | None = None
    decimal: str | None = None
    """The declared decimal mark."""
    usual_decimal: str | None = None
    """The mark to assume where no cell tells."""
    _numbers: dict[str, np.ndarray] = field(default_factory=dict, repr=False)
    _marks: set[str] = field(default_factory=set, repr=False)
    _whole: Table | None = field(default=None, repr=False)

    def __len__(self) -> int:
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
        return replace(self, columns={name: self.columns[name] for name in names}, _whole=self)

    def widen(self, width: int) -> None:
        """Puts back as many of the empty last columns as make `width`."""
        for place in range(len(self.columns), width):
            self.columns[str(place)] = pa.nulls(len(self), pa.large_string())
            self.empty_last_columns -= 1

    def is_text(self, name: str) -> bool:
        return bool(pa.types.is_large_string(self.columns[name].type))

    def is_date(self, name: str) -> bool:
        kind = self.columns[name].type
        return bool(pa.types.is_timestamp(kind) or pa.types.is_date(kind))

    def text(self, name: str, missing: Sequence[str] = MISSING) -> pa.Array:
        """The cells as trimmed text, null where missing."""
        column = self.columns[name]
        if pa.types.is_floating(column.type):
            coded = column.dictionary_encode()
            words = [numbers.spelled(value) for value in coded.dictionary.to_pylist()]
            column = pa.array(words, pa.large_string()).take(coded.indices)
        elif is_opaque(column):
            raise InputError(
                f"{self.source}: column {quoted(name)} holds {column.type}, not numbers or text. "
                "Leave it out with data.drop."
            )
        text = pc.utf8_trim_whitespace(column.cast(pa.large_string()))
        missing = missing if self.missing is None else ["", *self.missing]
        return pc.if_else(pc.is_in(text, pa.array(missing, text.type)), None, text)

    def numbers(self, name: str) -> np.ndarray:
        """The cells as float64, NaN where they are missing or not a number."""
        if self._whole is not None:
            return self._whole.numbers(name)
        if name not in self._numbers:
            self._numbers[name] = self._read_numbers(name)
        return self._numbers[name]

    def invalid_rows(self, name: str) -> np.ndarray:
        """The rows whose cell is neither missing nor a finite number."""
        values = self.numbers(name)
        suspect = ~np.isfinite(values)
        if not suspect.any():
            return np.flatnonzero(suspect)
        return np.flatnonzero(suspect & self.text(name).is_valid().to_numpy(zero_copy_only=False))

    def finite_numbers(self, name: str, remedy: str = "Correct it") -> np.ndarray:
        """Like numbers(), but refuses a cell that is neither missing nor a finite number."""
        if len(invalid := self.invalid_rows(name)):
            raise InputError(
                f"{self.cell(name, invalid[0])}, which is not a finite number. {remedy}."
            )
        return self.numbers(name)

    def cell(self, name: str, row: int) -> str:
        place = f"row {row + 1}" if self.lines is None else f"line {self.lines[row]}"
        value = self.columns[name][int(row)].as_py()
        return f"{self.source}, {place}: column {quoted(name)} holds {quoted(value)}"

    def decimal_mark(self) -> str | None:
        """The mark that the columns read so far were found to use."""
        return self.decimal or (next(iter(self._marks)) if len(self._marks) == 1 else None)

    def _read_numbers(self, name: str) -> np.ndarray:
        column = self.columns[name]
        if pa.types.is_floating(column.type) or pa.types.is_integer(column.type):
            values = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
            missing = [float(word) for word in self.missing or () if _is_float(word)]
            return np.where(np.isin(values, missing), np.nan, values) if missing else values
        found = numbers.readings(self.text(name))
        if self.decimal is not None:
            return found.get(self.decimal, found["."])
        if mark := _telling_mark(found):
            self._marks.add(mark)
            return found[mark]
        if "," not in found or np.array_equal(found["."], found[","], equal_nan=True):
            return found["."]
        return found[self._settle_mark(name, found)]

    def _settle_mark(self, name: str, found: dict[str, np.ndarray]) -> str:
        """The decimal mark for a column such as 1,234 that reads both ways."""
        differs = np.flatnonzero(np.abs(found["."] - found[","]) > 0)
        if len(differs) == 0:
            return "."
        if not self._marks:
            others = (numbers.readings(self.text(n)) for n in self.columns if self.is_text(n))
            self._marks.update(filter(None, map(_telling_mark, others)))
        if mark := self.decimal_mark() or self.usual_decimal:
            return mark
        row = differs[0]
        if self.separator != ";" and "," not in self.columns[name][int(row)].as_py():
            return "."
        raise InputError(
            f"{self.cell(name, row)}, which may be {found['.'][row]:g} or {found[','][row]:g}. "
            "Set data.decimal to '.' or ','."
        )


def _telling_mark(found: dict[str, np.ndarray]) -> str | None:
    """The decimal mark, if these readings of a column of numbers reveal it."""
    if "," not in found:
        return "." if np.any(np.modf(found["."])[0] > 0) else None
    point, comma = (int(np.sum(~np.isnan(found[mark]))) for mark in ".,")
    if point == comma or max(point, comma) < len(found["."]) / 20:
        return None
    return "." if point > comma else ","


def _is_float(word: str) -> bool:
    return word.removeprefix("-").replace(".", "", 1).isdecimal()


def tidy_name(name: object) -> str:
    return " ".join(unicodedata.normalize("NFC", str(name)).replace("\ufeff", "").split())


def folded(name: str) -> str:
    return plain(name).lstrip("#").casefold().replace("_", "").replace(" ", "")


def column_names(given: Iterable[object], source: str) -> list[str]:
    """Tidy names; a column without one is called what pandas would call it."""
    names = [tidy_name(name) or f"Unnamed: {place}" for place, name in enumerate(given)]
    require_columns(len(names), source)
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{source} has several columns called {listed(repeated)}. Rename them.")
    return names


def from_columns(source: str, names: Iterable[object], columns: Iterable[Any]) -> Table:
    tidy = column_names(names, source)
    numbered = tidy == [str(place) for place in range(len(tidy))]
    return Table(source, dict(zip(tidy, map(as_column, columns), strict=True)), named=not numbered)


def from_frame(frame: Any, source: str = "the DataFrame") -> Table:
    """From a pandas DataFrame without its index, or from an Arrow table."""
    if isinstance(frame, pa.Table):
        return from_columns(source, frame.column_names, frame.columns)
    return from_columns(source, frame.columns, (column for _, column in frame.items()))


def from_array(array: np.ndarray, source: str) -> Table:
    if array.dtype.names:
        return from_columns(source, array.dtype.names, (array[n] for n in array.dtype.names))
    return from_columns(source, range(array.shape[1]), array.T)


def is_frame(value: object) -> bool:
    return isinstance(value, pa.Table) or (hasattr(value, "iloc") and hasattr(value, "columns"))


def as_column(values: Any) -> pa.Array:
    """One Arrow array of a plain type, from an array, a Series or a list."""
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        try:
            values = pa.array(values, from_pandas=True)
        except (pa.ArrowException, OverflowError, TypeError):
            values = pa.array([None if cell is None else str(cell) for cell in values])
    if isinstance(values, pa.ChunkedArray):
        # Text first, as one plain string array holds at most 2 GB.
        values = values.cast(pa.large_string()) if values.type == pa.string() else values
        values = values.combine_chunks()
    if pa.types.is_dictionary(values.type):
        return as_column(values.dictionary).take(values.indices)
    kind = values.type
    if isinstance(kind, pa.BaseExtensionType):
        if kind.extension_name not in ("pandas.interval", "arrow.uuid"):
            return as_column(values.storage)
        return as_column([None if cell is None else str(cell) for cell in values.to_pylist()])
    if kind in (pa.string(), pa.string_view(), pa.null()):
        return values.cast(pa.large_string())
    if pa.types.is_decimal(kind) or pa.types.is_float16(kind):
        return values.cast(pa.float64())
    if pa.types.is_duration(kind):
        return pc.divide(values.cast(pa.duration("us"), safe=False).cast(pa.int64()), 1e6)
    if _is_bytes(kind):
        with contextlib.suppress(pa.ArrowInvalid):  # HDF5 and older Parquet keep text as bytes.
            return values.cast(pa.large_binary()).cast(pa.large_string())
    return values


def is_opaque(column: pa.Array) -> bool:
    """Whether its cells are neither numbers nor text."""
    return bool(pa.types.is_nested(column.type)) or _is_bytes(column.type)


def _is_bytes(kind: pa.DataType) -> bool:
    plain = kind in (pa.binary(), pa.large_binary(), pa.binary_view())
    return plain or bool(pa.types.is_fixed_size_binary(kind))
