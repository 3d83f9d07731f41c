"""Decides what each column of a table is, and turns tables into model inputs."""

import re
from collections import defaultdict
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa

from analysis.io.errors import InputError
from analysis.io.text import counted, listed, quoted
from members.data.arrays import ArraySplit
from members.data.diagnostics import Diagnostics
from members.data.encoder import Encoder
from members.data.limits import MAX_CATEGORIES, require_memory
from members.data.settings import DataSettings
from members.data.tabular import dates
from members.data.tabular.columns import CategoryColumn, NumberColumn, category_codes
from members.data.tabular.numbers import have_units, readings
from members.data.tabular.spelling import lookalikes
from members.data.tabular.table import Table, is_opaque

Column = NumberColumn | CategoryColumn

_ID_NAME = re.compile(r"(?i:(^|[ _.-])(id|uuid)$|^(index|row|Unnamed: \d+)$)|[a-z]I[dD]$")


class TableEncoder(Encoder):
    kind: Literal["table"] = "table"
    columns: list[Column]
    layout: list[str]
    """Every column of the training table, to match inputs that have no names by position."""
    targets: list[str]
    named: bool
    reading: dict[str, Any]
    """The training file's separator, decimal mark, declared encoding and missing values."""

    @classmethod
    def fit(
        cls,
        table: Table,
        rows: np.ndarray,
        reserved: list[str],
        targets: list[str],
        settings: DataSettings,
        diagnostics: Diagnostics,
    ) -> Self:
        """Fits an encoding for each column but the `reserved`, which include the `targets`."""
        declared = _declared_kinds(table, settings, reserved)
        columns: list[Column] = []
        dropped: dict[str, list[str]] = defaultdict(list)
        for name in table.columns:
            if name in reserved:
                continue
            found = _column(table, name, rows, declared.get(name))
            if isinstance(found, str):
                dropped[found].append(name)
            elif isinstance(found, NumberColumn):
                columns.append(found.fitted(table, rows, settings.scaling))
            else:
                columns.append(found)
        reasons = "; ".join(f"{listed(names, 20)} ({why})" for why, names in dropped.items())
        if not columns:
            raise InputError(
                f"{table.source} has no input column"
                + (
                    f" but {reasons}. Keep one with data.numeric or data.categorical."
                    * bool(reasons)
                )
                + (" beside the target. Check data.separator." * (not reasons))
            )
        _describe(columns, diagnostics)
        if reasons:
            diagnostics.note(
                f"Dropped: {reasons}. data.numeric and data.categorical keep a column."
            )
        if table.decimal_mark() == ",":
            diagnostics.note(f"{table.source} has decimal commas (data.decimal).")
        return cls(
            columns=columns,
            layout=list(table.columns),
            targets=[name for name in reserved if name in targets],
            named=table.named,
            reading={
                "separator": table.separator,
                "decimal": table.decimal_mark(),
                "encoding": settings.encoding,
                "missing": settings.missing,
            },
        )

    def input_shape(self) -> list[int]:
        return [sum(column.width for column in self.columns)]

    def encode(
        self, inputs: Table, rows: np.ndarray, settings: DataSettings, diagnostics: Diagnostics
    ) -> ArraySplit:
        if not isinstance(inputs, Table):
            raise InputError("The model was trained on a table, and this is none.")
        if inputs.separator == self.reading["separator"]:
            inputs.usual_decimal = self.reading["decimal"]
        names = self._match(inputs)
        (width,) = self.input_shape()
        require_memory(len(rows) * width * 4, f"Encoding {inputs.source} as {width:,} inputs")
        features = np.zeros((len(rows), width), dtype=np.float32)
        start = 0
        for column, name in zip(self.columns, names, strict=True):
            column.write(features[:, start : start + column.width], inputs, name, rows, diagnostics)
            start += column.width
        return ArraySplit(features)

    def _match(self, table: Table) -> list[str]:
        """The table's name for each column that the model needs."""
        needed = [column.name for column in self.columns]
        found = [table.match(name) for name in needed]
        if table.named and None not in found:
            return [name for name in found if name is not None]
        # Positions count only where one side has no names, and a named model's file must have them.
        if not self.named or (not table.named and table.lines is None):
            without_targets = [name for name in self.layout if name not in self.targets]
            found_width = len(table.columns)
            for width in range(found_width + table.empty_last_columns, found_width - 1, -1):
                for layout in (self.layout, without_targets, needed):
                    if len(layout) == width:
                        table.widen(width)
                        by_position = dict(zip(layout, table.columns, strict=True))
                        return [by_position[name] for name in needed]
            raise InputError(
                f"{table.source} has {counted(len(table.columns), 'column')}. Without names they "
                f"match by position, so it needs the {len(without_targets)} of training, in order."
            )
        absent = [name for name, match in zip(needed, found, strict=True) if match is None]
        raise InputError(
            f"{table.source} lacks the column{'s' * (len(absent) > 1)} {listed(absent, 20)}"
            + ("." if table.named else ": it has no header.")
        )


def _declared_kinds(table: Table, settings: DataSettings, reserved: list[str]) -> dict[str, str]:
    kinds: dict[str, str] = {}
    for kind in ("drop", "numeric", "categorical"):
        for key in getattr(settings, kind):
            name = table.find(key, f"data.{kind}")
            if kinds.setdefault(name, kind) != kind:
                raise InputError(f"{quoted(name)} is in both data.{kinds[name]} and data.{kind}.")
            if name in reserved and kind != "drop":
                raise InputError(f"data.{kind}: {quoted(name)} is the target or group, no input.")
    return kinds


def _column(table: Table, name: str, rows: np.ndarray, declared: str | None) -> Column | str:
    """The encoding of a column, or the reason to drop it."""
    if declared == "drop":
        return "data.drop"
    if declared == "numeric":
        return NumberColumn(name=name, kind="date" if table.is_date(name) else "number")
    if declared is None and is_opaque(table.columns[name]):
        return "neither numbers nor text"
    values, invalid = table.numbers(name), table.invalid_rows(name)
    if declared is None:
        if np.isnan(values[rows]).all() and not np.isin(rows, invalid).any():
            return "empty"
        if _is_numeric(table, name) and not (_ID_NAME.search(name) and _is_whole(values[rows])):
            return "row numbers" if _counts_rows(table, values) else NumberColumn(name=name)
        if table.is_date(name):
            return NumberColumn(name=name, kind="date")
        if dates.mostly_dates(text := table.text(name)):
            if (day_first := dates.day_comes_first(text)) is None:
                raise InputError(
                    f"{table.cell(name, invalid[0])}, and no date tells day from month. Write "
                    "dates like 2024-12-31, or name the column in data.drop."
                )
            return NumberColumn(name=name, kind="date", day_first=day_first)

    numbered = len(invalid) == 0 and not np.any(np.abs(values) >= 2**53)
    words, codes = category_codes(table, name, rows, numbered)
    known = sorted(word for word in words if word is not None)
    filled = sum(count for word, count in zip(words, np.bincount(codes), strict=True) if word)
    if declared is None and len(known) > max(filled / 2, 5 if len(known) == filled else 20):
        return "numbers with units" if have_units(known) else "IDs or free text"
    if len(known) > MAX_CATEGORIES:
        if declared is None:
            return f"over {MAX_CATEGORIES:,} categories"
        raise InputError(
            f"data.categorical: {quoted(name)} has {len(known):,} categories; the limit is "
            f"{MAX_CATEGORIES:,}. Merge the rare ones, or drop the column."
        )
    missing = [None] * (None in words)
    return CategoryColumn(name=name, categories=[*known, *missing], numbered=numbered)


def _is_numeric(table: Table, name: str) -> bool:
    """True also where a few cells are slips, so that they are named rather than swallowed."""
    values, invalid = table.numbers(name), table.invalid_rows(name)
    numbers = values[~np.isnan(values)]
    if np.all(np.isinf(values[invalid])):
        return True
    if len(np.unique(numbers)) <= 10 and _is_whole(numbers):
        return False  # Categories such as 1, 2, 3+.
    words = table.text(name).take(pa.array(invalid)).unique()
    if len(invalid) <= len(numbers) / 10 or (len(words) <= 2 and len(np.unique(numbers)) > 10):
        return True
    # Some cells have a decimal point and the others a decimal comma.
    return any(np.isfinite(reading).all() for reading in readings(words).values())


def _is_whole(values: np.ndarray) -> bool:
    return not np.any(np.modf(values)[0] ** 2 > 0)


def _counts_rows(table: Table, values: np.ndarray) -> bool:
    # With no other input, a count from 0 or 1 is the x of a curve.
    if len(table.columns) <= 2 or len(values) < 10 or values[0] not in (0, 1):
        return False
    return bool(np.all(np.diff(values) == 1))


def _describe(columns: list[Column], diagnostics: Diagnostics) -> None:
    numbers = [column for column in columns if isinstance(column, NumberColumn)]
    groups = {
        "Numbers": [c.name for c in numbers if c.kind == "number"],
        "Dates": [c.name for c in numbers if c.kind == "date"],
        "Categories": [c.name for c in columns if c.kind == "category"],
        "Long tails compressed (data.scaling)": [c.name for c in numbers if c.knee is not None],
        "Missing values get a flag and the median": [c.name for c in numbers if c.flag_blanks],
    }
    for title, names in groups.items():
        if names:
            diagnostics.note(f"{title}: {listed(names, 12)}.")
    for column in columns:
        if isinstance(column, CategoryColumn) and (
            pair := lookalikes(filter(None, column.categories))
        ):
            diagnostics.warn(
                f"In column {quoted(column.name)}, {quoted(pair[0])} and {quoted(pair[1])} "
                "count as two categories."
            )
