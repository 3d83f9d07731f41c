"""Decides what a column of a training table is: numbers, dates, times, categories or no input."""

import datetime
import re
from typing import Literal, NamedTuple

import numpy as np
import pyarrow.compute as pc

from analysis.io import dates
from analysis.io import values as parsing
from analysis.io.diagnostics import Diagnostics
from analysis.io.errors import InputError
from analysis.io.table import Table
from analysis.io.text import listed, quoted
from members.data.encoder import FitOptions
from members.data.tabular.categories import (
    MAX_CATEGORIES,
    MAX_ONE_HOT,
    CategoryColumn,
    EmbeddedColumn,
    category_codes,
)
from members.data.tabular.column import ScaledColumn
from members.data.tabular.dates import SEVERAL_ZONES, DateColumn, TimeColumn
from members.data.tabular.numbers import NumberColumn, is_code, word_units
from members.data.tabular.schema import AnyColumn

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
) -> AnyColumn | Dropped:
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
    if declared is None and _is_empty(table, name, rows):
        return Dropped("empty")
    if declared == "categorical" or (declared is None and name in table.categorical and not legacy):
        return _categories(table, name, rows, declared, options.embed)
    if not _is_numeric(table, name) or (legacy and word_units(table, name)):
        found = _spelled_moments(
            table, name, diagnostics, legacy and not declared, options.released
        )
        if found is not None:
            return found
    elif declared is None and not _is_label(table, name, rows, options):
        if table.units(name) <= {""} and _counts_rows(table, name):
            return Dropped("row numbers", "numeric")
        if not legacy and _holds_compact_dates(table, name):
            return _date_column(table, name, diagnostics, options.released)
        declared = "numeric"
    if declared == "numeric":
        return NumberColumn.like(table, name)
    if 1 < len(units := word_units(table, name)) <= 5 and len(table.text(name).unique()) > 20:
        diagnostics.warn(
            f"Column {quoted(name)} mixes the units {listed(units)}, so it is not read as numbers."
        )
    return _categories(table, name, rows, None, options.embed, may_be_ids=True)


def date_or_time(table: Table, name: str, said: Diagnostics) -> DateColumn | TimeColumn | None:
    """None for a column of numbers or words."""
    if not _is_numeric(table, name):
        return _spelled_moments(table, name, said, legacy=False, released=False)
    return _date_column(table, name, said, False) if _holds_compact_dates(table, name) else None


def time_column(table: Table, name: str) -> ScaledColumn:
    """How to read a column of dates, times or numbers that puts the rows in order."""
    return date_or_time(table, name, Diagnostics()) or NumberColumn.like(table, name)


def _is_empty(table: Table, name: str, rows: np.ndarray) -> bool:
    filled = ~np.isnan(table.numbers(name))
    filled[table.invalid_rows(name)] = True
    return not filled[rows].any()


def _holds_compact_dates(table: Table, name: str) -> bool:
    values = table.numbers(name)
    in_range = 19e6 < np.fmin.reduce(values) <= np.fmax.reduce(values) < 21e6
    return in_range and parsing.fraction_matching(table.coded(name)[0], dates.DATE) == 1


def _spelled_moments(
    table: Table, name: str, diagnostics: Diagnostics, legacy: bool, released: bool
) -> DateColumn | TimeColumn | None:
    if dates.is_date_type(table.columns[name].type):
        return _date_column(table, name, diagnostics, released)
    words, codes = table.coded(name)
    if parsing.fraction_matching(words, dates.TIME_OF_DAY) == 1 and not legacy:
        return TimeColumn(name=name)
    # 18.00.00 is no date in any order, though 12.05.07 beside it could be one.
    if parsing.fraction_matching(words, dates.DOTTED_TIME) == 1 and not released:
        orders = dates.orders_of(words)
        no_dates = np.isnan(dates.parse_dates(words.drop_null(), None).days).any()
        if no_dates or (orders.day_first.any() and orders.month_first.any()):
            return TimeColumn(name=name)
    is_date = pc.match_substring_regex(words, dates.DATE)
    if not is_date.true_count or pc.mean(is_date.take(codes)).as_py() < 0.9:
        return None
    if legacy and parsing.fraction_matching(words, r"^\d{8}"):
        return None
    return _date_column(table, name, diagnostics, released)


def _date_column(table: Table, name: str, diagnostics: Diagnostics, released: bool) -> DateColumn:
    kind, year = table.columns[name].type, datetime.date.today().year
    day_first, zone = None, getattr(kind, "tz", None)
    if not dates.is_date_type(kind):
        words = table.coded(name)[0]
        day_first = _day_comes_first(table, name)
        days, offsets = dates.parse_dates(words, day_first, year)
        offsets = offsets[~np.isnan(days)]
        zone = _zone(name, offsets, diagnostics)
        if parsing.fraction_matching(words, dates.TWO_DIGIT_YEAR) and len(offsets):
            first, last = (dates.as_text(f(days))[:4] for f in (np.nanmin, np.nanmax))
            diagnostics.warn(
                f"Column {quoted(name)} has two-digit years, read as {first} to {last}. If that "
                "is wrong, write all four digits."
            )
    if released:
        return DateColumn(name=name, day_first=bool(day_first))
    return DateColumn(name=name, day_first=day_first, zone=zone, fitted_in=year)


def _day_comes_first(table: Table, name: str) -> bool | None:
    """Whether 01/02/2024 is in February, judged by the whole column. None if it has no such."""
    orders = dates.orders_of(table.coded(name)[0])
    day_first, month_first = bool(orders.day_first.any()), bool(orders.month_first.any())
    if day_first != month_first:
        return day_first
    if not day_first and not np.any(orders.either & ~orders.dotted):
        return True if orders.dotted.any() else None
    raise InputError(
        f"{table.cell(name, table.invalid_rows(name)[0])}, and no date tells day from month. "
        "Write dates like 2024-12-31, or name the column in data.drop."
    )


def _zone(name: str, offsets: np.ndarray, diagnostics: Diagnostics) -> str | None:
    """The zone of dates with these offsets in minutes, NaN for none."""
    found = np.unique(offsets[~np.isnan(offsets)])
    if len(found) == 0:
        return None
    if np.isnan(offsets).any():
        diagnostics.warn(
            f"Column {quoted(name)} has dates with a time zone and without. Those without count "
            "as UTC."
        )
        return "UTC"
    if len(found) > 1:
        return SEVERAL_ZONES
    hours, minutes = divmod(abs(int(found[0])), 60)
    return f"{'+' if found[0] > 0 else '-'}{hours:02}:{minutes:02}" if found[0] else "UTC"


def _categories(
    table: Table,
    name: str,
    rows: np.ndarray,
    declared: str | None,
    embed: bool,
    may_be_ids: bool = False,
) -> AnyColumn | Dropped:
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
        return EmbeddedColumn(
            name=name, categories=sorted(repeated), numbered=numbered, blanks=None in words
        )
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


def _is_label(table: Table, name: str, rows: np.ndarray, options: FitOptions) -> bool:
    """Whether a column's numbers name things, as IDs and postcodes do."""
    called_id = _ID_NAME.search(name) or (options.legacy and _INDEX_NAME.fullmatch(name))
    if called_id and _is_whole(table.numbers(name)[rows]):
        return True
    if word_units(table, name) and not options.released:  # Such as 945xx, or 021b.
        return parsing.fraction_matching(table.coded(name)[0], r"^0\d+\D+$|\d[xX]{2,}$") > 0
    return not options.legacy and is_code(table, name)


def _counts_rows(table: Table, name: str) -> bool:
    values, positions = table.numbers(name), table.positions()
    if _INDEX_NAME.fullmatch(name) and _is_whole(values) and values.min() >= 0:
        # The index of a shuffled, filtered or joined DataFrame starts near 0. Years do not.
        distinct = len(np.unique(values)) == len(values)
        in_step = np.diff(values) == np.diff(positions)
        spacing = np.ptp(values) / len(values)
        return (distinct or np.mean(in_step) > 0.9) and values.min() <= 1 + 10 * spacing
    # With no other input, a count from 0 or 1 is the x of a curve.
    if len(table.columns) <= 2 or len(values) < 10 or values[0] - positions[0] not in (0, 1):
        return False
    return np.array_equal(values, positions + (values[0] - positions[0]))


def _is_whole(values: np.ndarray) -> bool:
    return not np.any(values > np.floor(values))
