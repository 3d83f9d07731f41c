"""One column that holds each row's tags: joined by data.tag_separator, or as lists of text."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from analysis.io.errors import InputError
from analysis.io.table import MISSING_LABELS, Table
from analysis.io.text import quoted

_USUAL_SEPARATORS = ";|,"


@dataclass(frozen=True)
class Tags:
    """Every tag in a column, trimmed and in Unicode's composed form.

    Attributes:
        words: [T] the tags, row after row.
        rows: [T] the row of each.
        missing: [N] whether a row's tags are not known.
        empty: [N] whether its cell is empty, and so taken to have no tags.
    """

    words: pa.Array
    rows: np.ndarray
    missing: np.ndarray
    empty: np.ndarray

    @classmethod
    def of(cls, table: Table, separator: str | None, known: Collection[str] = ()) -> Self:
        """A cell such as NA is missing, unless it is among the `known` tags."""
        (name,) = table.columns
        if _holds_lists(table, name):
            lists = table.columns[name]
            missing, empty = np.asarray(lists.is_null()), np.zeros(len(table), bool)
        else:
            assert separator is not None
            lists, missing, empty = _split(table, name, separator, known)
        words = pc.utf8_trim_whitespace(pc.list_flatten(lists).cast(pa.large_string()))
        words = pc.utf8_normalize(words, "NFC").fill_null("")
        is_tag = np.asarray(pc.not_equal(words, ""))
        rows = np.repeat(np.arange(len(table)), pc.list_value_length(lists).fill_null(0))
        return cls(words.filter(is_tag), rows[is_tag], missing, empty)

    def distinct(self) -> list[str]:
        return self.words.unique().to_pylist()


def holds_tags(table: Table, separator: str | None) -> bool:
    """Whether these targets are one column of tags, rather than a column for each label."""
    name, *others = table.columns
    return not others and (separator is not None or _holds_lists(table, name))


def likely_separator(classes: list[str]) -> str | None:
    """What splits these classes into fewer tags, if anything does."""
    for separator in _USUAL_SEPARATORS:
        tags = {tag.strip() for name in classes for tag in name.split(separator)}
        if len(tags) < len(classes) and any(separator in name for name in classes):
            return separator
    return None


def _holds_lists(table: Table, name: str) -> bool:
    kind = table.columns[name].type
    if not table.is_opaque(name):
        return False
    if getattr(kind, "value_type", None) not in (pa.string(), pa.large_string(), pa.null()):
        raise InputError(
            f"{table.source}: column {quoted(name)} holds {kind}, but tags are text. Give their "
            "names, or a column of 0 and 1 for each label."
        )
    return True


def _split(
    table: Table, name: str, separator: str, known: Collection[str]
) -> tuple[pa.Array, np.ndarray, np.ndarray]:
    """The [N] lists, and which cells are missing and which empty."""
    spellings = [] if name in table.categorical else set(MISSING_LABELS) - set(known)
    text = table.text(name, ["", *spellings])
    printed = np.asarray(pc.match_substring_regex(text, r"""^\[\s*(['"].*)?\]$""").fill_null(False))
    if printed.any():
        raise InputError(
            f"{table.cell(name, int(printed.argmax()))}, a list written as text. Join its tags "
            f"with {quoted(separator)} alone, without brackets and quotes."
        )
    as_written = Table(table.source, table.columns).text(name, [""])
    empty = np.asarray(as_written.is_null())
    if "" in (table.missing or ()):
        empty = np.zeros(len(table), bool)
    return pc.split_pattern(text, separator), np.asarray(text.is_null()) & ~empty, empty
