"""Numbers as people spell them: 1,5  1.234,5  1 234  $12  (3.5)  12%."""

import contextlib
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from members.data.tabular.spelling import FULL_WIDTH

_CURRENCY = r"(?:\p{Sc}|US\$|R\$|USD|EUR|GBP|CHF)"
_TIDYING = (
    (r"^=\"(.*)\"$|^'(.*?)'?$", r"\1\2"),  # How spreadsheets mark a number as text.
    ("[\u2212\u2013]", "-"),
    ("[\u00a0\u2009\u202f]", " "),
    (rf"^([-+(]?) ?{_CURRENCY} ?| ?{_CURRENCY}(\)?)$| ?%(\)?)$", r"\1\2\3"),
    (r"^\((.*)\)$|^([\d.,' ]+)-$", r"-\1\2"),  # Accountants' negatives.
)
_ROUGHLY_A_NUMBER = re.compile(
    r"(=\"|')?[-+(\u2212\u2013]?(US|R)?[$€£¥]?\s?[-\u2212]?[.,]?\d[\d.,'\u2019\s]*"
    r"([eE][-+]?\d+)?\s?([%$€£¥]|USD|EUR|GBP|CHF)?[-)\"]?"
)
_WITH_UNIT = re.compile(r"[-+]?[\d.,]+ ?[^\d\s.,]{1,8}")
_COULD_BE_THOUSANDS = r"^[-+]?([1-9]\d{0,2}(\.\d{3})?|0)$"


def looks_numeric(cell: str) -> bool:
    """A quick guess for one cell, good enough to tell a header from data."""
    return _ROUGHLY_A_NUMBER.fullmatch(cell.translate(FULL_WIDTH)) is not None


def have_units(words: list[str]) -> bool:
    """Whether nearly all are like 12 kg."""
    sample = words[:: len(words) // 200 + 1]
    return sum(_WITH_UNIT.fullmatch(word) is not None for word in sample) >= 0.9 * len(sample)


def readings(text: pa.Array) -> dict[str, np.ndarray]:
    """The cells as float64 under each decimal mark that may apply, NaN where they are not numbers.

    Plain numbers such as 0.25, which cannot be read in two ways, give only the reading ".".
    """
    with contextlib.suppress(pa.ArrowInvalid):
        plain = _floats(text)
        if np.all(np.isnan(plain) | (np.abs(plain) >= 1000)) or not _all(text, _COULD_BE_THOUSANDS):
            return {".": plain}
    coded = text.dictionary_encode()
    distinct = coded.dictionary
    if pc.any(pc.match_substring_regex(distinct, "[\uff01-\uff5e]")).as_py():
        distinct = pa.array([cell.translate(FULL_WIDTH) for cell in distinct.to_pylist()])
    percent = pc.match_substring(distinct, "%").to_numpy(zero_copy_only=False)
    for pattern, replacement in _TIDYING:
        distinct = pc.replace_substring_regex(distinct, pattern, replacement)
    positions = coded.indices.fill_null(len(distinct)).to_numpy()
    return {
        mark: np.append(_parse(distinct, mark) / np.where(percent, 100, 1), np.nan)[positions]
        for mark in ".,"
    }


def spelled(value: float) -> str:
    """One spelling per number, so that 3, 3.0 and 3,00 name the same category."""
    return str(int(value)) if float(value).is_integer() else repr(float(value))


def _parse(text: pa.Array, mark: str) -> np.ndarray:
    grouping = "[" + ("," if mark == "." else ".") + " '\u2019]"
    whole = rf"(\d+|[1-9]\d{{0,2}}({grouping}\d{{2,3}})*{grouping}\d{{3}})"
    pattern = rf"^[-+]?(({whole}([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?|(?i:inf|infinity))$"
    valid = pc.if_else(pc.match_substring_regex(text, pattern), text, None)
    digits = pc.replace_substring_regex(valid, rf"{grouping}|^\+", "")
    return _floats(pc.replace_substring(digits, ",", "."))


def _floats(text: pa.Array) -> np.ndarray:
    return pc.cast(text, pa.float64()).to_numpy(zero_copy_only=False)


def _all(text: pa.Array, pattern: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(text, pattern)).as_py())
