"""Columns of amounts, with at most one unit."""

import contextlib
import math
import re
from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from analysis.io import values as parsing
from analysis.io.diagnostics import Diagnostics
from analysis.io.errors import InputError, TableError
from analysis.io.onnx_graph import Graph, Value
from analysis.io.table import Table
from analysis.io.text import listed, quoted
from members.data.tabular.categories import MAX_CATEGORIES
from members.data.tabular.column import Cells, ScaledColumn

_LONG_TAIL = 2.0
"""The skewness from which a column is compressed."""
_PLAIN = re.compile(r"-?[0-9]{1,30}(\.[0-9]+)?")
_PERCENT_AND_PLAIN = "percentages and plain numbers (20% is 0.2)"
_SAME_CURRENCY = {"USD": "$", "US$": "$", "EUR": "€", "GBP": "£"}


class NumberColumn(ScaledColumn):
    kind: Literal["number"] = "number"
    unit: str = ""
    """What the training values carried, such as kg, % or $."""
    decimal: str | None = None
    """Training's decimal mark, for text that no file's own mark applies to."""
    grouped: bool = False
    """Whether the other mark set thousands apart."""

    @classmethod
    def like(cls, table: Table, name: str) -> Self:
        """With the unit and the marks of a training column, and not yet fitted."""
        column = cls(name=name, unit=unit_of(table, name), decimal=table.decimal)
        if not table.is_text(name):
            return column.changed(grouped=table.decimal is not None)
        mark = table.mark_of(name)
        other = "." if mark == "," else ","
        grouped = table.decimal is not None or parsing.contains(table.columns[name], other)
        return column.changed(decimal=mark if grouped or mark == "," else None, grouped=grouped)

    def read(self, cells: Cells, said: Diagnostics) -> np.ndarray:
        table, name, _ = cells
        if not _may_be_spelled(table, name):
            values, is_plain = cells.chosen(table.numbers(name)), np.True_
            wrong = np.isinf(values)
        else:
            values, is_plain, wrong = self._read_spelled(cells, said)
        if wrong.any():
            few = len(table.coded(name)[0]) <= MAX_CATEGORIES
            raise cells.refusal(wrong, "a finite number", "make it data.categorical" if few else "")
        if self.unit == "%":
            self._doubt_percentages(cells, values, is_plain, said)
        return values

    def read_cell(self, cell: Any) -> float | None:
        if self.unit == "%":
            return None
        if isinstance(cell, float):
            return None if math.isinf(cell) else cell
        if isinstance(cell, int):
            return float(cell) if abs(cell) < 2**63 else None
        if cell is None:
            return math.nan
        is_plain = isinstance(cell, str) and self.decimal != "," and _PLAIN.fullmatch(cell)
        return float(cell) if is_plain else None

    def export(self, graph: Graph, missing: Sequence[str]) -> list[Value]:
        values = graph.input(self.name, np.float64).reshape(-1, 1)
        is_missing = values.op("IsNaN")
        for number in parsing.numbers_among(missing):
            is_missing = is_missing.op("Or", values.op("Equal", number))
        return self.export_values(values, is_missing)

    def made_up(self, count: int, rng: np.random.Generator) -> tuple[Any, np.ndarray]:
        values = self.made_up_values(count, rng)
        values[::2] = values[::2].round()  # Whole numbers may lie on a tree's threshold.
        return values, values

    def label(self, value: float) -> Any:
        return None if math.isnan(value) else float(value)

    def _read_spelled(self, cells: Cells, said: Diagnostics) -> tuple[np.ndarray, Any, np.ndarray]:
        """The values, which of them carry no unit, and which cells are no number."""
        words, codes = cells.distinct()
        in_file = cells.table.lines is not None
        if self.decimal != "," and not in_file:
            with contextlib.suppress(pa.ArrowInvalid):
                values = parsing.as_floats(words)
                wrong = ~np.isfinite(values) & np.asarray(words.is_valid())
                return values[codes], np.True_, wrong[codes]
        spelled = parsing.parse_spelled(words)
        if in_file:
            values = spelled.by_mark[cells.table.mark_of(cells.name)]
        else:
            values = self._by_own_mark(cells, words, codes, spelled.by_mark)
        truth = pc.index_in(pc.utf8_lower(words), pa.array(["false", "true"], words.type))
        values = np.where(truth.is_valid(), truth.to_numpy(zero_copy_only=False), values)
        has_word = np.asarray(pc.not_equal(spelled.words, ""))
        if not parsing.is_word(self.unit) and not has_word[np.isfinite(values)].all():
            values = np.where(has_word, np.nan, values)  # 12o is a slip, and has no unit o.
        self._check_units(cells, spelled, values, said)
        is_plain = np.asarray(pc.equal(spelled.signs, ""))
        wrong = ~np.isfinite(values) & np.asarray(words.is_valid())
        return values[codes], is_plain[codes], wrong[codes]

    def _by_own_mark(
        self, cells: Cells, words: pa.Array, codes: np.ndarray, by_mark: dict[str, np.ndarray]
    ) -> np.ndarray:
        """A cell such as 1,234 is read as in training, or refused."""
        point, comma = by_mark["."], by_mark[","]
        either = (point < comma) | (point > comma)
        has_comma = np.asarray(pc.match_substring(words, ",").fill_null(False))
        by_comma = (has_comma | self.grouped) & (self.decimal == ",")
        unknown = has_comma & (self.decimal != ",") & (not self.grouped)
        # Another cell may show that this input was written with the other mark.
        only_point = np.isnan(comma) & ~np.isnan(point)
        only_comma = np.isnan(point) & ~np.isnan(comma)
        denied = np.where(by_comma, only_point.any(), only_comma.any())
        refused = either & (unknown | denied)
        if refused.any():
            word = codes[refused[codes].argmax()]
            raise TableError(
                f"{cells.first(refused[codes])}, which may be {point[word]:g} or {comma[word]:g}. "
                "Write it with a decimal point and no thousands separators.",
                "Or set data.decimal to '.' or ','.",
            )
        return np.where(only_comma | (either & by_comma), comma, point)

    def _check_units(
        self, cells: Cells, spelled: parsing.Spelled, values: np.ndarray, said: Diagnostics
    ) -> None:
        words = set(spelled.words.filter(np.isfinite(values)).unique().to_pylist()) - {""}
        signs = set(spelled.signs.filter(np.abs(values) > 0).unique().to_pylist()) - {""}
        currencies = {_SAME_CURRENCY.get(sign, sign) for sign in signs - {"%"}}
        others = (words | (signs & {"%"})) - {self.unit}
        # Where training had no unit, a currency sign says nothing that could conflict.
        if self.unit and not parsing.is_word(self.unit):
            others |= currencies - {_SAME_CURRENCY.get(self.unit, self.unit)}
        if others:
            trained = quoted(self.unit) if self.unit else "no unit"
            raise InputError(
                f"{cells.about} is in {listed(sorted(others))}, and training had {trained}."
            )
        if len(currencies) > 1:
            mixed = _mixes(cells.about, listed(sorted(currencies)))
            said.doubt(mixed, topic=(self.name, "currencies"))

    def _doubt_percentages(
        self, cells: Cells, values: np.ndarray, is_plain: Any, said: Diagnostics
    ) -> None:
        """A plain number is a fraction, as spreadsheets hold it. 20 is then hardly meant as one."""
        nearer = np.abs(values / 100 - self.fill) < np.abs(values - self.fill)
        suspect = is_plain & (np.abs(values) > 1) & nearer
        if suspect.any():
            said.doubt(_mixes(cells.about, _PERCENT_AND_PLAIN), np.flatnonzero(suspect))

    def _knee(self, known: np.ndarray) -> float | None:
        if known.min() < 0 or known.max() == 0:
            return None
        centred = known / known.max()
        centred -= centred.mean()
        squares = centred * centred
        if np.mean(squares * centred) < _LONG_TAIL * np.mean(squares) ** 1.5:
            return None
        return None if len(np.unique(known)) < 20 else float(np.median(known[known > 0])) / 4


def _may_be_spelled(table: Table, name: str) -> bool:
    """False for typed numbers, and for a file's column of nothing but plain numbers."""
    if table.is_number(name):
        return False
    if table.lines is None:
        return True
    return not table.units(name) <= {""} or len(table.invalid_rows(name)) > 0


def finite_numbers(table: Table, name: str, remedy: str = "") -> np.ndarray:
    """Like table.numbers, but refuses a cell that is neither missing nor a finite number."""
    invalid = table.invalid_rows(name)
    if len(invalid):
        cells = Cells(table, name, invalid)
        raise cells.refusal(np.ones(len(invalid), bool), "a finite number", remedy)
    return table.numbers(name)


def word_units(table: Table, name: str) -> list[str]:
    """The units of a column such as kg, which unlike $ and % may also make it words."""
    return sorted(unit for unit in table.units(name) if unit and parsing.is_word(unit))


def check_units(table: Table, name: str, expected: str, diagnostics: Diagnostics) -> None:
    """Reports a training column whose units differ among its rows, or from training's."""
    found, about = table.units(name), f"{table.source}: column {quoted(name)}"
    if word_units(table, name) not in ([], [expected]):
        trained = quoted(expected) if expected else "no unit"
        raise InputError(f"{about} is in {listed(found - {''})}, and training had {trained}.")
    units = sorted((found | {expected}) - {""})
    if len(units) > 1 or {"", "%"} <= found:
        mixed = listed(units) if len(units) > 1 else _PERCENT_AND_PLAIN
        diagnostics.warn(_mixes(about, mixed))


def _mixes(about: str, units: str) -> str:
    return f"{about} mixes {units}, which were not converted. Use one unit."


def unit_of(table: Table, name: str) -> str:
    """The one unit of a column, or "" if it has none or several."""
    units = word_units(table, name) or list(table.units(name) - {""})
    return units[0] if len(units) == 1 else ""


def is_code(table: Table, name: str) -> bool:
    """Whether a column holds whole numbers with leading zeros, as postcodes do."""
    values = table.numbers(name)
    if not table.is_text(name) or np.any(values < 0) or np.any(values > np.floor(values)):
        return False
    if (pc.max(pc.binary_length(table.columns[name])).as_py() or 0) < 2:  # Such as 0 and 1.
        return False
    return parsing.fraction_matching(table.coded(name)[0], r"^0\d+$") > 0
