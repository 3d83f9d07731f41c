"""Parses dates and times of day, however people spell them."""

import contextlib
import datetime
import re
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_TIME = r"(,?[ T]\d{1,2}:\d\d.*)?$"
_YEAR_FIRST = r"^(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)"
_YEAR_LAST = r"^(?P<a>\d\d?)(?P<mark>[-/.])(?P<b>\d\d?)[-/.](?P<year>\d{4}|\d\d)"
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY_AND_MONTH = rf"^(\d\d?[-/.]\d\d?[-/.]|\d\d?[- ]{_MONTH}[- ]|{_MONTH} \d\d?,? )"
TWO_DIGIT_YEAR = rf"{_DAY_AND_MONTH}\d\d{_TIME}"
DATE = (
    rf"(^\d{{4}}[-/.]\d\d?[-/.]\d\d?|{_DAY_AND_MONTH}(\d{{4}}|\d\d)){_TIME}"
    r"|^(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(T\d{4}.*)?$"
)
TIME_OF_DAY = r"^([01]?\d|2[0-3]):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?(?: ?(?i:([ap])m))?$"
DOTTED_TIME = r"^([01]?\d|2[0-3])\.([0-5]\d)\.([0-5]\d)()$"
_ISO = r"^\d{4}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d(\.\d+)?)?)?$"
_IS_DATE, _HAS_TWO_DIGITS = re.compile(DATE), re.compile(TWO_DIGIT_YEAR)
_YEAR_FIRST_PARTS, _YEAR_LAST_PARTS = re.compile(_YEAR_FIRST), re.compile(_YEAR_LAST)

EPOCH = datetime.datetime(1970, 1, 1)
_DAY = datetime.timedelta(days=1)
_PER_DAY = {"s": 86_400, "ms": 86_400 * 10**3, "us": 86_400 * 10**6, "ns": 86_400 * 10**9}


class Moments(NamedTuple):
    days: np.ndarray
    """[N] float64 since 1970: in UTC where a cell has a zone, else as written. NaN for no date."""
    offsets: np.ndarray
    """[N] float64 minutes ahead of UTC, NaN where a cell has no zone."""


class Orders(NamedTuple):
    """[N] booleans for dates such as 01/02/2024."""

    day_first: np.ndarray
    """Only the first number can be the day."""
    month_first: np.ndarray
    either: np.ndarray
    """It is one of two days."""
    dotted: np.ndarray
    """Where dates are written with dots, the day comes first."""


def is_date_type(kind: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(kind) or pa.types.is_date(kind))


def days_of(column: pa.Array) -> np.ndarray:
    """[N] float64 days since 1970 of an Arrow column of dates or timestamps, in UTC."""
    if pa.types.is_date(column.type):
        column = column.cast(pa.timestamp("ms"))
    counts = column.cast(pa.int64()).to_numpy(zero_copy_only=False)
    return counts / float(_PER_DAY[column.type.unit])


def days_since_1970(moment: datetime.datetime) -> float:
    elapsed = moment.replace(tzinfo=None) - EPOCH
    return (elapsed - (moment.utcoffset() or datetime.timedelta())) / _DAY


def parse_dates(text: pa.Array, day_first: bool | None, this_year: int | None = None) -> Moments:
    """Reads each cell by itself.

    Args:
        day_first: For a date that may be either of two days. None: only if it has dots.
        this_year: A year of two digits is the one within 50 years of this.
    """
    if pc.all(pc.match_substring_regex(text, _ISO)).as_py():
        for unit in ("us", "ns"):
            with contextlib.suppress(pa.ArrowInvalid):
                return Moments(days_of(text.cast(pa.timestamp(unit))), np.full(len(text), np.nan))
    earliest = (this_year or datetime.date.today().year) - 50
    found = Moments(np.full(len(text), np.nan), np.full(len(text), np.nan))
    for place, word in enumerate(text.to_pylist()):
        moment = _moment(word, day_first, earliest) if word else None
        if moment is None:
            continue
        found.days[place] = days_since_1970(moment)
        offset = moment.utcoffset()
        if offset is not None:
            found.offsets[place] = offset.total_seconds() / 60
    return found


def _moment(word: str, day_first: bool | None, earliest: int) -> datetime.datetime | None:
    if not _IS_DATE.search(word):
        return None
    short = _HAS_TWO_DIGITS.search(word) is not None
    if parts := _YEAR_FIRST_PARTS.match(word):
        word = f"{parts['year']}-{parts['month']:0>2}-{parts['day']:0>2}{word[parts.end() :]}"
    elif parts := _YEAR_LAST_PARTS.match(word):
        first, second = int(parts["a"]), int(parts["b"])
        usually = parts["mark"] == "." if day_first is None else day_first
        turned = first > 12 or (second <= 12 and usually)
        month, day = (second, first) if turned else (first, second)
        century = "20" if short else ""
        word = f"{century}{parts['year']}-{month:02}-{day:02}{word[parts.end() :]}"
    try:
        moment = _parsed(word)
        return moment.replace(earliest + (moment.year - earliest) % 100) if short else moment
    except (ValueError, OverflowError):
        return None


def _parsed(word: str) -> datetime.datetime:
    with contextlib.suppress(ValueError):
        return datetime.datetime.fromisoformat(word)
    from dateutil import parser

    if word[:4].isdecimal() and word[4] == "-":  # dateutil would swap a month of 13 for the day.
        datetime.date.fromisoformat(word[:10])
    return parser.parse(word, tzinfos=_offset_only)


def _offset_only(name: str | None, offset: int | None) -> int | None:
    if name and offset is None:
        raise ValueError("Names such as CST stand for several zones.")
    return offset


def orders_of(text: pa.Array) -> Orders:
    parts = pc.extract_regex(text, _YEAR_LAST)
    first, second = (
        np.asarray(pc.struct_field(parts, key).cast(pa.int64()).fill_null(0)) for key in "ab"
    )
    dotted = np.asarray(pc.equal(pc.struct_field(parts, "mark"), ".").fill_null(False))
    either = (first <= 12) & (second <= 12) & (first != second)
    return Orders((first > 12) & (second <= 12), (second > 12) & (first <= 12), either, dotted)


def parse_hours(word: str) -> float:
    """Hours since midnight, or NaN if it is not a time of day."""
    parts = re.match(TIME_OF_DAY, word) or re.match(DOTTED_TIME, word)
    if parts is None:
        return np.nan
    hour, half = int(parts[1]), (parts[4] or "").lower()
    if half and hour <= 12:
        hour = hour % 12 + (12 if half == "p" else 0)
    return (hour * 3600 + int(parts[2]) * 60 + float(parts[3] or 0)) / 86_400 * 24


def clock_to_utc(days: np.ndarray, zone: str) -> np.ndarray:
    """An hour that the clocks skip or repeat counts as the earlier one."""
    index = _as_index(days)
    summer = np.ones(len(days), bool)
    moments = index.tz_localize(zone, ambiguous=summer, nonexistent=datetime.timedelta(hours=1))
    return days + np.asarray((moments.tz_convert(None) - index) / _DAY)


def utc_to_clock(days: np.ndarray, zone: str) -> np.ndarray:
    index = _as_index(days)
    clock = index.tz_localize("UTC").tz_convert(zone).tz_localize(None)
    return days + np.asarray((clock - index) / _DAY)


def _as_index(days: np.ndarray) -> Any:
    import pandas as pd

    # Within the years that every version of pandas can place in a zone.
    seconds = np.floor(np.nan_to_num(days).clip(-100_000, 100_000) * 86_400 + 1e-3)
    return pd.DatetimeIndex(seconds.astype(np.int64).astype("datetime64[s]"))


def as_text(days: float) -> str:
    """Such as 2024-12-31, with the time of day to the second unless that is midnight."""
    text = str(np.datetime64(round(days * 86_400), "s"))
    return text.removesuffix("T00:00:00").replace("T", " ")
