"""Parses columns of text as numbers, however people spell them."""

import contextlib
import re
from collections.abc import Sequence
from functools import lru_cache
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


class Numbers(NamedTuple):
    by_mark: dict[str, np.ndarray]
    """float64 under each decimal mark that may apply, NaN where a cell is not a number."""
    units: set[str]
    """The currencies, % and units such as kg that the numbers carry; "" for none."""


class Spelled(NamedTuple):
    """Each cell by itself."""

    by_mark: dict[str, np.ndarray]
    signs: pa.Array
    """Its currency or %, or ""."""
    words: pa.Array
    """Its unit such as kg, or ""."""


def looks_numeric(cell: str) -> bool:
    """A quick guess for one cell, good enough to tell a header from data."""
    return _ROUGHLY_A_NUMBER.fullmatch(cell.translate(FULL_WIDTH)) is not None


@lru_cache(maxsize=256)
def is_word(unit: str) -> bool:
    """Whether a unit is like kg, and not a currency or %."""
    return not fraction_matching(pa.array([unit]), f"^({_CURRENCY}|%)?$")


def fraction_matching(text: pa.Array, pattern: str) -> float:
    """The fraction of the cells that are not null which match a regular expression."""
    return pc.mean(pc.match_substring_regex(text, pattern)).as_py() or 0.0


def parse_numbers(text: pa.Array) -> Numbers:
    """Reads 1,5  1.234,5  1 234  $12  (3.5)  12% and, if the column has one unit, 12 kg."""
    plain = parse_plain(text)
    if plain is not None:
        return Numbers({".": plain}, {""})
    coded = text.dictionary_encode()
    cells = coded.dictionary
    if not fraction_matching(cells, "[0-9\uff10-\uff19]|(?i:inf)"):
        return Numbers({".": np.full(len(text), np.nan)}, set())
    by_mark, signs, suffixes = parse_spelled(cells)
    words = set(suffixes.unique().to_pylist()) - {""}
    words = words if fraction_matching(suffixes, ".") > 0.5 else set()
    if len(words) != 1:
        bare = np.asarray(pc.equal(suffixes, ""))
        by_mark = {mark: np.where(bare, values, np.nan) for mark, values in by_mark.items()}
    amounts = np.fmax(*map(np.abs, by_mark.values())) > 0
    positions = coded.indices.fill_null(len(cells)).to_numpy()
    return Numbers(
        {mark: np.append(values, np.nan)[positions] for mark, values in by_mark.items()},
        words | set(signs.filter(amounts).unique().to_pylist()),
    )


def parse_plain(text: pa.Array) -> np.ndarray | None:
    """The numbers, if all are as programs write them, and not all could be thousands like 1.234."""
    with contextlib.suppress(pa.ArrowInvalid):
        as_floats(text[:100])  # Failing on all the cells would be slow.
        plain = as_floats(text)
        if not contains(text, "."):
            return plain
        if any(fraction_matching(some, _COULD_BE_THOUSANDS) < 1 for some in (text[:100], text)):
            return plain
    return None


def parse_spelled(cells: pa.Array) -> Spelled:
    if fraction_matching(cells, "[\uff01-\uff5e]"):
        cells = pa.array([cell and cell.translate(FULL_WIDTH) for cell in cells.to_pylist()])
    signs = pc.struct_field(pc.extract_regex(cells, f"(?P<sign>{_CURRENCY}|%)"), 0).fill_null("")
    for pattern, replacement in _TIDYING:
        cells = pc.replace_substring_regex(cells, pattern, replacement)
    parts = pc.extract_regex(cells, _WITH_UNIT)
    words = pc.struct_field(parts, "unit").fill_null("")
    cells = pc.coalesce(pc.struct_field(parts, "number"), cells)
    scale = np.where(pc.equal(signs, "%"), 100, 1)
    return Spelled({mark: _parse(cells, mark) / scale for mark in ".,"}, signs, words)


def numbers_among(words: Sequence[str] | None) -> np.ndarray:
    """Of the declared spellings of a missing value, those such as -999."""
    if not words:
        return np.empty(0)
    values = parse_numbers(pa.array(words, pa.string())).by_mark["."]
    return values[~np.isnan(values)]


def contains(text: pa.Array, character: str) -> bool:
    """Whether any cell holds this ASCII character. Far quicker than a search cell by cell."""
    _, offsets, content = text.buffers()
    if content is None or len(text) == 0:
        return False
    ends = np.frombuffer(offsets, np.int32 if text.type == pa.string() else np.int64)
    start, stop = ends[text.offset], ends[text.offset + len(text)]
    return bool(np.any(np.frombuffer(content, np.uint8)[start:stop] == ord(character)))


def _parse(text: pa.Array, mark: str) -> np.ndarray:
    grouping = "[" + ("," if mark == "." else ".") + " '\u2019]"
    whole = rf"(\d+|[1-9]\d{{0,2}}({grouping}\d{{2,3}})*{grouping}\d{{3}})"
    pattern = rf"^[-+]?(({whole}([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?|(?i:inf|infinity))$"
    valid = pc.if_else(pc.match_substring_regex(text, pattern), text, None)
    digits = pc.replace_substring_regex(valid, rf"{grouping}|^\+", "")
    return as_floats(pc.replace_substring(digits, ",", "."))


def as_floats(text: pa.Array) -> np.ndarray:
    return pc.cast(text, pa.float64()).to_numpy(zero_copy_only=False)
