"""Decides what a column of a training table is: numbers, dates, times, categories or no input."""

import re
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa

from analysis.io import values as parsing
from analysis.io.diagnostics import Diagnostics
from analysis.io.errors import InputError, TableError
from analysis.io.table import Table
from analysis.io.text import listed, quoted
from members.data.encoder import FitOptions
from members.data.tabular.columns import (
    MAX_CATEGORIES,
    MAX_ONE_HOT,
    CategoryColumn,
    EmbeddedColumn,
    NumberColumn,
    category_codes,
    is_code,
    unit_of,
    word_units,
)

Column = NumberColumn | CategoryColumn | EmbeddedColumn

_ID_NAME = re.compile(r"(?i:(^|[ _.-])(id|uuid)$)|[a-z]I[dD]$")
_INDEX_NAME = re.compile(r"(?i)index|row|Unnamed: \d+")


class Dropped(NamedTuple):
    reason: str
    key: Literal["numeric", "categorical"] | None = None
    """The key of `data:` under which the column would be kept."""


def choose(
    table: Table,
    name: str,
    rows: np.ndarray,
    declared: str | None,
    diagnostics: Diagnostics,
    options: FitOptions,
) -> Column | Dropped:
    """The encoding of a column, or why it is dropped.

    Args:
        rows: those of the training split.
        declared: "drop", "numeric" or "categorical", if the config names the column.
    """
    legacy = options.legacy
    if declared == "drop":
        return Dropped("data.drop")
    if table.is_opaque(name):
        if declared is None:
            return Dropped("neither numbers nor text")
        raise InputError(f"data.{declared}: {quoted(name)} holds neither numbers nor text.")
    values, invalid = table.numbers(name), table.invalid_rows(name)
    if declared is None and np.isnan(values[rows]).all() and not np.isin(rows, invalid).any():
        return Dropped("empty")
    if declared == "categorical" or (declared is None and name in table.categorical and not legacy):
        return _categories(table, name, rows, declared, options.embed)
    if not _is_numeric(table, name) or (legacy and word_units(table, name)):
        if found := _date_or_time(table, name, diagnostics, legacy and not declared):
            return found
    elif declared is None and not _is_label(table, name, rows, legacy):
        if table.units(name) <= {""} and _counts_rows(table, name):
            return Dropped("row numbers", "numeric")
        compact_dates = not legacy and 19e6 < np.nanmin(values) <= np.nanmax(values) < 21e6
        if compact_dates and parsing.fraction_matching(table.text(name), parsing.DATE) == 1:
            return NumberColumn(name=name, kind="date")
        declared = "numeric"
    if declared == "numeric":
        return NumberColumn(name=name, unit=unit_of(table, name))
    if 1 < len(units := word_units(table, name)) <= 5 and len(table.text(name).unique()) > 20:
        diagnostics.warn(
            f"Column {quoted(name)} mixes the units {listed(units)}, so it is not read as numbers."
        )
    return _categories(table, name, rows, None, options.embed, may_be_ids=True)


def as_numbers(table: Table, name: str) -> np.ndarray:
    """[N] float64 of a column of numbers, dates or times, NaN where missing."""
    column = None if _is_numeric(table, name) else _date_or_time(table, name, Diagnostics(), False)
    try:
        return (column or NumberColumn(name=name)).values(table, name)
    except TableError as error:  # Its hints are for inputs.
        raise InputError(str(error)) from None


def _date_or_time(
    table: Table, name: str, diagnostics: Diagnostics, legacy: bool
) -> NumberColumn | None:
    kind = table.columns[name].type
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        return NumberColumn(name=name, kind="date")
    text = table.text(name)
    words = text.unique()
    if parsing.fraction_matching(words, parsing.TIME_OF_DAY) == 1 and not legacy:
        return NumberColumn(name=name, kind="time")
    if not parsing.fraction_matching(words, parsing.DATE) or (
        parsing.fraction_matching(text, parsing.DATE) < 0.9
        or (legacy and parsing.fraction_matching(words, r"^\d{8}"))
    ):
        return None
    if (day_first := parsing.day_comes_first(words)) is None:
        raise InputError(
            f"{table.cell(name, table.invalid_rows(name)[0])}, and no date tells day from month. "
            "Write dates like 2024-12-31, or name the column in data.drop."
        )
    if parsing.fraction_matching(words, parsing.TWO_DIGIT_YEAR):
        days = parsing.parse_days(words, day_first)
        first, last = (1970 + f(days) // 365.25 for f in (np.nanmin, np.nanmax))
        diagnostics.warn(
            f"Column {quoted(name)} has two-digit years, read as {first:.0f} to {last:.0f}. If "
            "that is wrong, write all four digits."
        )
    return NumberColumn(name=name, kind="date", day_first=day_first)


def _categories(
    table: Table,
    name: str,
    rows: np.ndarray,
    declared: str | None,
    embed: bool,
    may_be_ids: bool = False,
) -> Column | Dropped:
    values = table.numbers(name)
    numeric = len(table.invalid_rows(name)) == 0
    numbered = numeric and not np.any(np.abs(values) >= 2**53) and not word_units(table, name)
    if numbered and is_code(table, name):  # 01 and 001 may be two codes.
        numbered = len(table.text(name).unique()) == len(np.unique(values))
    words, codes = category_codes(table, name, rows, numbered)
    known = sorted(word for word in words if word is not None)
    filled = sum(count for word, count in zip(words, np.bincount(codes), strict=True) if word)
    key: Literal["numeric", "categorical"] | None = "numeric" if numeric else None
    if embed and len(known) > MAX_ONE_HOT:
        counts = zip(words, np.bincount(codes).tolist(), strict=True)
        repeated = {word: count for word, count in counts if word and count > 1}
        if may_be_ids and sum(repeated.values()) < filled / 3:
            return Dropped("IDs or free text", key or "categorical")
        return EmbeddedColumn(name=name, categories=sorted(repeated), numbered=numbered)
    if may_be_ids and len(known) > max(filled / 2, 5 if len(known) == filled else 20):
        return Dropped(
            "IDs or free text", key or ("categorical" if len(known) <= MAX_CATEGORIES else None)
        )
    if len(known) > MAX_CATEGORIES:
        if declared is None:
            return Dropped(f"over {MAX_CATEGORIES:,} categories", key)
        raise InputError(
            f"data.categorical: {quoted(name)} has {len(known):,} categories; the limit is "
            f"{MAX_CATEGORIES:,}. Merge the rare ones, or drop the column."
        )
    missing = [None] * (None in words)
    return CategoryColumn(name=name, categories=[*known, *missing], numbered=numbered)


def _is_numeric(table: Table, name: str) -> bool:
    """True also where a few cells are slips, so that they are named rather than swallowed."""
    values, invalid = table.numbers(name), table.invalid_rows(name)
    if np.all(np.isinf(values[invalid])):
        return True
    numbers = values[~np.isnan(values)]
    if len(np.unique(numbers)) <= 10 and _is_whole(numbers):
        return False  # Categories such as 1, 2, 3+.
    words = table.text(name).take(invalid).unique()
    if len(invalid) <= len(numbers) / 10 or (len(words) <= 2 and len(np.unique(numbers)) > 10):
        return True
    # Some cells have a decimal point and the others a decimal comma.
    by_mark, units = parsing.parse_numbers(words)
    unitless = not any(map(parsing.is_word, units))
    return unitless and any(np.isfinite(reading).all() for reading in by_mark.values())


def _is_label(table: Table, name: str, rows: np.ndarray, legacy: bool) -> bool:
    """Whether a column's numbers name things, as IDs and postcodes do."""
    called_id = _ID_NAME.search(name) or (legacy and _INDEX_NAME.fullmatch(name))
    if called_id and _is_whole(table.numbers(name)[rows]):
        return True
    return not legacy and is_code(table, name)


def _counts_rows(table: Table, name: str) -> bool:
    values, positions = table.numbers(name), table.positions()
    in_step = np.diff(values) == np.diff(positions)
    if _INDEX_NAME.fullmatch(name) and _is_whole(values) and values.min() >= 0:
        # The index of a shuffled, filtered or joined DataFrame starts near 0. Years do not.
        distinct = len(np.unique(values)) == len(values)
        spacing = np.ptp(values) / len(values)
        return (distinct or np.mean(in_step) > 0.9) and values.min() <= 1 + 10 * spacing
    # With no other input, a count from 0 or 1 is the x of a curve.
    if len(table.columns) <= 2 or len(values) < 10 or values[0] - positions[0] not in (0, 1):
        return False
    return bool(np.all(in_step))


def _is_whole(values: np.ndarray) -> bool:
    return not np.any(values > np.floor(values))
