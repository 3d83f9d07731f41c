"""Parses columns of text as numbers, dates and times of day, however people spell them."""

import contextlib
import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from analysis.io.spelling import FULL_WIDTH

_CURRENCY = r"(?:US\$|R\$|\p{Sc}|USD|EUR|GBP|CHF)"
_TIDYING = (
    (r"^=\"(.*)\"$|^'(.*?)'?$", r"\1\2"),  # How spreadsheets mark a number as text.
    ("[\u2212\u2013]", "-"),
    ("[\u00a0\u2009\u202f]", " "),
    (rf"^([-+(]?) ?{_CURRENCY} ?| ?{_CURRENCY}(\)?)$| ?%(\)?)$", r"\1\2\3"),
    (r"^\((.*)\)$|^([\d.,' ]+)-$", r"-\1\2"),  # Accountants' negatives.
)
_LETTER = r"a-zA-Z\x{a7}-\x{2018}\x{2100}-\x{feff}"  # With signs such as °. \pL compiles slowly.
_UNIT = rf"[{_LETTER}][{_LETTER}/^. ]{{0,11}}[23]?"
_WITH_UNIT = rf"^(?P<number>[-+]?[\d.,' ]*\d(?:[eE][-+]?\d+)?) ?(?P<unit>{_UNIT})?$"
_COULD_BE_THOUSANDS = r"^[-+]?([1-9]\d{0,2}(\.\d{3})?|0)$"
_ROUGHLY_A_NUMBER = re.compile(
    r"(=\"|')?[-+(\u2212\u2013]?(US|R)?[$€£¥]?\s?[-\u2212]?[.,]?\d[\d.,'\u2019\s]*"
    r"([eE][-+]?\d+)?\s?([%$€£¥]|USD|EUR|GBP|CHF)?[-)\"]?|(?i:[-+]?inf)"
)

_TIME = r"(,?[ T]\d{1,2}:\d\d.*)?$"
_YEAR_LAST = r"^(?P<a>\d\d?)(?P<mark>[-/.])(?P<b>\d\d?)[-/.](?:\d{4}|\d\d)"
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY_AND_MONTH = rf"^(\d\d?[-/.]\d\d?[-/.]|\d\d?[- ]{_MONTH}[- ]|{_MONTH} \d\d?,? )"
TWO_DIGIT_YEAR = rf"{_DAY_AND_MONTH}\d\d{_TIME}"
DATE = (
    rf"(^\d{{4}}[-/.]\d\d?[-/.]\d\d?|{_DAY_AND_MONTH}(\d{{4}}|\d\d)){_TIME}"
    r"|^(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(T\d{4}.*)?$"
)
TIME_OF_DAY = r"^([01]?\d|2[0-3]):[0-5]\d(:[0-5]\d(\.\d+)?)?( ?(?i:[ap]m))?$"


class Numbers(NamedTuple):
    by_mark: dict[str, np.ndarray]
    """float64 under each decimal mark that may apply, NaN where a cell is not a number."""
    units: set[str]
    """The currencies, % and units such as kg that the numbers carry; "" for none."""


def looks_numeric(cell: str) -> bool:
    """A quick guess for one cell, good enough to tell a header from data."""
    return _ROUGHLY_A_NUMBER.fullmatch(cell.translate(FULL_WIDTH)) is not None


def is_word(unit: str) -> bool:
    """Whether a unit is like kg, and not a currency or %."""
    return not fraction_matching(pa.array([unit]), f"^({_CURRENCY}|%)?$")


def fraction_matching(text: pa.Array, pattern: str) -> float:
    """The fraction of the cells that are not null which match a regular expression."""
    return pc.mean(pc.match_substring_regex(text, pattern)).as_py() or 0.0


def parse_numbers(text: pa.Array) -> Numbers:
    """Reads 1,5  1.234,5  1 234  $12  (3.5)  12% and, if the column has one unit, 12 kg."""
    with contextlib.suppress(pa.ArrowInvalid):
        _floats(text[:100])  # Failing on all the cells would be slow.
        plain = _floats(text)
        pointed = pc.any(pc.match_substring(text, ".")).as_py()
        if not pointed or any(
            fraction_matching(some, _COULD_BE_THOUSANDS) < 1 for some in (text[:100], text)
        ):
            return Numbers({".": plain}, {""})
    coded = text.dictionary_encode()
    cells = coded.dictionary
    if not fraction_matching(cells, "[0-9\uff10-\uff19]|(?i:inf)"):
        return Numbers({".": np.full(len(text), np.nan)}, set())
    if fraction_matching(cells, "[\uff01-\uff5e]"):
        cells = pa.array([cell.translate(FULL_WIDTH) for cell in cells.to_pylist()])
    units = pc.struct_field(pc.extract_regex(cells, f"(?P<sign>{_CURRENCY}|%)"), 0).fill_null("")
    for pattern, replacement in _TIDYING:
        cells = pc.replace_substring_regex(cells, pattern, replacement)
    parts = pc.extract_regex(cells, _WITH_UNIT)
    suffixes = pc.struct_field(parts, "unit").fill_null("")
    words = set(suffixes.unique().to_pylist()) - {""}
    words = words if fraction_matching(suffixes, ".") > 0.5 else set()
    if len(words) == 1:
        cells = pc.coalesce(pc.struct_field(parts, "number"), cells)
    scale = np.where(pc.equal(units, "%"), 100, 1)
    by_mark = {mark: np.append(_parse(cells, mark) / scale, np.nan) for mark in ".,"}
    amounts = np.fmax(*map(np.abs, by_mark.values()))[:-1] > 0
    positions = coded.indices.fill_null(len(cells)).to_numpy()
    return Numbers(
        {mark: values[positions] for mark, values in by_mark.items()},
        words | set(units.filter(amounts).unique().to_pylist()),
    )


def _parse(text: pa.Array, mark: str) -> np.ndarray:
    grouping = "[" + ("," if mark == "." else ".") + " '\u2019]"
    whole = rf"(\d+|[1-9]\d{{0,2}}({grouping}\d{{2,3}})*{grouping}\d{{3}})"
    pattern = rf"^[-+]?(({whole}([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?|(?i:inf|infinity))$"
    valid = pc.if_else(pc.match_substring_regex(text, pattern), text, None)
    digits = pc.replace_substring_regex(valid, rf"{grouping}|^\+", "")
    return _floats(pc.replace_substring(digits, ",", "."))


def _floats(text: pa.Array) -> np.ndarray:
    return pc.cast(text, pa.float64()).to_numpy(zero_copy_only=False)


def day_comes_first(text: pa.Array) -> bool | None:
    """Whether 01/02/2024 is in February, judged by the whole column. None if it cannot tell."""
    found = pc.extract_regex(text.unique(), _YEAR_LAST).drop_null()
    if len(found) == 0:
        return False
    first, second = (pc.max(found.field(part).cast(pa.int64())).as_py() for part in "ab")
    if (first > 12) != (second > 12):
        return first > 12
    return True if first <= 12 and found.field("mark")[0].as_py() == "." else None


def parse_days(column: pa.Array, day_first: bool = False) -> np.ndarray:
    """float64 days since 1970 in UTC, NaN where a cell is not a date."""
    import pandas as pd

    def days(cells: pd.Series, turn: bool) -> np.ndarray:
        moments = pd.to_datetime(cells, format="mixed", dayfirst=turn, utc=True, errors="coerce")
        elapsed = (moments - pd.Timestamp(0, unit="s", tz="UTC")) / pd.Timedelta(days=1)
        return elapsed.to_numpy(dtype=np.float64, na_value=np.nan)

    if pa.types.is_temporal(column.type):
        return days(column.to_pandas(), False)
    coded = column.dictionary_encode()
    cells = coded.dictionary.to_pandas()
    cells = cells.where(np.asarray(pc.match_substring_regex(coded.dictionary, DATE)))
    # dayfirst would also turn 2024-01-02 into February, so it is kept from such cells.
    turned = cells.str.match(r"\d\d?[-/.]", na=False) & day_first
    found = np.fmax(days(cells.where(turned), True), days(cells.where(~turned), False))
    return np.append(found, np.nan)[coded.indices.fill_null(len(cells)).to_numpy()]


def parse_hours(text: pa.Array) -> np.ndarray:
    """float64 hours since midnight, NaN where a cell is not a time of day."""
    times = pc.if_else(pc.match_substring_regex(text, TIME_OF_DAY), text, None)
    return parse_days(pc.utf8_replace_slice(times, 0, 0, "1970-01-01 ")) * 24
